"""The throwaway PostgreSQL server of a suite, with a fresh database for each run."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from tests.support.postgres import PostgresServer


def execute(url: str, statement: str) -> Any:
    """Run and commit a statement, and return its first value if it has one."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


class Server:
    def __init__(self, url: str) -> None:
        self._url = url
        self._numbers = itertools.count()

    def checkpoint(self) -> None:
        """Write out what is dirty, so that the next run does not pay for it."""
        execute(self._url, "CHECKPOINT")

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
def running_server(**settings: object) -> Iterator[Server]:
    """Start a server that syncs every commit, with the memory of a small production one."""
    with PostgresServer(fsync=True, shared_buffers="1GB", max_wal_size="4GB", **settings) as server:
        yield Server(server.url)
