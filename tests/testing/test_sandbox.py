from datetime import timedelta

import pytest

import duly
from duly.testing import Sandbox
from tests.engine.kit import Done, Job, doubler, raiser, state


def test_a_plain_test_drains_the_queue_and_moves_the_clock(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    app = duly.App()
    double = doubler(app)
    with Sandbox(app) as sandbox:
        began = sandbox.now_sync()
        now, later = double.defer_sync(Job(n=1)), double.defer_sync(Job(n=2), delay=3600)
        sandbox.drain_sync()
        assert (now.result_sync(0), later.status_sync().state) == (Done(n=2), "accepted")
        sandbox.advance_sync(timedelta(hours=1))
        assert sandbox.now_sync() - began >= timedelta(hours=1)
        assert later.status_sync().state == "accepted"
        sandbox.drain_sync()
        assert later.result_sync(0) == Done(n=4)
    assert (list(tmp_path.iterdir()), caplog.text) == ([], "")


async def test_the_real_store_is_untouched_and_each_sandbox_is_fresh(app):
    double = doubler(app)
    real = await double.defer(Job())
    for _ in range(2):
        async with Sandbox(app) as sandbox:
            assert await app.search() == []
            await double.defer(Job())
            await sandbox.finish()
    assert [(s.id, s.state) for s in await app.search()] == [(real.id, "accepted")]


async def test_a_plain_with_block_serves_an_async_test():
    app = duly.App()
    double = doubler(app)
    for n in range(2):
        with Sandbox(app) as sandbox:
            handle = await double.defer(Job(n=n), delay=3600)
            await sandbox.finish()
            assert await handle.result(0) == Done(n=2 * n)
            assert len(await app.search()) == 1


async def test_outside_its_block_a_sandbox_runs_nothing(app):
    real = await doubler(app).defer(Job())
    with pytest.raises(duly.Misuse, match="enter the sandbox first"):
        await Sandbox(app).drain()
    assert await state(real) == "accepted"


async def test_drain_follows_what_handlers_defer():
    app, seen = duly.App(), []

    @app.operation("count")
    def count(value: Job) -> None:
        seen.append(value.n)
        if value.n:
            count.defer_sync(Job(n=value.n - 1))

    async with Sandbox(app) as sandbox:
        await count.defer(Job(n=3))
        await sandbox.drain()
    assert seen == [3, 2, 1, 0]


async def test_finish_jumps_over_delays_and_retry_waits():
    app = duly.App()
    broken = raiser(app, OSError(), retry=duly.Retry(attempts=4, delay=timedelta(days=1)))
    async with Sandbox(app) as sandbox:
        handle = await broken.defer(Job(), delay=timedelta(days=400))
        await sandbox.finish()
        status = await handle.status()
    assert (status.state, status.attempts) == ("dead_lettered", 4)
    assert status.ended_at - status.created_at > timedelta(days=402)


async def test_finish_gives_up_on_work_that_never_ends(monkeypatch):
    monkeypatch.setattr("duly.testing.sandbox._MOST_JUMPS", 5)
    app = duly.App()
    async with Sandbox(app) as sandbox:
        await raiser(app, duly.RetryAfter(60, counts=False)).defer(Job())
        with pytest.raises(duly.Misuse, match="use advance and drain"):
            await sandbox.finish()


async def test_with_more_slots_a_handler_can_wait_for_another_operation():
    app = duly.App()
    double = doubler(app)

    @app.operation("parent")
    async def parent(value: Job) -> Done:
        return await (await double.defer(value)).result()

    async with Sandbox(app, slots=2) as sandbox:
        handle = await parent.defer(Job(n=2))
        await sandbox.drain()
        assert await handle.result(0) == Done(n=4)
