"""What a test needs from a store beyond the port: a fresh one, its clock, and its outages."""

import sqlite3
from contextlib import closing, contextmanager

from duly.store import open_store


class SqliteBackend:
    def __init__(self, folder):
        self.path = folder / "duly.db"
        self.url = f"sqlite:///{self.path}"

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


BACKENDS = {"sqlite": SqliteBackend}
