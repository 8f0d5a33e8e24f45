"""A worker whose handlers are quick claims more than it has slots for."""

import asyncio
import contextvars
import gc
import threading
import time
from types import SimpleNamespace

import pytest

import duly
from duly.engine.app import runtime_of
from duly.engine.execution.heartbeat import Heartbeat
from duly.engine.worker import slots
from tests.engine.kit import Job, drain, events, state
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.no_store  # so that claims keep the order of a batch
SLOTS, QUICK, SLOW = 2, 12, 30
_left_behind = contextvars.ContextVar("left_behind", default=None)


@pytest.fixture(autouse=True)
def _whatever_the_machine(monkeypatch):
    """Every attempt that ends was quick, and one that waits is handed back only if a test says so."""
    monkeypatch.setattr(slots, "QUICK", PATIENCE)
    monkeypatch.setattr(slots, "QUICK_IN_A_ROW", 4)
    monkeypatch.setattr(slots, "_OBJECTS", gc.get_threshold()[0] + 1)
    monkeypatch.setattr(slots, "_LOOKS", 10**6)


class Backlog:
    """Quick operations, and behind them some that wait for `go`."""

    def __init__(self, app, **options):
        self.app, self.began, self.go = app, [], asyncio.Event()

        self.error = None

        @app.operation("work", **options)
        async def work(value: Job) -> None:
            assert _left_behind.get() is None
            _left_behind.set(value.n)
            self.began.append(value.n)
            if value.n >= QUICK:
                await self.go.wait()
                if self.error:
                    raise self.error

        self.work = work

    async def fill(self):
        self.handles = await self.work.defer_many([Job(n=n) for n in range(QUICK + SLOW)])

    async def ahead(self):
        """Once the slots are held, the handles of those that are claimed and have not begun."""
        await until(lambda: len(self.began) >= QUICK + SLOTS)
        await until(self._quick_are_settled)
        return [each for each in self.handles[QUICK + SLOTS :] if await state(each) == "running"]

    async def one_went_back(self):
        records = [it for each in self.handles[QUICK + SLOTS :][:3] for it in await each.journal()]
        return any(record.data.get("reason") == "busy" for record in records)

    async def _quick_are_settled(self):
        return await state(self.handles[QUICK - 1]) == "completed"


async def test_those_claimed_ahead_keep_their_leases_and_start_in_order_as_slots_come_free(app):
    backlog = Backlog(app)
    await backlog.fill()
    async with app.worker(SLOTS) as worker:
        cancelled, kept, *others = await until(lambda: _at_least(2, backlog))
        assert len(others) + 2 <= 10
        heartbeat = Heartbeat.of(await runtime_of(app).session())
        assert kept.id in {attempt.claim.id for attempt in list(heartbeat.attempts)}
        await cancelled.cancel()
        await until(lambda: _is(cancelled, "cancelled"))
        assert len(backlog.began) == QUICK + SLOTS
        backlog.go.set()
        await worker.drain()
    assert backlog.began == [n for n, each in enumerate(backlog.handles) if each is not cancelled]
    assert await events(kept) == ["operation.accepted", "attempt.started", "operation.completed"]


async def test_when_handlers_turn_slow_they_go_back_for_other_workers(app, monkeypatch):
    backlog = Backlog(app, retry=duly.Retry(attempts=1))
    await backlog.fill()
    async with app.worker(SLOTS):
        await until(backlog.ahead)
        monkeypatch.setattr(slots, "_LOOKS", 2)
        await until(backlog.one_went_back)
        async with app.worker(SLOW) as other:
            await until(lambda: len(backlog.began) == QUICK + SLOW)
            backlog.go.set()
            await other.drain()
    assert sorted(backlog.began) == list(range(QUICK + SLOW))
    assert {await state(each) for each in backlog.handles} == {"completed"}


async def test_one_whose_lease_ran_out_while_it_waited_does_not_start_under_that_claim(
    app, monkeypatch
):
    backlog = Backlog(app)
    await backlog.fill()
    async with app.worker(SLOTS) as worker:
        first, *_ = await until(backlog.ahead)
        session = await runtime_of(app).session()
        with monkeypatch.context() as frozen:  # the slots' clock alone, so no heartbeat notices
            thawed = time.monotonic() + 2 * session.lease
            frozen.setattr(
                slots, "time", SimpleNamespace(monotonic=lambda: thawed, sleep=time.sleep)
            )
            backlog.go.set()
            await until(backlog.one_went_back)
        await worker.drain()
    assert "busy" in [record.data.get("reason") for record in await first.journal()]
    assert sorted(backlog.began) == list(range(QUICK + SLOW))


async def test_a_shutdown_hands_them_back_unstarted_and_restores_the_collector(app):
    backlog, thresholds = Backlog(app), gc.get_threshold()
    await backlog.fill()
    async with app.worker(SLOTS, grace=0):
        ahead = await until(backlog.ahead)
        assert gc.get_threshold() > thresholds
    assert gc.get_threshold() == thresholds
    assert len(backlog.began) == QUICK + SLOTS
    assert {await state(each) for each in ahead} == {"retry_scheduled"}


async def test_they_do_not_start_once_a_handler_has_asked_to_hold_its_type(app):
    backlog = Backlog(app)
    await backlog.fill()
    async with app.worker(SLOTS):
        await until(lambda: _at_least(SLOTS + 1, backlog))
        backlog.error = duly.RetryAfter(600, hold=True)
        backlog.go.set()
        await until(backlog.one_went_back)


async def test_a_worker_that_serves_a_limit_claims_nothing_ahead(app):
    backlog = Backlog(app, limit=duly.Limit(per_second=10_000))
    await backlog.fill()
    async with app.worker(SLOTS, grace=0):
        assert not await backlog.ahead()


async def test_slots_bound_the_threads_that_run_at_once(app):
    pairs, running, seen = threading.Barrier(SLOTS), set(), []

    @app.operation("pair")
    def pair(value: Job) -> None:
        running.add(value.n)
        pairs.wait(PATIENCE)
        seen.append(len(running))
        pairs.wait(PATIENCE)
        running.remove(value.n)

    await pair.defer_many([Job(n=n) for n in range(60)])
    await drain(app, SLOTS)
    assert seen == [SLOTS] * 60


async def _at_least(count, backlog):
    return found if len(found := await backlog.ahead()) >= count else None


async def _is(handle, expected):
    return await state(handle) == expected
