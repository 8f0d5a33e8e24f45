"""Fills a PostgreSQL store with copies of one operation that a real worker has completed."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg

from bench import engine
from bench.method import isolated

# With `wal_level = minimal`, what a transaction writes to a table that it has emptied skips the WAL.
SERVER_SETTINGS = {"wal_level": "minimal", "max_wal_senders": 0, "maintenance_work_mem": "1GB"}
_ID_COLUMNS = {"journal": "operation_id", "operations": "id", "endings": "id"}
_COLUMNS = """
    SELECT attname FROM pg_attribute
    WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
_DROP_AND_REBUILD = """
    SELECT coalesce('ALTER TABLE ' || indrelid::regclass || ' DROP CONSTRAINT ' || conname,
                    'DROP INDEX ' || indexrelid::regclass),
           coalesce('ALTER TABLE ' || indrelid::regclass || ' ADD CONSTRAINT ' || conname || ' '
                    || pg_get_constraintdef(c.oid), pg_get_indexdef(indexrelid))
    FROM pg_index LEFT JOIN pg_constraint c ON conindid = indexrelid
    WHERE indrelid = %s::regclass
"""
# A UUIDv7 for each millisecond.
_IDS = """
    SELECT encode(int8send(generate_series({first}, {last}) << 16 | 28672)
                  || '\\x8000000000000000', 'hex')::uuid AS id
"""


def fill(url: str, count: int) -> None:
    """Leave so many finished operations, with their journals, in an empty store."""
    with engine.worker_process(url):
        last = time.time_ns() // 1_000_000
    ids = _IDS.format(first=last - count + 1, last=last)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: _multiply(url, name, ids), _ID_COLUMNS))
    isolated(_read_back, url)


def _multiply(url: str, name: str, ids: str) -> None:
    table = f"duly.{name}"
    with psycopg.connect(url) as db:
        columns = [column for (column,) in db.execute(_COLUMNS, [table])]
        indexes = db.execute(_DROP_AND_REBUILD, [table]).fetchall()
        db.execute(f"CREATE TEMPORARY TABLE model AS TABLE {table}")
        db.execute(f"TRUNCATE {table}")
        for drop, _ in indexes:
            db.execute(drop)
        values = ", ".join("ids.id" if c == _ID_COLUMNS[name] else f"model.{c}" for c in columns)
        # LATERAL with a reference to `ids` keeps the rows in the order of their IDs.
        db.execute(
            f"INSERT INTO {table} SELECT copy.* FROM ({ids}) ids, "
            f"LATERAL (SELECT {values} FROM model OFFSET 0) copy"
        )
        for _, rebuild in indexes:
            db.execute(rebuild)
        # A store is vacuumed as it grows, not all at once in the middle of a drain.
        db.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
        db.execute(f"ANALYZE {table}")


async def _read_back(url: str) -> None:
    engine.app.store = url
    async with engine.app as app:
        [newest] = await app.search(type="noop", limit=1)
        handle = app.handle(newest.id)
        await handle.result(timeout=0)
        if [record.sequence for record in await handle.journal()] != [1, 2, 3]:
            raise RuntimeError("a copied operation does not have the journal of a real one")
