"""A handler that was told to stop keeps its lease, its turn and its place until it returns."""

import asyncio
import threading
from collections import defaultdict

import pytest

import duly
from duly.engine.app import runtime_of
from tests.engine.kit import Job, at_once, drain
from tests.failures.conftest import brisk, scene  # noqa: F401
from tests.failures.scene import BRISK, LONG_LEASE, story
from tests.support.waiting import PATIENCE, until

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("brisk")

WAITS = {
    "its key": {"serial_by": lambda value: "one"},
    "its limit": {"limit": duly.Limit(running=1)},
}


class Gate:
    """A `def` handler whose first call blocks until it is let go."""

    def __init__(self):
        self.calls, self.open, self.ctx = [], threading.Event(), None

    def handle(self, value: Job, ctx: duly.Context) -> None:
        self.calls.append((value.n, ctx.attempt))
        if len(self.calls) == 1:
            self.ctx = ctx
            self.open.wait(PATIENCE)


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.open.set()


@pytest.fixture
def prompt_cancel(monkeypatch):
    """`cancel` hardly waits for a handler that is not going to return."""
    monkeypatch.setattr("duly.engine.commands.cancel._CANCEL_SECONDS", 0.01)


def lift_timeout(app):
    """Later attempts get the time that a slow machine needs."""
    object.__setattr__(runtime_of(app).specs["job"], "timeout", PATIENCE)


async def shown(handle, code):
    async def marked():
        status = await handle.status()
        return status.error and (status.state, status.error.code) == ("running", code)

    await until(marked, code)


async def rival(store_url, gate, **options):
    """Let another worker take whatever it may."""
    async with duly.App(store_url) as other:
        other.operation("job", **options)(gate.handle)
        await drain(other)


@pytest.mark.parametrize("waits", WAITS.values(), ids=WAITS)
async def test_nothing_starts_beside_a_thread_that_timed_out(app, store_url, gate, waits):
    options = {"timeout": 0.2, "retry": at_once(2), **waits}
    job = app.operation("job", **options)(gate.handle)
    slow, behind = await job.defer(Job(n=1)), await job.defer(Job(n=2))
    async with app.worker():
        await shown(slow, "stopping.timeout")
        lift_timeout(app)
        await rival(store_url, gate, **options)
        assert len(gate.calls) == 1
        gate.open.set()
        await asyncio.gather(slow.result(PATIENCE), behind.result(PATIENCE))
    assert await story(slow) == "accepted started stopping failed retry_scheduled started completed"


@pytest.mark.parametrize("waits", WAITS.values(), ids=WAITS)
@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.usefixtures("prompt_cancel")
async def test_nothing_starts_beside_a_cancelled_thread(app, store_url, gate, waits, elsewhere):
    job = app.operation("job", **waits)(gate.handle)
    slow = await job.defer(Job(n=1))
    async with app.worker(), duly.App(store_url) as without_code:
        await until(lambda: gate.calls)
        behind = await job.defer(Job(n=2))
        for _ in range(2):
            assert await (without_code if elsewhere else app).handle(slow.id).cancel(caller="ada")
        await shown(slow, "stopping.cancelled")
        await until(lambda: gate.ctx and gate.ctx.cancelled, "the handler to be told")
        await rival(store_url, gate, **waits)
        assert gate.calls == [(1, 1)]
        gate.open.set()
        await behind.result(PATIENCE)
    assert await story(slow) == "accepted started stopping cancelled"
    assert (await slow.journal())[-1].data == {"by": "ada", "handler": "returned"}


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.starts_process
@pytest.mark.parametrize(("isolate", "end"), [(False, "raised"), (True, "killed")])
async def test_a_cancellation_records_how_the_handler_stopped(app, tmp_path, isolate, end):
    @app.operation("job", isolate=isolate)
    def job(value: Job, ctx: duly.Context) -> None:
        (tmp_path / "started").touch()
        while not ctx.cancelled:
            threading.Event().wait(0.01)
        raise OSError

    handle = await job.defer(Job())
    async with app.worker():
        await until((tmp_path / "started").exists)
        await handle.cancel(caller="ada")
        await handle.status(PATIENCE)
    assert (await handle.journal())[-1].data == {"by": "ada", "handler": end}


async def test_a_cancellation_wins_over_a_timeout_that_would_retry(app, gate):
    slow = await app.operation("job", timeout=0.1, retry=at_once(2))(gate.handle).defer(Job())
    async with app.worker():
        await shown(slow, "stopping.timeout")
        cancelling = asyncio.create_task(slow.cancel())
        await shown(slow, "stopping.cancelled")
        gate.open.set()
        assert await cancelling
        assert (await slow.status(PATIENCE)).state == "cancelled"
    assert len(gate.calls) == 1


