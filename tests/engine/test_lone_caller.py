"""A lone caller takes the short way to the store, and a crowd still shares commits."""

import asyncio
import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

import duly
from duly.engine.app import runtime_of
from duly.engine.runtime.session import Session
from duly.engine.support.batcher import Batcher
from duly.engine.support.funnel import Funnel
from duly.engine.support.sync import run_sync
from duly.model.errors import KeyConflict, Misuse
from duly.store.port import Hint
from duly.store.redis import blocking, server
from duly.store.sqlite import store as sqlite_store

KEY = "A" * 43 + "="


class Job(BaseModel):
    n: int


@pytest.fixture
def job(store_url, monkeypatch):
    monkeypatch.setattr(server, "CHECK_SECONDS", 3600)
    monkeypatch.setattr(blocking, "_PATIENCE", 60)
    app = duly.App(store=store_url)

    @app.operation(name="job")
    async def job(value: Job) -> None: ...

    job.app = app
    # These open the connections, and load both of Redis's scripts.
    in_thread(lambda: [job.defer_sync(Job(n=0), key=key) for key in ("first", None, None)])
    yield job
    run_sync(app.close())


@pytest.fixture
def on_loop(monkeypatch):
    """The sizes of the batches that were sent from a loop."""
    sizes, deliver = [], Batcher._deliver

    async def counted(self, batch, waited=0):
        sizes.append(len(batch))
        await deliver(self, batch, waited)

    monkeypatch.setattr(Batcher, "_deliver", counted)
    return sizes


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_lone_thread_stores_counts_and_hints(job, store_url, on_loop, monkeypatch):
    hinted = threading.Event()
    monkeypatch.setattr(Session, "hint", lambda _, hint: Hint.SOON in hint and hinted.set())
    first = in_thread(lambda: job.defer_sync(Job(n=1), key="k", delay=1))
    assert hinted.wait(60)
    again = in_thread(lambda: job.defer_sync(Job(n=1), key="k"))
    assert (again.id, again.replayed) == (first.id, True)
    with pytest.raises(KeyConflict):
        in_thread(lambda: job.defer_sync(Job(n=2), key="k"))
    assert len(job.app.search_sync()) == job._runtime.meters.of("job").admitted == 4
    assert on_loop == ([1, 1, 1] if store_url.startswith("postgres") else [])


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.parametrize("began_clear", [False, True])
def test_with_keys_the_short_way_stores_what_the_loop_does(store_url, on_loop, began_clear):
    def declare(keys):
        app = duly.App(store_url, encryption_keys=keys)

        @app.task(name="job")
        async def job(text: str) -> None: ...

        return app, job

    app, job = declare(None if began_clear else [KEY])
    first = job.defer_many_sync(["rosebud"], keys=["k"])[0]
    run_sync(app.close())
    app, job = declare([KEY])
    job.defer_sync("opens the connection")
    on_loop.clear()
    made = in_thread(lambda: job.using(reference="r", tags={"who": "orson"}).defer_sync("rosebud"))
    assert on_loop == []
    assert in_thread(lambda: job.using(key="k").defer_sync("rosebud")).id == first.id
    assert job.find_sync("r").id == made.id
    assert [each.id for each in app.search_sync(tags={"who": "orson"})] == [made.id]
    bare = run_sync(runtime_of(app).store()).bare
    stored = run_sync(bare.read([made.id])), run_sync(bare.payloads([made.id]))
    assert "orson" not in repr(stored) and "rosebud" not in repr(stored)
    run_sync(app.close())


def test_threads_lose_nothing(job):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda n: job.defer_sync(Job(n=n)).id, range(40)))
    assert len(ids) == 40 and ids < {each.id for each in job.app.search_sync(limit=100)}


def test_a_thread_that_handles_signals_leaves_the_write_to_the_loop(job, on_loop):
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        job.defer_sync(Job(n=1))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert on_loop == [1]


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@pytest.mark.parametrize("error", [Misuse, KeyboardInterrupt])
def test_an_interrupted_write_is_undone_and_frees_the_file(job, monkeypatch, error):
    admitting = sqlite_store.admitting

    def interrupted(admissions):
        yield from admitting(admissions)
        if error is Misuse:
            job.defer_sync(Job(n=2))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(sqlite_store, "admitting", interrupted)
        in_thread(lambda: job.defer_sync(Job(n=1)))
    job.defer_sync(Job(n=3))
    assert len(job.app.search_sync()) == 4


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_a_lost_reply_is_made_up_for_on_the_loop(job, monkeypatch, on_loop):
    read = blocking.Connection.read_response

    def lose(self, *args, **kwargs):
        read(self, *args, **kwargs)
        raise ConnectionResetError

    with monkeypatch.context() as patch:
        patch.setattr(blocking.Connection, "read_response", lose)
        in_thread(lambda: job.defer_sync(Job(n=1)))
    assert on_loop == [1] and len(job.app.search_sync()) == 4


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_a_server_that_is_due_a_check_is_left_to_the_loop(job, monkeypatch, on_loop):
    monkeypatch.setattr(server, "CHECK_SECONDS", -math.inf)
    in_thread(lambda: job.defer_sync(Job(n=1)))
    assert on_loop == [1]


async def test_a_batcher_is_quiet_again_once_a_caller_has_had_a_batch_to_itself():
    async def send(items):
        return items

    batcher = Batcher(send)
    await asyncio.gather(*(batcher.submit([n], 0) for n in range(3)))
    await batcher.flush()
    assert not batcher.quiet
    for n in range(2):
        assert await batcher.submit([n], 0) == [n]
        await batcher.flush()
    assert batcher.quiet


async def test_a_funnel_passes_on_the_rest_as_it_closes():
    taken = []
    funnel = Funnel(taken.extend)
    funnel.add(1)
    funnel.close()
    funnel.add(2)
    await asyncio.sleep(0)
    assert taken == [1]
