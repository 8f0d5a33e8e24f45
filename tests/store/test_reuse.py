"""No test finds a trace of the one that had its PostgreSQL store, or its server process, before."""

import time

import asyncpg
import psycopg
import pytest

from duly.store import open_store
from duly.store.port import Query
from tests.store.driver import HOUR, admit
from tests.support.schemas import Schemas
from tests.support.waiting import until


@pytest.fixture
def schemas(postgres_server):
    with Schemas(postgres_server.url) as schemas:
        yield schemas


async def test_rows_tables_and_the_clock_are_as_new(schemas):
    with schemas.lend(seasons=False) as first:
        store = await open_store(first.url)
        await admit(store)
        await store.close()
        await first.advance(86_400)
        first.sql("CREATE TABLE notes ()")
    with schemas.lend(seasons=False) as second:
        store = await open_store(second.url, create=False)
        assert await store.search(Query()) == []
        assert await store.now() < time.time() * 1e6 + HOUR
        assert second.sql("SELECT to_regclass('notes')") == [(None,)]
        await store.close()


def test_a_store_that_was_altered_or_has_a_client_left_does_not_go_on(schemas):
    names = []
    for change in (
        "ALTER TABLE journal ADD CHECK (false)",
        "ALTER TABLE journal ALTER data SET NOT NULL",
        "GRANT SELECT ON journal TO PUBLIC",
        "ALTER FUNCTION micros STABLE",
    ):
        with schemas.lend(seasons=False) as backend:
            names.append(backend.schema)
            backend.sql(change)
    with schemas.lend(seasons=False) as backend:
        names.append(backend.schema)
        straggler = psycopg.connect(backend.dsn)
    with straggler, schemas.lend(seasons=False) as backend:
        assert len({*names, backend.schema}) == 6


@pytest.fixture
def connect(schemas, monkeypatch):
    """Connects as Duly does, to a process that may have served before."""
    monkeypatch.setenv("PGSSLMODE", "disable")
    schemas.warm.serve(monkeypatch)
    settings = {"application_name": "duly"}
    return lambda: asyncpg.connect(schemas.dsn, server_settings=settings)


async def test_a_server_process_goes_on_with_nothing_of_its_last_connection(connect):
    traces = """
        SELECT pg_backend_pid(), current_setting('application_name'), current_setting('jit'),
               to_regclass('notes')::text, ARRAY(SELECT pg_listening_channels()),
               (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 77),
               (SELECT count(*) FROM pg_prepared_statements)
    """
    first = await connect()
    as_new = await first.fetchrow(traces)
    await first.execute(
        "SET jit = off; CREATE TEMP TABLE notes (); LISTEN news; SELECT pg_advisory_lock(77)"
    )
    first.terminate()
    second = await connect()
    assert await second.fetchrow(traces) == as_new
    assert second.get_server_pid() == as_new[0]
    second.terminate()


async def test_a_process_that_is_in_a_transaction_or_was_ended_does_not_go_on(
    connect, postgres_server
):
    def is_gone(pid):
        return not postgres_server.sql(f"SELECT 1 FROM pg_stat_activity WHERE pid = {pid}")

    busy, idle = await connect(), await connect()
    pids = busy.get_server_pid(), idle.get_server_pid()
    await busy.execute("BEGIN")
    busy.terminate()
    idle.terminate()
    postgres_server.sql(f"SELECT pg_terminate_backend({pids[1]})")
    await until(lambda: all(map(is_gone, pids)))
    new = await connect()
    assert await new.fetchval("SELECT pg_backend_pid()") not in pids
    new.terminate()


async def test_a_store_does_not_go_on_from_under_a_client_of_an_old_process(schemas, connect):
    (await connect()).terminate()
    with schemas.lend(seasons=False) as first:
        straggler = await connect()
    with schemas.lend(seasons=False) as second:
        assert second.schema != first.schema
    straggler.terminate()
