"""No test finds a trace of the one that had its PostgreSQL store before."""

import time

import psycopg
import pytest

from duly.store import open_store
from duly.store.port import Query
from tests.store.driver import HOUR, admit
from tests.support.schemas import Schemas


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
