import json
import logging
from datetime import timedelta
from typing import Annotated
from uuid import UUID

import pytest
from pydantic import BaseModel

import duly
from tests.engine.kit import Job, at_once, doubler, drain, raiser

CARD, PASSWORD, EMAIL = "4000056655665556", "hunter2-horse", "ada@example.org"


class Holder(BaseModel):
    email: Annotated[str, duly.Sensitive("hash")]
    password: str


class Payment(BaseModel):
    shop: str
    card: Annotated[str, duly.Sensitive("mask")]
    holders: dict[str, list[Holder]]


PAYMENT = Payment(shop="acme", card=CARD, holders={"x": [Holder(email=EMAIL, password=PASSWORD)]})


def leaks(text):
    return [secret for secret in (CARD, PASSWORD, EMAIL) if secret in text]


async def test_the_journal_tells_each_attempt_in_order(app):
    attempt_ids = []

    @app.operation("flaky", retry=at_once(2))
    async def flaky(value: Job, ctx: duly.Context) -> None:
        attempt_ids.append(ctx.attempt_id)
        if ctx.attempt == 1:
            raise OSError("down")

    handle = await flaky.defer(Job())
    await drain(app)
    journal = await handle.journal()
    assert [(r.sequence, r.event, r.attempt) for r in journal] == [
        (1, "operation.accepted", None),
        (2, "attempt.started", 1),
        (3, "attempt.failed", 1),
        (4, "attempt.retry_scheduled", 1),
        (5, "attempt.started", 2),
        (6, "operation.completed", 2),
    ]
    assert [journal[1].attempt_id, journal[4].attempt_id] == attempt_ids
    assert len(set(attempt_ids)) == 2
    assert [r.at for r in journal] == sorted(r.at for r in journal)
    assert 'raise OSError("down")' in journal[2].data["traceback"]
    assert UUID(handle.id).version == 7
    subject = {"id": handle.id, "type": "flaky", "correlation_id": handle.id, "causation_id": None}
    assert journal[0].to_dict()["operation"] == subject


async def test_operations_asked_for_in_a_handler_join_its_chain(app):
    seen = {}

    @app.operation("leaf")
    async def leaf(value: Job, ctx: duly.Context) -> None:
        seen["leaf"] = (ctx.correlation_id, ctx.causation_id)

    @app.operation("middle")
    def middle(value: Job, ctx: duly.Context) -> None:
        seen["middle"] = (ctx.operation_id, ctx.causation_id)
        leaf.defer_sync(value)

    @app.operation("root")
    async def root(value: Job) -> None:
        await middle.run(value)

    first = await root.execute(Job())
    stranger = await doubler(app).defer(Job())
    await drain(app)
    middle_id, middle_cause = seen["middle"]
    assert (middle_cause, seen["leaf"]) == (first.id, (first.id, middle_id))
    assert [s.type for s in await app.search(correlation_id=first.id)] == ["leaf", "middle", "root"]
    assert (await stranger.status()).causation_id is None


async def test_a_handler_knows_its_caller(app):
    callers = []

    @app.operation("who")
    async def who(value: Job, ctx: duly.Context) -> None:
        callers.append(ctx.caller)

    ada = duly.Caller("ada", tenant="acme", roles={"operator"})
    await who.run(Job())
    await who.defer(Job(), caller=ada)
    await drain(app)
    assert (callers[0].id, callers[1]) == ("local", ada)


async def test_inspect_shows_projections_and_the_caller_gets_the_whole_outcome(app):
    @app.operation("pay")
    async def pay(value: Payment) -> Payment:
        return value

    handle = await pay.defer(PAYMENT)
    await drain(app)
    shown = await handle.inspect()
    assert await handle.result(0) == PAYMENT
    assert shown.value == shown.outcome
    assert (shown.value["shop"], shown.value["card"][-4:]) == ("acme", CARD[-4:])
    assert list(shown.value["holders"]["x"][0]) == ["email"]
    assert leaks(json.dumps(shown.to_dict())) == []


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize(
    "error", [OSError, duly.Fail, lambda text: duly.Reject("declined", message=text)]
)
async def test_an_error_that_quotes_the_value_is_projected_everywhere(app, caplog, inline, error):
    caplog.set_level(logging.DEBUG, "duly")

    @app.operation("pay", retry=at_once(2))
    async def pay(value: Payment) -> None:
        raise error(f"cannot charge {value!r}")

    if not inline:
        handle = await pay.defer(PAYMENT)
        await drain(app)
    with pytest.raises((duly.Failed, duly.Rejected)) as caught:
        await (pay.run(PAYMENT) if inline else handle.result(0))
    shown = await app.handle(caught.value.operation_id).inspect()
    for text in (str(caught.value), caplog.text, json.dumps(shown.to_dict())):
        assert "cannot charge" in text
        assert leaks(text) == []
    assert caught.value.__cause__ is caught.value.__context__ is None


async def test_search_filters_and_pages_newest_first(app, backend):
    double = doubler(app)
    old = await double.defer(Job())
    dead = await raiser(app, OSError(), retry=None).defer(Job())
    await drain(app)
    await backend.advance(3600)
    new = await double.defer(Job())
    between = (await new.status()).created_at - timedelta(minutes=1)

    async def found(**filters):
        return [app.handle(summary.id) for summary in await app.search(**filters)]

    assert await found() == [new, dead, old]
    assert await found(state="dead_lettered") == [dead]
    assert await found(state=duly.State.ACCEPTED) == await found(since=between) == [new]
    assert await found(type="double") == [new, old]
    assert await found(type="double", until=between) == [old]
    assert await found(limit=1, after=new.id) == [dead]