async def test_a_cancellation_that_was_stored_stands_if_the_handler_returns_first(
    app, store_url, gate, monkeypatch
):
    monkeypatch.setattr("duly.engine.execution.heartbeat._LONGEST_INTERVAL", PATIENCE)
    slow = await app.operation("job")(gate.handle).defer(Job())
    async with app.worker(), duly.App(store_url) as other:
        await until(lambda: gate.calls)
        cancelling = asyncio.create_task(other.handle(slow.id).cancel())
        await shown(slow, "stopping.cancelled")
        gate.open.set()
        assert await cancelling
    assert (await slow.status()).state == "cancelled"
    assert (await slow.journal())[-1].data["handler"] == "returned"


async def test_a_thread_keeps_its_lease_after_its_workers_loop_has_ended(
    app, store_url, scene, gate
):
    async def embed():
        embedded = duly.App(store_url, lease=LONG_LEASE)
        embedded.operation("job")(gate.handle)
        async with embedded.worker(grace=0):
            await until(lambda: gate.calls)

    slow = await app.operation("job", retry=None)(gate.handle).defer(Job(n=1))
    await asyncio.to_thread(asyncio.run, embed())
    await shown(slow, "stopping.shutdown")

    async with app.worker():
        await scene.leases_pass(2, slow)
        await rival(store_url, gate)
        assert gate.calls == [(1, 1)]
        gate.open.set()
        await slow.result(PATIENCE)
    assert await story(slow) == "accepted started stopping retry_scheduled started completed"


async def test_the_next_of_a_key_waits_for_an_async_handlers_clean_up(app):
    order, cleaned = defaultdict(asyncio.Event), asyncio.Event()

    @app.operation("job", timeout=0.1, retry=None, serial_by=lambda value: "one")
    async def job(value: Job) -> None:
        order[value.n].set()
        try:
            await asyncio.sleep(PATIENCE * (value.n == 1))
        finally:
            await cleaned.wait()

    slow, behind = await job.defer_many([Job(n=1), Job(n=2)])
    async with app.worker():
        await shown(slow, "stopping.timeout")
        lift_timeout(app)
        assert not order[2].is_set()
        cleaned.set()
        await behind.result(PATIENCE)


@pytest.mark.parametrize(
    ("name", "code", "ending"),
    [
        ("thread.brief", "stopping.timeout", "failed dead_lettered"),
        ("thread", "stopping.cancelled", "cancelled"),
    ],
)
@pytest.mark.usefixtures("prompt_cancel")
async def test_the_next_worker_ends_it_as_marked_if_its_process_dies(scene, name, code, ending):
    handle = await scene.defer(name, "wait")
    worker = scene.worker()
    await scene.sees(handle, "started")
    if code == "stopping.cancelled":
        await handle.cancel()
    await shown(handle, code)
    scene.backend.freeze(worker)  # or its last renewal might land after the clock has moved
    worker.destroy()

    await scene.backend.advance(3600)
    await drain(scene.app)

    assert await story(handle) == f"accepted started stopping {ending}"
    told = (await handle.journal())[-1].data.get("handler")
    assert told == ("lost" if code == "stopping.cancelled" else None)


async def test_a_thread_takes_back_a_lease_that_an_outage_ended(scene, monkeypatch):
    # The newcomer waits for the thread's worker, however slowly that thaws.
    monkeypatch.setattr("duly.engine.worker.claim._RENEWALS", 10 * PATIENCE)
    handle = await scene.defer("thread", "wait", "")
    worker = scene.worker(slots=1)
    await scene.sees(handle, "started")
    scene.backend.freeze(worker)  # so that it cannot renew first
    await scene.backend.advance(3600)
    store = await runtime_of(scene.app).store()

    async def seized():
        return (await store.read([handle.id]))[handle.id].fence > 1

    async with scene.app.worker() as newcomer:
        await until(seized)
        worker.thaw()
        await newcomer.drain()

    await shown(handle, "stopping.lapsed")
    assert not scene.marked(handle, "started", attempt=2)


async def test_a_retry_waits_for_a_thread_that_an_async_handler_borrowed(scene):
    handle = await scene.defer("loop.hasty", "borrow", "")
    scene.worker(constants=BRISK)
    await shown(handle, "stopping.timeout")
    await scene.serves()
    assert not scene.marked(handle, "started", attempt=2)
    scene.release(handle)
    assert (await handle.result(PATIENCE)).attempt == 2
