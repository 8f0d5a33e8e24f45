"""A workflow's inbox, and what wakes a workflow that waits."""

import asyncio

import pytest

from duly.model.ids import new_id
from duly.model.states import Event, State
from duly.model.time import NEVER
from duly.store import open_store
from duly.store.inbox import ENDS, SHORT_OUTCOME, SignalFate, StoredSignal
from tests.store.driver import admission, admit, claim, events, ids, read, settle


async def begin(store):
    await admit(store, type="flow", options="{}")
    [held] = await resumed(store)
    return held


async def resumed(store):
    return await claim(store, served=["flow"])


async def park(store, held, steps=0, **fields):
    steps = [admission() for _ in range(steps)]
    assert await settle(store, held, State.WAITING, at=NEVER, admissions=steps, **fields)
    return await claim(store)


def signal(held, name="go", key=None, value="1"):
    key = key or new_id()
    return StoredSignal(held.id, new_id(), name, key, value, "me", None, value, None)


async def inbox(store, held, name):
    return (await store.arrivals([(held.id, name)]))[1][0]


async def test_a_join_wakes_its_workflow_once_with_no_new_attempt(store):
    held = await begin(store)
    steps = await park(store, held, 3, ends=3)
    assert (await read(store, held.id)).due_at is None
    long = f'"{"x" * SHORT_OUTCOME}"'
    await settle(store, steps[0], outcome="7", parent=held.id)
    await settle(store, steps[0], outcome="7", parent=held.id)  # its reply was lost
    await settle(store, steps[1], outcome=long, parent=held.id)
    assert await resumed(store) == []

    await settle(store, steps[2], State.FAILED, error="{}", parent=held.id)

    [held] = await resumed(store)
    assert held.attempt == 1
    assert (await events(store, held.id))[2:] == [Event.WAITING, Event.RESUMED]
    found = await inbox(store, held, ENDS)
    assert {each.id: (each.body, each.long, each.state, each.error) for each in found} == {
        steps[0].id: ("7", False, "completed", None),
        steps[1].id: (None, True, "completed", None),
        steps[2].id: (None, False, "failed", "{}"),
    }
    await park(store, held, ends=2, read=[each[:3] for each in found[:2]])
    assert await inbox(store, held, ENDS) == found[2:]
    assert await resumed(store) == []


async def test_a_stale_resume_starts_no_step_and_takes_no_entry(store):
    held = await begin(store)
    await store.send([signal(held)])
    [entry] = await inbox(store, held, "go")
    stale = held._replace(fence=0)
    assert not await settle(store, stale, State.WAITING, admissions=[admission()], read=[entry[:3]])
    assert await claim(store) == [] and await inbox(store, held, "go") == [entry]


async def test_only_a_signal_that_is_waited_for_wakes(store):
    held = await begin(store)
    await park(store, held, listens="go stop")
    await store.send([signal(held, "gone"), signal(held, ENDS)])
    assert await resumed(store) == []
    await store.send([signal(held, "stop")])
    [held] = await resumed(store)
    await park(store, held, listens="gone")
    assert ids(await resumed(store)) == [held.id]


async def test_a_key_lets_one_signal_in_and_the_end_none(store):
    held = await begin(store)
    sent = [signal(held, key="k"), signal(held, key="k"), signal(held, key="k", value="2")]
    assert await store.send(sent) == [SignalFate.STORED, SignalFate.REPLAYED, SignalFate.CONFLICT]
    await settle(store, held)
    assert await store.send([signal(held), sent[0]]) == [SignalFate.ENDED, SignalFate.REPLAYED]
    [kept] = await store.signals(held.id, ids(sent))
    assert kept[:-1] == sent[0][:-1]
    assert await store.signals(held.id) == [kept._replace(value=None)]


@pytest.mark.parametrize("by", ["step", "signal"])
async def test_what_arrives_as_a_workflow_parks_wakes_it(store, by):
    other = await open_store(store.url)
    held = await begin(store)
    for _ in range(15):
        await admit(store)
        [step] = await claim(store)
        name = ENDS if by == "step" else "go"
        done = [each[:3] for each in await inbox(store, held, name)]
        await asyncio.gather(
            settle(store, held, State.WAITING, at=NEVER, ends=1, listens="go", read=done),
            settle(other, step, parent=held.id) if by == "step" else other.send([signal(held)]),
        )
        [held] = await resumed(store)
    await other.close()
