"""The throwaway server of a suite, with a fresh database for each run."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import psycopg
import redis

from tests.support.postgres import PostgresServer
from tests.support.redis import RedisServer, replica_of


def execute(url: str, statement: str) -> Any:
    """Run and commit a statement, and return its first value if it has one."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


class Postgres:
    def __init__(self, url: str, pid: int) -> None:
        self.pid = pid
        self._url = url
        self._numbers = itertools.count()

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        """Another process connects anew."""
        return Postgres, (self._url, self.pid)

    def checkpoint(self) -> None:
        """Write out what is dirty, so that the next run does not pay for it."""
        execute(self._url, "CHECKPOINT")

    @cached_property
    def _statistics(self) -> psycopg.Connection:
        connection = psycopg.connect(self._url, autocommit=True)
        connection.execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        return connection

    def round_trips(self) -> int:
        """Statements that clients have sent. The server must preload `pg_stat_statements`."""
        own = "(SELECT oid FROM pg_database WHERE datname = current_database())"
        query = f"SELECT coalesce(sum(calls), 0) FROM pg_stat_statements(false) WHERE dbid <> {own}"
        return int(self._statistics.execute(query).fetchone()[0])

    @contextmanager
    def database(self) -> Iterator[str]:
        """Yield the URL of an empty database, and drop it afterwards."""
        name = f"bench_{next(self._numbers)}"
        execute(self._url, f"CREATE DATABASE {name}")
        self.checkpoint()
        try:
            yield f"{self._url.rpartition('/')[0]}/{name}"
        finally:
            execute(self._url, f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def running_server(**settings: object) -> Iterator[Postgres]:
    """Start a server that syncs every commit, with the memory of a small production one."""
    with PostgresServer(fsync=True, shared_buffers="1GB", max_wal_size="4GB", **settings) as server:
        yield Postgres(server.url, server.process.pid)


class Redis:
    def __init__(self, url: str, pid: int) -> None:
        self.pid = pid
        self.client = redis.Redis.from_url(url)
        self._url = url

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        """Another process connects anew."""
        return Redis, (self._url, self.pid)

    def round_trips(self) -> int:
        """Scripts and hints that clients have sent. The other commands are called by scripts."""
        counts = self.client.info("commandstats")
        calls = ("cmdstat_eval", "cmdstat_publish")
        return sum(count["calls"] for name, count in counts.items() if name.startswith(calls))

    @contextmanager
    def database(self) -> Iterator[str]:
        """Yield the URL of the empty server, and empty it afterwards."""
        try:
            yield self._url
        finally:
            self.client.flushall()


@contextmanager
def running_redis(*, replica: bool = False, appendfsync: str = "everysec") -> Iterator[Redis]:
    """Start a server that by default syncs its log each second, and never forks to rewrite it."""
    settings = {"appendonly": "yes", "appendfsync": appendfsync, "auto-aof-rewrite-percentage": 0}
    with (
        RedisServer(**settings) as server,
        replica_of(server, **settings) if replica else nullcontext(),
    ):
        yield Redis(server.url, server.pid)
