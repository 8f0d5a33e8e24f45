"""Users' transactions on SQLite, which has one writer at a time."""

import asyncio
import contextlib
import os
import random
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator

from duly.model.errors import DulyError, StoreUnavailable
from duly.store.drivers.host import Host
from duly.store.drivers.link import BlockingRunner, Link
from duly.store.sql.script import Script, Statement, fetch
from duly.store.sqlite.connection import BUSY_SECONDS, LONGEST_WAIT, connect, explain
from duly.store.sqlite.store import SqliteStore

# Handlers that follow one another leave no gap for a heartbeat, so they make one this often.
_GAP_EVERY = 0.05


class SqliteHost(Host):
    """Handlers take the write lock one at a time, and not for long."""

    dialect = "sqlite"

    def __init__(self, store: SqliteStore, lease: float) -> None:
        super().__init__(store, str(store.path))
        self.longest = min(lease, BUSY_SECONDS) / 2
        self._sqlite = store
        self._path = store.path
        self._writer = asyncio.Lock()
        self._gap_at = 0.0

    @contextlib.asynccontextmanager
    async def write_lock(self) -> AsyncIterator[None]:
        queued = self._writer.locked()
        async with self._writer:
            if queued and time.monotonic() > self._gap_at:
                await self._store.transact(fetch("SELECT 1"))  # the last handler has committed
                await asyncio.sleep(2 * LONGEST_WAIT)
                self._gap_at = time.monotonic() + _GAP_EVERY
            yield

    @contextlib.asynccontextmanager
    async def lend(self, call: BlockingRunner | None) -> AsyncIterator[sqlite3.Connection]:
        connection, locks = connect(self._path, create=False)
        with contextlib.closing(connection), contextlib.ExitStack() as before_closing:
            if locks:
                before_closing.callback(locks.release)
            connection.execute("PRAGMA foreign_keys = ON")  # a handler is too late to ask for it
            yield connection

    async def was_committed(self, mark: int) -> bool:
        if not await self._store.select("SELECT 1 FROM duly_marks WHERE mark = $1", mark):
            return False
        with contextlib.suppress(StoreUnavailable):  # the answer matters, and a stray row does not
            await self._store.transact(_unmarking(mark))
        return True

    def _checking(self) -> Script[None]:
        path = os.fsdecode((yield Statement("PRAGMA database_list"))[0][2])
        if not path or not self._path.samefile(path):
            raise self._elsewhere(path or "a database in memory")

    def _locking(self) -> Script[None]:
        """SQLite waits for the write lock only in a transaction that has read nothing yet."""
        yield Statement("UPDATE duly_meta SET version = version WHERE 0")

    def _check_lock(self) -> None:
        if locks := self._sqlite.locks:
            locks.check_write_lock()

    async def _prepare(self, link: Link) -> int:
        await self._lock(link)
        if locks := self._sqlite.locks:
            link.around_commit = locks.writing
        mark = secrets.randbits(63)
        await link.run(fetch(f"INSERT INTO duly_marks VALUES ({mark})"))
        return mark

    async def _unmark(self, link: Link, mark: int) -> None:
        await link.run(_unmarking(mark))

    async def _lock(self, link: Link) -> None:
        """Wait for the write lock here, since SQLite's own wait would block the event loop."""
        [(patience,)] = await link.run(fetch("PRAGMA busy_timeout"))
        await link.run(fetch("PRAGMA busy_timeout = 0"))
        deadline = time.monotonic() + BUSY_SECONDS
        try:
            while True:
                try:
                    return await link.run(self._locking())
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                await asyncio.sleep(random.uniform(0, LONGEST_WAIT))
        finally:
            await link.run(fetch(f"PRAGMA busy_timeout = {int(patience)}"))

    def _lacks_savepoint(self, error: Exception) -> bool:
        return "no such savepoint" in str(error) or "closed database" in str(error)

    def _explain(self, error: Exception) -> DulyError:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
            return StoreUnavailable(
                f"the connection could not get the write lock of {self._path}; try the "
                "transaction again, and begin it with BEGIN IMMEDIATE if it reads before it writes"
            )
        return explain(error, self._path)


def _unmarking(mark: int) -> Script[None]:
    yield Statement(f"DELETE FROM duly_marks WHERE mark = {mark}")
