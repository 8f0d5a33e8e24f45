"""One unfinished operation under a name of the caller's."""

import asyncio

import pytest

import duly
from tests.engine.kit import Job, doubler, drain


async def test_a_reference_names_one_operation_until_it_ends(app):
    double = doubler(app)
    first = await double.defer(Job(), reference="tilaus-17 ä\0")
    with pytest.raises(duly.Duplicate) as raised:
        await double.defer(Job(n=2), reference="tilaus-17 ä\0")
    assert raised.value.handle == await double.find("tilaus-17 ä\0") == first
    await drain(app)
    assert await double.find("tilaus-17 ä\0") is None
    assert await double.defer(Job(), reference="tilaus-17 ä\0") != first


async def test_an_operation_is_moved_and_cancelled_by_its_reference(app):
    double = doubler(app)
    await double.defer(Job(), reference="r", delay=60)
    found = await double.find("r")
    before = (await found.status()).due_at
    await found.reschedule(delay=3600)
    assert (await (await double.find("r")).status()).due_at > before
    assert await found.cancel()
    assert await double.find("r") is None


async def test_a_reference_is_the_callers_own(app):
    double = doubler(app)
    await double.defer(Job(), reference="r", caller="ada")
    assert await double.find("r", caller="bob") is None
    assert await doubler(app, "other").find("r", caller="ada") is None
    assert await double.defer(Job(), reference="r", caller="bob") == await double.find(
        "r", caller="bob"
    )


async def test_one_of_many_racing_for_a_reference_wins(app):
    double = doubler(app)
    asked = (double.defer(Job(n=n), reference="r") for n in range(60))
    answers = await asyncio.gather(*asked, return_exceptions=True)
    [winner] = [answer for answer in answers if isinstance(answer, duly.Handle)]
    assert {answer.handle for answer in answers if answer is not winner} == {winner}


async def test_a_repeat_is_no_duplicate_and_a_duplicate_spends_no_key(app):
    double = doubler(app)
    first = await double.defer(Job(), key="a", reference="r")
    assert await double.defer(Job(), key="a", reference="r") == first
    with pytest.raises(duly.Duplicate):
        await double.defer(Job(), key="b", reference="r")
    await first.cancel()
    assert not (await double.defer(Job(), key="b", reference="r")).replayed
