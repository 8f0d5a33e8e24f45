"""Workers that die or freeze."""

import pytest

import duly
from duly.engine.app import runtime_of
from duly.model.retry import MAX_LOSSES
from tests.failures.scene import BRISK, LONG_LEASE, ONE_LOSS, story
from tests.failures.troubled import KINDS
from tests.support.backends import PostgresBackend
from tests.support.waiting import PATIENCE, until


@pytest.mark.parametrize("kind", KINDS)
async def test_killed_workers_attempt_is_taken_over_within_the_lease_plus_a_second(scene, kind):
    async def takeover():
        """The seconds from the kill to the next attempt, of which the store's clock skips most."""
        handle = await scene.defer(f"{kind}.once", "wait", "")
        victim = scene.worker(slots=1)
        await scene.sees(handle, "started")
        async with scene.app.worker():
            await scene.serves()
            if kind == "thread":  # a worker that has just started leaves threads a while
                await scene.outlasts(handle, 1.5)
            scene.backend.freeze(victim)
            victim.destroy()
            killed_at = await scene.now()
            await scene.backend.advance(LONG_LEASE)
            assert (await handle.result(PATIENCE)).attempt == 2
        assert await story(handle) == ONE_LOSS
        return ((await handle.journal())[-2].at - killed_at).total_seconds()

    # A stall of the machine spoils one try, and a slow takeover all of them.
    for _ in range(8):
        if (seconds := await takeover()) <= LONG_LEASE + 1:
            break
    assert seconds <= LONG_LEASE + 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", ["wait", "wait raise"])
@pytest.mark.parametrize("wakes", ["before", "after"])
async def test_frozen_worker_cannot_write_over_its_successor(scene, brisk, kind, ending, wakes):
    handle = await scene.defer(kind, ending, "wait")
    stale = scene.worker(slots=1)
    await scene.sees(handle, "started")
    scene.backend.freeze(stale)
    await scene.backend.advance(LONG_LEASE + 1)
    async with scene.app.worker(grace=0):
        await scene.sees(handle, "started", attempt=2)
        if wakes == "after":
            scene.release(handle, attempt=2)
            await handle.result(PATIENCE)
        before = await handle.journal()

        scene.release(handle)
        stale.thaw()
        assert await stale.stop() == 0  # it has tried every write that it ever will

        # Whichever met the fence first: its result, or its heartbeat.
        assert "its result is discarded" in stale.output or "was interrupted" in stale.output
        assert await handle.journal() == before
        scene.release(handle, attempt=2)
        assert (await handle.result(PATIENCE)).attempt == 2
    assert await story(handle) == ONE_LOSS


@pytest.mark.parametrize("kind", KINDS)
async def test_thawed_worker_interrupts_what_it_lost_and_serves_again(scene, brisk, kind):
    handle = await scene.defer(kind, "poll", "")
    stale = scene.worker(slots=1)
    await scene.sees(handle, "started")
    scene.backend.freeze(stale)
    await scene.backend.advance(LONG_LEASE + 1)
    async with scene.app.worker():
        await handle.result(PATIENCE)

    stale.thaw()

    await scene.sees(handle, "interrupted")
    await scene.serves()
    assert await story(handle) == ONE_LOSS


@pytest.mark.parametrize(
    ("name", "death", "position"),
    [("loop.once", "kill", 0), ("loop.once", "exit", 50), ("thread", "kill", 25)],
)
async def test_operation_that_kills_its_process_takes_no_neighbour_with_it(
    scene, name, death, position
):
    plans = [scene.plan() for _ in range(50)]
    plans.insert(position, scene.plan(death))
    healthy = await scene.app.named(name).defer_many(plans)
    killer = healthy.pop(position)
    store = await runtime_of(scene.app).store()

    async def all_ended():
        found = await store.read([each.id for each in (killer, *healthy)])
        return all(each.state.terminal for each in found.values())

    async def died_or_done():
        return not worker.alive or await all_ended()

    while not await all_ended():
        await scene.backend.advance(LONG_LEASE + 1)
        worker = scene.worker(constants=BRISK)
        await until(died_or_done, "the worker to die or finish")
        if isinstance(scene.backend, PostgresBackend):
            with scene.backend.unavailable():  # waits for a claim that has outlived its sender
                pass

    status = await killer.status()
    assert (status.state, status.attempts) == ("dead_lettered", MAX_LOSSES)
    assert status.error.code == "attempt.lost"
    assert [(await handle.status()).state for handle in healthy] == ["completed"] * 50


@pytest.mark.parametrize("kind", KINDS)
async def test_inline_operation_whose_process_is_killed_fails_as_lost(scene, brisk, kind):
    await scene.script(f"app.named({kind!r}).run_sync(plan('kill'))").exit_code()
    [found] = await scene.app.search()
    handle = scene.app.handle(found.id)
    await scene.backend.advance(LONG_LEASE + 1)

    async with scene.app.worker():
        with pytest.raises(duly.Failed):
            await handle.result(PATIENCE)
    assert (await handle.status()).error.code == "attempt.lost"
    assert await story(handle) == "accepted started lost failed"
