"""How a workflow ends when it does not complete, and what its replay keeps."""

import pytest

import duly
from tests.workflows.shop import DAY, Order, Shipped, ending


def saga(shop, last=None):
    @shop.workflow()
    async def flow(order: Order, flow: duly.Flow) -> str:
        await shop.do.run("reserve")
        flow.undo(shop.do.run, "refund")
        await shop.do.run("charge")
        flow.undo(shop.do.run, "unpack")
        await shop.do.run("pack")
        await shop.do.run("label")
        if last:
            await last(flow)
        return await shop.do.run("ship")

    return flow


FORWARD = ["reserve", "charge", "pack", "label"]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (duly.Reject("no.stock", "conflict"), ("rejected", "no.stock")),
        (duly.Fail("lost"), ("failed", "lost")),
        (KeyError(), ("failed", "attempt.exception")),
    ],
)
async def test_an_uncaught_ending_of_a_step_runs_the_undos_latest_first(lite, fault, expected):
    lite.faults = {"ship": fault}
    assert await ending(await lite.start(saga(lite))) == expected
    assert lite.calls == [*FORWARD, "ship", "unpack", "refund"]


async def test_a_failed_workflow_names_the_step_and_its_error(lite):
    lite.faults = {"ship": duly.Fail("lost", message="no such address")}
    handle = await lite.start(saga(lite))
    [step] = await lite.app.search(type="do", state="failed")
    message = (await handle.status()).error.message
    assert message == f"the step do ({step.id}) failed: no such address"


async def test_a_bug_undoes_nothing_and_its_replay_goes_on_from_there(shop):
    bugs = [ZeroDivisionError()]

    async def last(flow):
        await flow.receive(Shipped)
        await flow.sleep(DAY)
        if bugs:
            raise bugs[0]
        await flow.receive(Shipped)

    handle = await shop.start(saga(shop, last))
    await handle.signal(Shipped())
    await handle.signal(Shipped())
    await shop.drain()
    await shop.after(DAY + 1)
    assert await ending(handle) == ("dead_lettered", "attempt.exception")

    bugs.clear()
    replay = await handle.replay()
    await shop.drain()
    assert await replay.result(0) == "SHIP" and shop.calls == [*FORWARD, "ship"]


async def test_a_replay_does_what_was_undone_anew_and_a_failed_step_under_its_old_key(shop):
    shop.faults = {"ship": TimeoutError()}
    handle = await shop.start(saga(shop))
    before = dict(zip(shop.calls, shop.origins, strict=True))
    [letter] = await shop.app.search(state="dead_lettered")
    with pytest.raises(duly.WrongState, match="replay that workflow"):
        await shop.app.handle(letter.id).replay()
    assert await shop.app.replay_all("do") == []
    second = await handle.replay()
    await shop.drain()
    assert shop.calls[7:] == ["charge", "pack", "ship", "unpack", "refund"]
    shop.faults = {}

    third = await second.replay()
    await shop.drain()

    assert await third.result(0) == "SHIP" and shop.calls[12:] == ["charge", "pack", "ship"]
    origins = {text: set() for text in before}
    for text, origin in zip(shop.calls, shop.origins, strict=True):
        origins[text].add(origin)
    counts = [len(origins[text]) for text in ("reserve", "charge", "ship", "refund")]
    assert counts == [1, 3, 1, 2]


async def test_an_undo_that_is_given_a_result_belongs_to_that_step(lite):
    lite.faults = {"ship": duly.Fail("lost")}

    @lite.workflow()
    async def flow(order: Order, flow: duly.Flow) -> None:
        flow.undo(lite.other.run, await lite.do.run("charge"))
        await lite.do.run("label")
        await lite.do.run("ship")

    handle = await lite.start(flow)
    lite.faults = {}
    await handle.replay()
    await lite.drain()
    assert lite.calls == ["charge", "label", "ship", "CHARGE", "charge", "ship"]


async def test_a_replay_keeps_a_caught_failure_and_redoes_only_the_failures_of_a_map(lite):
    lite.faults = dict.fromkeys(["try", "b", "d"], duly.Fail("no"))

    @lite.workflow("child")
    async def child(order: Order, flow: duly.Flow) -> list[str]:
        return await flow.map(lite.do.run, "abcd")

    @lite.workflow()
    async def flow(order: Order, flow: duly.Flow) -> list[str]:
        try:
            await lite.do.run("try")
        except duly.Failed:
            await lite.do.run(f"instead {flow.now()} {flow.random.random()}")
        await flow.first(lite.slow.run("loser"), lite.do.run("winner"))
        return await child.run(order)

    handle = await lite.start(flow)
    lite.faults, lite.calls = {}, []
    replay = await handle.replay()
    await lite.drain(queues=None)
    assert await replay.result(0) == list("ABCD") and sorted(lite.calls) == ["b", "d"]


async def test_an_undo_that_fails_makes_a_dead_letter_whose_replay_finishes_undoing(lite):
    lite.faults = {"unpack": duly.Fail("stuck")}
    handle = await lite.start(saga(lite, lambda flow: flow.receive(Shipped)))
    await handle.cancel()
    await lite.drain()
    assert await ending(handle) == ("dead_lettered", "workflow.undo_failed")

    lite.faults = {}
    replay = await handle.replay()
    await lite.drain()
    assert await ending(replay) == ("cancelled", "operation.cancelled")
    assert lite.calls == [*FORWARD, "unpack", "refund", "unpack"]


@pytest.mark.parametrize("force", [False, True])
async def test_cancel_ends_what_it_waits_for_and_leaves_what_it_deferred(shop, force):
    @shop.workflow("child")
    async def child(order: Order, flow: duly.Flow) -> None:
        flow.undo(shop.do.run, "inner")
        await shop.slow.run("awaited")

    @shop.workflow()
    async def flow(order: Order, flow: duly.Flow) -> None:
        flow.undo(shop.do.run, "outer")
        await shop.slow.defer("deferred")
        await child.run(order)

    handle = await shop.start(flow)
    assert await handle.cancel(force=force) and await handle.cancel()
    await shop.drain()

    assert await ending(handle) == ("cancelled", "operation.cancelled")
    assert shop.calls == ([] if force else ["inner", "outer"])
    assert await shop.states("slow") == ["accepted", "cancelled"]
    assert await shop.states("child") == ["cancelled"]


async def test_again_starts_anew(lite):
    handle = await lite.start(saga(lite))
    await handle.replay(again=True)
    await lite.drain()
    assert lite.calls == [*FORWARD, "ship"] * 2
