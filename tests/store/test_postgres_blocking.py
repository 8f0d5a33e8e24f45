"""A caller's own thread uses the pool's idle connection, and leaves all trouble to the pool."""

import asyncio
import contextlib

import pytest

from duly.store import open_store
from duly.store.port import Key, Refusal, Verdict
from duly.store.postgres import blocking, eras
from tests.store.driver import admission
from tests.support.pgbouncer import PgBouncer
from tests.support.waiting import until


@pytest.fixture
def backend(local_postgres_backend):
    return local_postgres_backend


@pytest.fixture
async def store(backend, monkeypatch):
    monkeypatch.setattr(blocking, "PATIENCE", 60)
    monkeypatch.setattr(eras, "CHECK_SECONDS", 3600)
    store = await open_store(backend.url)
    assert await here(store) is None  # from now on, the pool offers its connection
    await process_of(store)
    yield store
    await store.close()


def here(store, new=None):
    return asyncio.ensure_future(asyncio.to_thread(store.admit_here, [new or admission()]))


async def process_of(store):
    return (await store.select("SELECT pg_backend_pid()"))[0][0]


@contextlib.asynccontextmanager
async def held_up(backend, store, new=None):
    """Within the block, a thread waits for the server's reply."""
    pid = await process_of(store)
    with backend.unavailable():
        call = here(store, new)
        waits = "SELECT 1 FROM pg_locks WHERE pid = %s AND NOT granted"
        await until(lambda: backend.sql(waits, pid), "the statement to wait")
        yield call


async def test_thread_and_loop_take_turns_on_one_connection(store):
    pid, value = await process_of(store), "\"'); \\\\ {Zoë} $1 " + "x" * 50_000 + '"'
    for _ in range(2):
        new = admission(value=value)
        assert await here(store, new) == [None]
        assert (await store.payloads([new.id]))[new.id].value == value
    assert await process_of(store) == pid


async def test_a_refusal_and_a_large_value_are_left_to_the_pool(store):
    pid, key = await process_of(store), Key("k", "same", None)
    first, second = admission(key=key), admission(key=key)
    assert await here(store, first) == [None]
    assert await here(store, second) is None
    assert await here(store, admission(value="1" * 100_000)) is None
    assert await store.admit([second]) == [Refusal(Verdict.REPLAYED, first.id)]
    assert await process_of(store) == pid


@pytest.mark.parametrize("value", ["\0", "\ud800"], ids=["for the server", "for Python"])
async def test_what_cannot_be_stored_is_not_reported_as_stored(store, backend, value):
    assert await here(store, admission(value=value)) is None
    assert await store.admit([admission()]) == [None]
    assert await here(store) == [None]
    assert backend.sql("SELECT count(*) FROM operations") == [(2,)]


async def test_the_pool_replaces_a_connection_that_has_died(store, backend):
    backend.sql("SELECT pg_terminate_backend(%s, 60000)", await process_of(store))
    assert await here(store) is None
    assert await store.admit([admission()]) == [None]
    assert await here(store) == [None]


async def test_the_loop_waits_for_the_thread_and_other_threads_do_not(store, backend):
    pid = await process_of(store)
    async with held_up(backend, store) as call:
        assert await here(store) is None
        asking = asyncio.create_task(process_of(store))
        await until(lambda: store._pool.blocking is None, "the loop to ask for it")
    assert (await call, await asking) == ([None], pid)


async def test_a_late_reply_reaches_nobody_and_the_repeat_stores_nothing_more(
    store, backend, monkeypatch
):
    monkeypatch.setattr(blocking, "PATIENCE", 0.01)
    pid, new = await process_of(store), admission()
    async with held_up(backend, store, new) as call:
        assert await call is None
    assert await here(store) is None
    assert await store.admit([new]) == [None]
    assert backend.sql("SELECT count(*) FROM journal") == [(1,)]
    assert await process_of(store) != pid


async def test_closing_leaves_no_connection_behind(store, backend):
    pid = await process_of(store)
    async with held_up(backend, store) as call:
        await store.close()
    assert await call == [None]
    assert await here(store) is None
    alive = "SELECT 1 FROM pg_stat_activity WHERE pid = %s"
    await until(lambda: not backend.sql(alive, pid), "the connection to end")


async def test_a_server_that_is_due_a_check_is_left_to_the_pool(store):
    store._eras._next_check = 0
    assert await here(store) is None
    await process_of(store)
    assert await here(store) == [None]


async def test_a_pooler_is_left_to_the_pool(backend, postgres_server):
    with PgBouncer(postgres_server) as bouncer:
        store = await open_store(backend.url_through(bouncer.url))
        for _ in range(2):
            assert await here(store) is None
            assert await store.admit([admission()]) == [None]
        await store.close()
