"""Steps that a key or a reference may refuse, which a resume admits only under its fence."""

import asyncio

import pytest

import duly
from duly.engine.app import runtime_of
from duly.engine.workflow.events import InboxEvents
from tests.support.waiting import until
from tests.workflows.shop import Order, ending


@pytest.mark.parametrize("frozen_at", [1, 2])
async def test_a_frozen_resume_starts_nothing_after_a_forced_cancel(lite, monkeypatch, frozen_at):
    @lite.workflow()
    async def flow(order: Order) -> None:
        await lite.slow.using(key="once").run("charge")

    resumes, thaw, fetch = [], asyncio.Event(), InboxEvents.fetch

    async def freezing(self, names):
        await fetch(self, names)
        resumes.append(self)
        if len(resumes) == frozen_at:
            await thaw.wait()

    monkeypatch.setattr(InboxEvents, "fetch", freezing)
    session = await runtime_of(lite.app).session()
    handle = await flow.defer(Order())
    async with lite.app.worker(queues=["default"]) as worker:
        await until(lambda: len(resumes) == frozen_at, "the resume")
        monkeypatch.setattr(session.heartbeat, "interrupt", lambda *_: None)  # as if far away
        await handle.cancel(force=True)
        thaw.set()
        await worker.drain()
    assert await lite.states("slow") == ["cancelled"] * (frozen_at - 1)


async def test_steps_that_begin_together_share_their_keys_and_references(shop):
    @shop.workflow()
    async def flow(order: Order, flow: duly.Flow) -> list[str]:
        _, repeat, _ = await flow.all(
            shop.slow.using(reference="r").defer("a"),
            shop.slow.using(key="k", reference="r").defer("b"),
            shop.slow.using(key="k").defer("b"),
            return_exceptions=True,
        )
        assert isinstance(repeat, duly.Duplicate)
        return await flow.map(shop.do.using(key="same").run, "ccc")

    assert await shop.outcome(flow) == ["C"] * 3
    assert (shop.calls, await shop.states("slow")) == (["c"], ["accepted"] * 2)


@pytest.mark.parametrize("alone_first", [True, False])
async def test_a_deferred_dead_letter_is_replayed_once_alone_or_with_its_workflow(
    lite, alone_first
):
    @lite.workflow()
    async def flow(order: Order) -> str:
        return await (await lite.do.defer("pay")).result()

    lite.faults = {"pay": OSError()}
    handle = await lite.start(flow)
    [letter] = await handle.steps()
    lite.faults = {}
    if alone_first:
        await lite.app.handle(letter.id).replay()
    replay = await handle.replay()
    await lite.drain()
    await lite.app.handle(letter.id).replay()
    await lite.after(301)
    assert (await replay.result(0), lite.calls) == ("PAY", ["pay"] * 2)


async def test_workflows_that_shared_a_dead_letter_share_its_replay(lite):
    @lite.workflow()
    async def flow(order: Order) -> str:
        return await lite.do.using(key="once").run("pay")

    lite.faults = {"pay": OSError()}
    handles = [await lite.start(flow), await lite.start(flow)]
    lite.faults = {}
    for handle in reversed(handles):
        assert await ending(handle) == ("failed", "attempt.exception")
        replay = await handle.replay()
        await lite.drain()
        assert await replay.result(0) == "PAY"
    assert lite.calls == ["pay"] * 2
