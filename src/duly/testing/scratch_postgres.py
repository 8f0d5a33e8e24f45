"""A sandbox's schema on PostgreSQL: its movable clock, and its removal."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import asyncpg

from duly.store.postgres.errors import explain
from duly.store.postgres.hosts import DRIVER_ERRORS, Connection, Hosts
from duly.store.postgres.store import PostgresStore
from duly.store.sql.script import fetch

# Only a sandbox's clock reads an offset. It is a sequence, so an open transaction sees it move.
_MOVABLE = """
CREATE SEQUENCE duly.clock_offset MINVALUE 0;
SELECT setval('duly.clock_offset', 0);
CREATE OR REPLACE FUNCTION duly.micros() RETURNS bigint LANGUAGE sql VOLATILE AS $$
SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint
       + pg_sequence_last_value('duly.clock_offset')
$$"""
_MOVE = "SELECT setval('duly.clock_offset', pg_sequence_last_value('duly.clock_offset') + $1)"
# A notice that cannot be sent, or a check of the client, would end a drop that is left to the server.
_DROP = """
SET LOCAL client_min_messages = error; SET LOCAL client_connection_check_interval = 0;
SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = {milliseconds};
DROP SCHEMA IF EXISTS "{schema}" CASCADE"""
_LOCK_MILLISECONDS = 100
_SENDING_SECONDS = 0.1
_SECONDS = 60


async def make_clock_movable(hosts: Hosts) -> None:
    """Give a new store the clock that `move_clock` moves."""
    async with _connected(hosts) as connection:
        await connection.execute(hosts.address.translate(_MOVABLE))


async def move_clock(store: PostgresStore, micros: int) -> None:
    """Move the clock forward."""
    await store.transact(fetch(_MOVE, micros))


async def drop_schema(hosts: Hosts) -> None:
    """Drop the schema now, or as soon as a transaction that the test left open in it has ended.

    A fixture may roll that back only after the sandbox has gone, so waiting here would hang the test.
    The server goes on with a statement whose client has left.
    """
    schema = hosts.address.schema
    async with _connected(hosts) as connection:
        try:
            await connection.execute(_DROP.format(schema=schema, milliseconds=_LOCK_MILLISECONDS))
        except asyncpg.LockNotAvailableError:
            patient = _DROP.format(schema=schema, milliseconds=0)
            dropping = asyncio.create_task(connection.execute(patient))
            await asyncio.wait([dropping], timeout=_SENDING_SECONDS)
            connection.terminate()  # cancelling the task would cancel the statement
            await asyncio.gather(dropping, return_exceptions=True)


@contextlib.asynccontextmanager
async def _connected(hosts: Hosts) -> AsyncIterator[Connection]:
    try:
        async with asyncio.timeout(_SECONDS):
            connection = await hosts.connect("duly-sandbox")
            try:
                yield connection
            finally:
                connection.terminate()
    except DRIVER_ERRORS as error:
        raise explain(error, hosts.address.label) from None
