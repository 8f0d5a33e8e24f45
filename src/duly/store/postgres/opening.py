"""Checks a PostgreSQL server, and brings the store in it up to date."""

import time
from typing import NamedTuple

import asyncpg

from duly.model.errors import StoreError, StoreUnavailable
from duly.store.formats import FORMAT, MigrationProgress, check_format, migrating, versioned
from duly.store.postgres import schema
from duly.store.postgres.address import Address
from duly.store.postgres.errors import explain
from duly.store.postgres.hosts import DRIVER_ERRORS, Connection
from duly.store.postgres.pool import Pool
from duly.store.sql.migrations import reading_meta, stepping
from duly.store.sql.script import Rows, Statement, drive_async

_OLDEST_SERVER = 14
_LOCK_SECONDS = 60
_SURVEY = """
SELECT current_database(), current_setting('server_version_num')::int,
       ARRAY(SELECT format('%I.%I', n.nspname, c.relname)
             FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid
             WHERE n.nspname = $1 AND c.relname = ANY($2::text[]) AND c.relpersistence = 'u')
"""
# No row without the schema. A store that a later release made lacks this format's functions.
_CONTENTS = """
SELECT EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'meta'),
       EXISTS (SELECT FROM pg_proc WHERE pronamespace = n.oid AND proname = $2)
FROM pg_namespace n WHERE n.nspname = $1
"""
# A migration goes through whole tables, which the settings of Duly's own connections would slow.
_UNBOUND = (
    "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0; SET LOCAL enable_seqscan = on; "
    "SET LOCAL enable_hashjoin = on; SET LOCAL enable_mergejoin = on; SET LOCAL enable_material = on"
)
_CLAIM = versioned("duly.claim()").removeprefix("duly.").removesuffix("()")


class SchemaContents(NamedTuple):
    """What a schema holds."""

    exists: bool
    version: int
    hash_key: bytes
    ready: bool


async def check_server(address: Address, connection: Connection) -> str:
    """Refuse a server that cannot keep a store safe, and return the database's name."""
    [(database, version, unlogged)] = await connection.fetch(_SURVEY, address.schema, schema.TABLES)
    if version < _OLDEST_SERVER * 10_000:
        raise StoreError(f"Duly needs PostgreSQL {_OLDEST_SERVER} or newer; upgrade the server")
    if unlogged:
        remedy = "; ".join(f"ALTER TABLE {name} SET LOGGED" for name in unlogged)
        raise StoreError(
            f"{address.label} has unlogged tables, which a crash of the server empties; "
            f"run `{remedy}`"
        )
    return str(database)


async def bring_up_to_date(address: Address, pool: Pool, *, create: bool) -> bytes:
    """Make or migrate the store if it needs that, and return its hash key."""
    found = await pool.call(lambda connection: _look(address, connection, create))
    if found.ready or not create:
        return found.hash_key
    try:
        async with migrating(address.label) as progress, pool.borrow() as connection:
            return await _migrate_between_transactions(address, connection, progress)
    except DRIVER_ERRORS as error:
        raise explain(error, address.label) from None


async def _look(address: Address, connection: Connection, create: bool) -> SchemaContents:
    async def execute(statement: Statement) -> Rows:
        return [tuple(row) for row in await connection.fetch(address.translate(statement.sql))]

    contents = await connection.fetch(_CONTENTS, address.schema, _CLAIM)
    has_meta, has_functions = contents[0] if contents else (False, False)
    version, oldest, key = await drive_async(reading_meta(has_meta), execute)
    check_format(version, oldest, address.label, create=create)
    return SchemaContents(bool(contents), version, key, version >= FORMAT and has_functions)


async def _migrate_between_transactions(
    address: Address, connection: Connection, progress: MigrationProgress
) -> bytes:
    """Give way to a transaction that holds a table, since all others queue behind who waits."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            async with connection.transaction(isolation="read_committed"):
                return await _migrate(address, connection, progress)
        except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
            if time.monotonic() > deadline:
                raise StoreUnavailable(
                    f"{address.label} cannot be migrated while another transaction holds its "
                    "tables; find that in pg_stat_activity, and end it"
                ) from None


async def _migrate(address: Address, connection: Connection, progress: MigrationProgress) -> bytes:
    await connection.execute(_UNBOUND)
    await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", address.schema)
    if (found := await _look(address, connection, True)).ready:  # someone was first
        return found.hash_key
    await connection.execute("SET LOCAL lock_timeout = '2s'")
    if not found.exists:
        await connection.execute(schema.create_schema(address))
    steps = schema.statements(address, found.version)
    for sql in stepping(steps, progress) if found.version else ["\n".join(steps)]:
        await connection.execute(sql)
    return (await _look(address, connection, True)).hash_key
