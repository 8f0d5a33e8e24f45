"""What a replay keeps from its dead letter, and what a handler's work keeps from the handler."""

import aiohttp
import pytest

import duly
from duly.audit import erase
from duly.delivery import Delivery
from duly.model.caller import ANONYMOUS
from tests.delivery.receiver import Receiver
from tests.engine.kit import Done, Job, doubler, drain

ACME = duly.Caller("billing", "acme")
GLOBEX = duly.Caller("billing", "globex")


async def test_a_card_is_charged_once_however_often_its_operation_is_replayed(app):
    own_ids = []

    @app.operation("charge", retry=None)
    async def charge(value: Job, ctx: duly.Context) -> None:
        own_ids.append(ctx.operation_id)
        async with aiohttp.ClientSession() as http:
            await http.post(provider.url, headers={"Idempotency-Key": ctx.origin_id})
        if len(own_ids) < 3:
            raise ConnectionError("failed after the charge")

    async with Receiver() as provider:
        first = await charge.defer(Job())
        await drain(app)
        second = await first.replay()
        await drain(app)
        [third] = await app.replay_all("charge")
        await drain(app)

    assert (await third.status()).state == "completed"
    assert [request.headers["Idempotency-Key"] for request in provider.arrivals] == [first.id] * 3
    assert own_ids == [first.id, second.id, third.id]


async def test_other_work_in_a_replays_chain_has_an_origin_of_its_own(app):
    seen = {}

    async def note(value: Job, ctx: duly.Context) -> None:
        seen[ctx.operation_id] = ctx.origin_id

    child = app.operation("child")(note)

    @app.operation("parent", retry=None, on_dead_letter=child)
    async def parent(value: Job) -> None:
        await child.defer(value)
        raise ConnectionError

    letter = await parent.defer(Job())
    await drain(app)
    await letter.replay()
    await drain(app)
    assert len(seen) == 4 and list(seen) == list(seen.values())


@pytest.mark.parametrize("in_thread", [False, True])
async def test_work_asked_for_in_a_handler_belongs_to_the_handlers_caller(app, in_thread):
    @app.operation("child")
    async def child(value: Job, ctx: duly.Context) -> Done:
        return Done(n=len(ctx.caller.tenant))

    answers = {}

    async def on_loop(value: Job, ctx: duly.Context) -> None:
        answers[ctx.caller.tenant] = (await child.run(value, key="same")).n
        await child.defer_many([value])
        made = await child.defer(value, reference="same", delay=60)
        assert await child.find("same") == made

    def on_thread(value: Job, ctx: duly.Context) -> None:
        answers[ctx.caller.tenant] = child.run_sync(value, key="same").n
        child.defer_many_sync([value])
        assert child.defer_sync(value, reference="same", delay=60) == child.find_sync("same")

    parent = app.operation("parent", retry=None)(on_thread if in_thread else on_loop)
    parents = [await parent.defer(Job(), caller=caller) for caller in (ACME, GLOBEX)]
    await drain(app)

    assert [await each.result(0) for each in parents] == [None, None]
    assert answers == {"acme": 4, "globex": 6}
    for caller in (ACME, GLOBEX):
        children = await app.search(type="child", tenant=caller.tenant)
        assert [each.caller for each in children] == [caller] * 3


async def test_a_handler_gains_no_role_unless_it_names_another_caller(app):
    @app.operation("refund", authorize=lambda caller: "operator" in caller.roles)
    async def refund(value: Job) -> None: ...

    @app.operation("ask")
    async def ask(value: Job) -> None:
        await refund.defer(
            value, caller=duly.Caller("desk", roles={"operator"}) if value.n else None
        )

    refused, allowed = await ask.defer_many([Job(n=0), Job(n=1)], caller=ACME)
    await drain(app)
    assert [(await each.status()).state for each in (refused, allowed)] == ["rejected", "completed"]
    assert [each.caller.id for each in await app.search(type="refund")] == ["desk"]


async def test_a_message_sent_in_a_handler_belongs_to_the_handlers_caller(app, monkeypatch):
    monkeypatch.setenv("DULY_ALLOW_HOSTS", "127.0.0.1")
    delivery = Delivery(app)

    @app.operation("notify")
    async def notify(value: Job) -> None:
        sink = {"type": "http", "url": "http://127.0.0.1:9/never-sent"}
        await delivery.submit({"delay_seconds": 3600, "payload": {}, "sink": sink})

    await notify.defer(Job(), caller=ACME)
    await drain(app)
    assert [each.caller for each in await app.search(type="duly.message")] == [ACME]


async def test_a_handler_may_use_keys_for_the_anonymous_caller(app):
    child = doubler(app)

    @app.operation("parent")
    async def parent(value: Job) -> None:
        assert await child.defer(value, key="once") == await child.defer(value, key="once")

    await parent.defer(Job(), caller=ANONYMOUS)
    await drain(app)
    assert [each.caller.id for each in await app.search(type="double")] == ["anonymous"]


async def test_erasing_a_child_spares_a_dead_parent_that_had_the_same_value(app):
    child = doubler(app)

    @app.operation("parent", retry=None)
    async def parent(value: Job) -> None:
        await child.defer_many([value, value])
        raise ConnectionError

    await parent.defer(Job(n=5))
    await drain(app)
    await erase(app, (await app.search(type="double"))[0].id, confirm=True)
    assert [each.type for each in await app.search()] == ["double", "parent"]
