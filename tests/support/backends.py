"""What a test needs from a store beyond the port: a fresh one, its clock, and its outages."""

import asyncio
import functools
import secrets
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import redis

from duly.seasons.context import MIGRATIONS as SEASON_TABLES
from duly.store import open_store
from duly.store.sql.migrations import prepare


def make_store(url, *, seasons):
    """Make a store as Duly does, with or without the tables of seasons."""

    async def make():
        store = await open_store(url)
        if seasons:
            await prepare(store, SEASON_TABLES, create=True)
        await store.close()

    with ThreadPoolExecutor(1) as thread:  # which leaves this thread's event loop alone
        thread.submit(asyncio.run, make()).result()


@functools.cache
def _empty_file(seasons):
    with TemporaryDirectory() as folder:
        backend = SqliteBackend(Path(folder))
        make_store(backend.url, seasons=seasons)
        return backend.path.read_bytes()


class SqliteBackend:
    def __init__(self, folder):
        self.path = folder / "duly.db"
        self.url = f"sqlite:///{self.path}"

    def copy_empty_store(self, *, seasons):
        """Copying one costs far less than making it."""
        self.path.touch(0o600)
        self.path.write_bytes(_empty_file(seasons))

    async def advance(self, seconds):
        """Move the store's clock, for every process that uses it."""
        store = await open_store(self.url)
        await store.advance_clock(round(seconds * 1e6))
        await store.close()

    @contextmanager
    def unavailable(self):
        """Nobody can write to the store within the block."""
        with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    def freeze(self, process):
        """Stop a process at a moment when it holds nothing that others would wait for."""
        with self.unavailable():
            process.freeze()


class PostgresBackend:
    """A schema of its own. `url` is for Duly, and `dsn` for plain drivers."""

    def __init__(self, dsn, schema=None):
        self.dsn = dsn
        self.schema = schema or f"test_{secrets.token_hex(6)}"
        self.url = self.url_through(dsn)
        self._clock = None
        self._offset = 0

    def url_through(self, dsn):
        """The same store, reached another way."""
        return f"{dsn}{'&' if '?' in dsn else '?'}schema={self.schema}"

    def connect(self):
        return psycopg.connect(self.dsn, autocommit=True)

    def sql(self, statement, *values):
        """Run SQL with the store's schema on the search path, and return any rows."""
        with self.connect() as connection:
            connection.execute(f"SET search_path = {self.schema}")
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    async def make(self):
        await (await open_store(self.url)).close()

    async def advance(self, seconds):
        """Move the store's clock, for every process that uses it."""
        if self._clock is None:
            await self.make()
            [self._clock] = self.sql(
                "SELECT pg_get_functiondef(oid), prosrc FROM pg_proc WHERE oid = %s::regproc",
                f"{self.schema}.micros",
            )
        definition, body = self._clock
        self._offset += round(seconds * 1e6)
        self.sql(definition.replace(body, f"{body.rstrip().rstrip(';')} + {self._offset}"))

    def reset_clock(self):
        if self._clock:
            self.sql(self._clock[0])

    @contextmanager
    def unavailable(self, on_blocked=lambda: None):
        """Nobody can write to the store within the block."""
        tables = self.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", self.schema)
        lock = f"LOCK {', '.join(f'{self.schema}.{name}' for (name,) in tables)} IN EXCLUSIVE MODE"
        with psycopg.connect(self.dsn) as connection:
            # Giving way early keeps the server from ending a writer to break a deadlock.
            while True:
                with suppress(psycopg.errors.LockNotAvailable):
                    connection.execute(f"SET LOCAL lock_timeout = 100; {lock}")
                    break
                connection.rollback()
                on_blocked()
            yield

    def freeze(self, process):
        """Stop a process, and wait for the writes that it had sent."""

        def freeze_again():  # it stopped while it prepared a statement, which keeps a table lock
            process.thaw()
            time.sleep(0.02)
            process.freeze()

        process.freeze()
        with self.unavailable(freeze_again):
            pass

    def drop(self):
        self.sql(f"SET lock_timeout = '30s'; DROP SCHEMA IF EXISTS {self.schema} CASCADE")


class RedisBackend:
    """A key prefix of its own. `client` is a plain one."""

    def __init__(self, server_url):
        self.prefix = f"test_{secrets.token_hex(6)}"
        self.url = self.url_through(server_url)
        self.client = redis.Redis.from_url(server_url)

    def url_through(self, server_url):
        """The same store, reached another way."""
        return f"{server_url}{'&' if '?' in server_url else '?'}prefix={self.prefix}"

    advance = SqliteBackend.advance

    def keys(self):
        return list(self.client.scan_iter(f"*{self.prefix}*", count=10_000))

    def contents(self):
        """The name and the plain value of every key."""
        read = {
            b"string": self.client.get,
            b"hash": self.client.hgetall,
            b"set": self.client.smembers,
            b"list": lambda key: self.client.lrange(key, 0, -1),
            b"zset": lambda key: self.client.zrange(key, 0, -1),
            b"stream": self.client.xrange,
        }
        kinds = {key: self.client.type(key) for key in self.keys()}
        return {key: read[kind](key) for key, kind in kinds.items() if kind != b"none"}

    @contextmanager
    def unavailable(self):
        """Nobody can write to the server within the block."""
        self.client.client_pause(600_000, all=False)
        try:
            yield
        finally:
            self.client.client_unpause()

    def freeze(self, process):
        """Stop a process, and wait for the writes that it had sent."""
        process.freeze()
        self.client.ping()

    def drop(self):
        with self.client:
            if keys := self.keys():
                self.client.unlink(*keys)


def hash_seeds(backend, count):
    """An environment for each of some processes, in which sets have different orders.

    Such a process cannot be a fork. No store has a part in that order, so one store will do.
    """
    differ = isinstance(backend, SqliteBackend)
    return [{"PYTHONHASHSEED": seed + 1} if differ else {} for seed in range(count)]


BACKENDS = {"sqlite": SqliteBackend, "postgres": PostgresBackend, "redis": RedisBackend}
