"""Leases are kept while an attempt runs, and never mistaken for due times."""

import asyncio
import json
import threading
from datetime import timedelta

import pytest

from duly.engine.app import runtime_of
from tests.failures import troubled
from tests.failures.scene import BRISK, ONE_ATTEMPT, reaches, story
from tests.failures.troubled import DAY, KINDS
from tests.support.waiting import PATIENCE, until


async def test_handler_that_blocks_the_loop_for_three_leases_keeps_every_lease(scene):
    plans = [scene.plan("wait"), scene.plan("block"), scene.plan()]
    handles = waiting, blocking, _unstarted = await scene.app.named("loop").defer_many(plans)
    scene.worker(constants=BRISK)
    await scene.sees(blocking, "started")

    async with scene.app.worker():
        await scene.leases_pass(3, *handles)
        await scene.serves()

        scene.release(blocking)
        scene.release(waiting)
        for handle in handles:
            await handle.result(PATIENCE)
            assert await story(handle) == ONE_ATTEMPT


async def test_inline_operation_keeps_its_lease_beside_a_worker(scene):
    caller = scene.script("job.run_sync(plan('block'))", CONSTANTS=json.dumps(BRISK))
    [found] = await until(scene.app.search)
    handle = scene.app.handle(found.id)

    async with scene.app.worker():
        await scene.leases_pass(2, handle)
        await scene.serves()

    scene.release(handle)
    assert await caller.exit_code() == 0
    assert await story(handle) == ONE_ATTEMPT


async def test_heartbeat_in_flight_leaves_a_retry_its_due_time(scene, brisk, monkeypatch):
    store_class = type(await runtime_of(scene.app).store())
    renew = store_class.renew
    sent, delivered, answered = threading.Event(), threading.Event(), threading.Event()

    async def delayed_renew(*arguments):
        sent.set()
        await until(delivered.is_set)
        held = await renew(*arguments)
        answered.set()
        return held

    monkeypatch.setattr(store_class, "renew", delayed_renew)
    handle = await scene.defer("loop.patient", "wait raise")
    async with troubled.build(scene.backend.url, lease=PATIENCE) as app, app.worker():
        await until(sent.is_set, "a heartbeat")
        scene.release(handle)
        scheduled = await reaches(handle, "retry_scheduled")
        delivered.set()
        await until(answered.is_set, "the heartbeat's answer")

    assert (await handle.status()).due_at == scheduled.due_at
    assert scheduled.due_at - scheduled.created_at >= timedelta(days=1)


async def test_wait_far_longer_than_the_lease_ends_in_one_attempt_at_the_due_time(scene):
    delayed = await scene.defer("loop", delay=DAY)
    dated = await scene.defer("loop", at=await scene.now() + timedelta(days=1))
    retried = await scene.defer("loop.patient", "raise", "")
    scene.worker(lease=PATIENCE)
    scene.worker(lease=PATIENCE)
    await reaches(retried, "retry_scheduled")
    due = {handle: (await handle.status()).due_at for handle in (delayed, dated, retried)}

    await scene.backend.advance(DAY - 10 * PATIENCE)
    await scene.serves()
    assert [(await handle.status()).attempts for handle in due] == [0, 0, 1]
    await scene.backend.advance((min(due.values()) - await scene.now()).total_seconds() - 0.5)

    for handle, due_at in due.items():
        await handle.result(PATIENCE)
        assert (await handle.journal())[-2].at >= due_at
    assert await story(delayed) == await story(dated) == ONE_ATTEMPT
    assert await story(retried) == "accepted started failed retry_scheduled started completed"


@pytest.mark.parametrize("skew", [3600, -3600])
async def test_host_with_a_wrong_clock_runs_nothing_early_and_steals_no_lease(scene, skew):
    held_by_right = await scene.defer("loop", "wait")
    scene.worker(slots=1)
    await scene.sees(held_by_right, "started")
    caller = scene.script("print(job.defer_sync(plan(), delay=1800).id)", CLOCK_SKEW=skew)
    assert await caller.exit_code() == 0
    later = [scene.app.handle(caller.output), await scene.defer("loop", delay=1800)]
    held_by_wrong = await scene.defer("loop", "wait")
    scene.worker(constants=BRISK, CLOCK_SKEW=skew)
    await scene.sees(held_by_wrong, "started")

    scene.release(held_by_right)
    await held_by_right.result(PATIENCE)
    await scene.renewals(held_by_wrong, 3)
    scene.release(held_by_wrong)
    await held_by_wrong.result(PATIENCE)

    assert await story(held_by_right) == await story(held_by_wrong) == ONE_ATTEMPT
    assert [await story(handle) for handle in later] == ["accepted"] * 2
    await scene.backend.advance(1800)
    await asyncio.gather(*(handle.result(PATIENCE) for handle in later))


@pytest.mark.parametrize("kind", KINDS)
async def test_cancelling_from_another_process_interrupts_the_attempt(scene, kind):
    handle = await scene.defer(kind, "poll")
    scene.worker(slots=1, constants=BRISK)
    await scene.sees(handle, "started")

    assert await handle.cancel()

    await scene.sees(handle, "interrupted")
    await reaches(handle, "cancelled")
    await scene.serves()
    assert await story(handle) == f"accepted started {'stopping ' * (kind == 'thread')}cancelled"


@pytest.mark.no_store  # so that the claim keeps their order
async def test_attempt_cancelled_while_the_loop_is_blocked_never_starts(scene):
    plans = [scene.plan("block"), scene.plan()]
    blocking, behind = await scene.app.named("loop").defer_many(plans)
    scene.worker(constants=BRISK)
    await scene.sees(blocking, "started")
    assert await behind.cancel()
    await scene.renewals(blocking, 3)  # so that one has begun and ended since

    scene.release(blocking)

    await scene.serves()
    assert not scene.marked(behind, "started")
