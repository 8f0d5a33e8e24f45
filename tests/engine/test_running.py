import asyncio
import gc
import threading
from datetime import UTC, datetime, timedelta, timezone
from uuid import UUID, uuid4

import pytest

import duly
from duly.engine.app import runtime_of
from duly.store.port import Hint
from tests.engine.kit import Done, Job, doubler, drain, events, raiser, state, wait_of
from tests.support.waiting import PATIENCE

LIFE = ["operation.accepted", "attempt.started", "operation.completed"]


async def async_function(value: Job) -> Done:
    return Done(n=value.n + 1)


async def async_function_with_context(value: Job, ctx: duly.Context) -> Done:
    return Done(n=value.n + ctx.attempt)


def function(value: Job) -> Done:
    return Done(n=value.n + 1)


def function_with_context(value: Job, ctx: duly.Context) -> Done:
    return Done(n=value.n + ctx.attempt)


class AsyncClass:
    async def handle(self, value: Job, ctx: duly.Context) -> Done:
        return Done(n=value.n + ctx.attempt)


class Class:
    calls = 0

    def handle(self, value: Job) -> Done:
        self.calls += 1  # an instance serves one attempt
        return Done(n=value.n + self.calls)


class StaticClass:
    @staticmethod
    def handle(value: "Job") -> "Done":
        return Done(n=value.n + 1)


FORMS = [async_function, async_function_with_context, function, function_with_context]


@pytest.mark.parametrize("handler", [*FORMS, AsyncClass, Class, StaticClass])
async def test_every_form_of_handler_runs_inline_and_deferred(app, handler):
    operation = app.operation("add")(handler)
    inline = await operation.execute(Job(n=1))
    handle = await operation.defer(Job(n=2))
    assert await state(handle) == "accepted"
    await drain(app)
    assert (inline.outcome, inline.replayed) == (Done(n=2), False)
    assert await handle.result(0) == Done(n=3)
    assert await events(handle) == await events(app.handle(inline.id)) == LIFE


async def test_def_handlers_run_side_by_side_in_threads(app):
    together = threading.Barrier(5)

    @app.operation("meet")
    def meet(value: Job) -> Done:
        return Done(n=together.wait(PATIENCE))

    handles = await meet.defer_many([Job()] * 5)
    await drain(app)
    assert {(await handle.result(0)).n for handle in handles} == set(range(5))


async def test_an_outcome_may_be_none(app):
    @app.operation("find")
    async def find(value: Job) -> Done | None:
        return Done(n=value.n) if value.n else None

    handles = await find.defer_many([Job(n=0), Job(n=1)])
    await drain(app)
    assert [await handle.result(0) for handle in handles] == [None, Done(n=1)]
    assert await find.run(Job()) is None


async def test_a_running_worker_takes_new_work_and_timers(app):
    double = doubler(app)
    async with app.worker():
        assert await (await double.defer(Job(n=1))).result(PATIENCE) == Done(n=2)
        timer = await double.defer(Job(n=2), delay=0.05)
        assert await timer.result(PATIENCE) == Done(n=4)
    accepted, started, _ = await timer.journal()
    assert started.at - accepted.at >= timedelta(seconds=0.05)


@pytest.mark.parametrize("how", ["seconds", "timedelta", "at"])
async def test_a_delayed_operation_runs_when_due_and_not_before(app, backend, how):
    year = timedelta(days=365)
    when = {
        "seconds": {"delay": year.total_seconds()},
        "timedelta": {"delay": year},
        "at": {"at": datetime.now(timezone(timedelta(hours=-7))) + year},
    }[how]
    handle = await doubler(app).defer(Job(n=1), **when)
    await backend.advance(year.total_seconds() - 600)
    await drain(app)
    assert await state(handle) == "accepted"
    await backend.advance(601)
    await drain(app)
    assert await handle.result(0) == Done(n=2)


async def test_a_time_in_the_past_is_due_now(app):
    handle = await doubler(app).defer(Job(), at=datetime(2001, 1, 1, tzinfo=UTC))
    await drain(app)
    assert await state(handle) == "completed"


async def test_defer_many_gives_a_handle_for_each_value_in_order(app):
    double = doubler(app)
    handles = await double.defer_many(Job(n=n) for n in range(300))
    await drain(app, 100)
    assert [(await handle.result(0)).n for handle in handles] == list(range(0, 600, 2))
    assert await double.defer_many([]) == []


@pytest.mark.parametrize("count", [511, 512, 513, 514, 1025])
async def test_defer_many_stores_each_value_however_the_batch_is_cut(app, count):
    handles = await doubler(app).defer_many([Job(n=n) for n in range(count)], delay=3600)
    stored = await (await runtime_of(app).store()).payloads([each.id for each in handles])
    assert [Job.model_validate_json(stored[each.id].value).n for each in handles] == [*range(count)]


async def test_defer_many_leaves_the_collector_as_it_found_it(app):
    double, before, during = doubler(app), (700, 10, 10), []

    @app.operation("guarded", authorize=lambda caller, value: during.append(gc.get_threshold()))
    async def guarded(value: Job) -> None: ...

    ours = gc.get_threshold()
    gc.set_threshold(*before)
    try:
        await asyncio.gather(double.defer_many([Job()]), double.defer_many([Job()] * 2))
        with pytest.raises(duly.Forbidden):
            await guarded.defer_many([Job()])
        assert during[0] > before == gc.get_threshold()

        deferring = asyncio.create_task(double.defer_many([Job()]))
        await asyncio.sleep(0)
        gc.set_threshold(900)
        await deferring
        assert gc.get_threshold()[0] == 900
    finally:
        gc.set_threshold(*ours)


async def test_defer_many_stores_more_than_one_commit_holds(app):
    handles = await doubler(app).defer_many([Job()] * 10_001, delay=3600)
    assert len(set(handles)) == 10_001
    assert await state(handles[0]) == await state(handles[-1]) == "accepted"


async def test_concurrent_callers_each_get_their_own_answer(app):
    double = doubler(app)

    async def ask(n):
        return (await (await double.defer(Job(n=n))).result(PATIENCE)).n

    async with app.worker():
        assert await asyncio.gather(*map(ask, range(64))) == list(range(0, 128, 2))


async def test_a_timeout_ends_the_wait_and_not_the_operation(app):
    handle = await doubler(app).defer(Job(n=4))
    with pytest.raises(TimeoutError, match="is a worker running"):
        await handle.result(timeout=0.01)
    await drain(app)
    status = await app.handle(UUID(handle.id)).status()
    assert (status.state, status.attempts, status.error) == ("completed", 1, None)
    assert status.outcome == Done(n=8)


async def test_an_app_without_the_type_reads_the_outcome_as_json(app, store_url):
    handle = await doubler(app).defer(Job(n=4))
    await drain(app)
    async with duly.App(store_url) as reader:
        assert await reader.handle(handle.id).result(0) == {"n": 8}


@pytest.mark.parametrize(
    "method", ["result", "status", "cancel", "reschedule", "replay", "journal", "inspect"]
)
async def test_an_unknown_id_is_not_found(app, method):
    with pytest.raises(duly.NotFound, match="there is no operation"):
        await getattr(app.handle(uuid4()), method)()


async def test_reschedule_moves_a_waiting_operation_either_way(app):
    handle = await doubler(app).defer(Job())
    await handle.reschedule(delay=3600)
    assert await wait_of(handle) == pytest.approx(3600, abs=1)
    then = datetime.now(UTC) + timedelta(days=2)
    await handle.reschedule(at=then)
    await drain(app)
    assert (await handle.status()).due_at == then
    await handle.reschedule()
    await drain(app)
    assert await events(handle) == [LIFE[0], *["operation.rescheduled"] * 3, *LIFE[1:]]
    with pytest.raises(duly.WrongState, match="only one that waits"):
        await handle.reschedule(delay=1)


async def test_rescheduling_a_retry_keeps_its_budget_and_its_error(app):
    handle = await raiser(app, OSError("down"), retry=duly.Retry(2, delay=3600)).defer(Job())
    await drain(app)
    await handle.reschedule()
    assert "down" in (await handle.status()).error.message
    await drain(app)
    assert await state(handle) == "dead_lettered"


async def test_a_worker_serves_only_the_queues_that_it_names(app):
    mail = await doubler(app, "mail", queue="mail").defer(Job())
    other = await doubler(app).defer(Job())
    await drain(app, queues=["mail"])
    assert (await state(mail), await state(other)) == ("completed", "accepted")
    with pytest.raises(duly.Misuse, match="the queues are: default, mail"):
        app.worker(queues=["male"])


async def test_higher_priority_runs_first_then_the_earliest_due(app):
    order = []

    async def note(value: Job) -> None:
        order.append(value.n)

    for priority in (1, 0, 3, 2):
        operation = app.operation(f"p{priority}", priority=priority)(note)
        await operation.defer(Job(n=priority * 10 + 1))
        await operation.defer(Job(n=priority * 10))
    await drain(app, 1)
    assert order == [31, 30, 21, 20, 11, 10, 1, 0]


async def test_a_worker_fills_its_slots_and_no_more(app):
    running, most, full = 0, 0, asyncio.Barrier(3)

    @app.operation("count")
    async def count(value: Job) -> None:
        nonlocal running, most
        running += 1
        most = max(most, running)
        await full.wait()
        running -= 1

    await count.defer_many([Job()] * 12)
    await drain(app, 3)
    assert most == 3


async def test_drain_returns_although_wake_ups_come_faster_than_claims(app, monkeypatch):
    session = await runtime_of(app).session()
    claim = session.store.claim

    async def overtaken(*arguments):
        session.hint(Hint.DUE)
        return await claim(*arguments)

    monkeypatch.setattr(session.store, "claim", overtaken)
    handle = await doubler(app).defer(Job(n=2))
    await drain(app)
    assert await handle.result(timeout=0) == Done(n=4)
