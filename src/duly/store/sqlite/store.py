"""The SQLite store: one file in WAL mode with full sync, shared by any number of processes."""

import heapq
import sqlite3
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json

from duly.model.errors import Misuse, StoreError, StoreUnavailable
from duly.store.capacity import UNLIMITED, Capacity
from duly.store.formats import FORMAT, MigrationProgress, check_format, migrating
from duly.store.hints import HintThrottle
from duly.store.inbox import PAGE_OF_ENDS, PAGE_OF_SIGNALS, SHORT_OUTCOME, Arrival
from duly.store.port import (
    Admission,
    Claims,
    Demand,
    Exchange,
    Hint,
    Refusal,
    Served,
    Settlement,
    Upcoming,
)
from duly.store.sql.base import SqlStore
from duly.store.sql.feed import Place
from duly.store.sql.migrations import load_migrations, reading_meta, stepping, upgrade
from duly.store.sql.script import Rows, Script, Statement, fetch
from duly.store.sqlite.admit import admitting, placing
from duly.store.sqlite.claim import claiming, renewing
from duly.store.sqlite.connection import Connection
from duly.store.sqlite.dialect import SQL, clock, defining, inserting, run
from duly.store.sqlite.encryption import allowing_clear_text, requiring_encryption
from duly.store.sqlite.fair_lanes import rechecking
from duly.store.sqlite.feed import Pages
from duly.store.sqlite.locks import FileLocks
from duly.store.sqlite.pipes import HintPipes
from duly.store.sqlite.scrubbing import scrub
from duly.store.sqlite.settle import settling, waking
from duly.store.sqlite.thread import ConnectionThread
from duly.store.unchecked import Placement

T = TypeVar("T")

_OLDEST_SQLITE = (3, 35)  # RETURNING
MIGRATIONS = load_migrations("duly.store.sqlite")


class SqliteStore(SqlStore):
    """Writes on one thread and reads on another, so that a read never waits for the write lock."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self.url = f"sqlite:///{path}"
        self.remote = False
        self.hash_key = b""
        self._create = create
        self._writer = ConnectionThread(Connection(path, create=create))
        self._reader = ConnectionThread(Connection(path, create=create))
        self._pages = Pages(path)
        self._pipes = HintPipes(path)
        self._throttle = HintThrottle(self._pipes.send)
        for thread in (self._writer, self._reader):
            weakref.finalize(self, thread.stop).atexit = False

    @property
    def locks(self) -> FileLocks | None:
        """This process's hold on the file, while a connection is open."""
        return self._writer.connection.locks or self._reader.connection.locks

    async def migrate(self) -> None:
        """Bring the schema up to date. A current one is opened without the write lock."""
        connection = self._writer.connection
        version, key = await self._writer.submit(lambda: connection.run(self._meta(), write=False))
        if version < FORMAT:
            async with migrating(str(self.path)) as progress:
                key = await self._write(self._upgrade(progress))
        self.hash_key = key

    def _meta(self) -> Script[tuple[int, bytes]]:
        version, oldest, key = yield from reading_meta(bool((yield run("has schema"))))
        check_format(version, oldest, str(self.path), create=self._create)
        return version, key

    def _upgrade(self, progress: MigrationProgress) -> Script[bytes]:
        version, _ = yield from self._meta()  # another process may have got here first
        for sql in stepping(upgrade(version, MIGRATIONS), progress):
            yield Statement(sql)
        return (yield from self._meta())[1]

    async def transact(self, script: Script[T]) -> T:
        def checked() -> Script[T]:
            yield from clock()  # which fails once this format is barred
            return (yield from script)

        return await self._write(checked())

    async def _write(self, script: Script[T]) -> T:
        """Run a script that reads the clock by itself, or that migrates."""
        connection = self._writer.connection
        return await self._writer.submit(lambda: connection.run(script, write=True))

    async def snapshot(self, script: Script[T]) -> T:
        def at_one_moment() -> Script[T]:
            yield Statement("BEGIN")
            result = yield from script
            yield Statement("COMMIT")
            return result

        connection = self._reader.connection
        return await self._reader.submit(lambda: connection.run(at_one_moment(), write=False))

    async def select(self, sql: str, *parameters: Any) -> Rows:
        connection = self._reader.connection
        return await self._reader.submit(
            lambda: connection.run(fetch(sql, *parameters), write=False)
        )

    async def select_many(self, sql: str, width: int, *parameters: Any) -> Rows:
        """As one text, which SQLite makes without the GIL."""
        names = ", ".join(f"c{number}" for number in range(width))
        whole = f"WITH q ({names}) AS ({sql}) SELECT json_group_array(json_array({names})) FROM q"
        rows: Rows = from_json((await self.select(whole, *parameters))[0][0], cache_strings=False)
        return rows

    def admitting(self, admissions: Sequence[Admission]) -> Script[list[Refusal | None]]:
        return admitting(admissions)

    def settling(self, settlements: Sequence[Settlement]) -> Script[list[bool]]:
        return settling(settlements)

    def waking(self, operation_id: str) -> Script[None]:
        yield from waking({operation_id: 0}, (yield from clock()))

    def rechecking(self, name: str, lane: str) -> Script[None]:
        yield from rechecking([lane], (yield from clock()))

    def inserting(self, table: str, columns: str, rows: Rows, tail: str = "") -> Script[None]:
        yield inserting(table, columns, rows, tail)

    async def has_table(self, name: str) -> bool:
        return bool(
            await self.select("SELECT 1 FROM sqlite_master WHERE name = $1", f"duly_{name}")
        )

    def defining(self, sql: str) -> Statement:
        return defining(sql)

    async def admit(self, admissions: Sequence[Admission]) -> list[Refusal | None]:
        return await self._write(admitting(admissions))

    def admit_here(self, admissions: Sequence[Admission]) -> list[Refusal | None] | None:
        return self._writer.connection.write_if_free(admitting(admissions))

    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        return await self._write(settling(settlements))

    async def unchecked(self, lanes: Sequence[str], limit: int) -> list[str]:
        ids: list[str] = from_json((await self.select(SQL["unchecked"], list(lanes), limit))[0][0])
        return ids

    async def place(self, placements: Sequence[Placement]) -> None:
        await self._write(placing(placements))

    async def claim(
        self,
        served: Sequence[Served],
        count: int,
        lease: int,
        data: str,
        last_try: bool,
        capacity: Capacity = UNLIMITED,
    ) -> Claims:
        return await self._write(claiming(served, count, lease, data, last_try, capacity))

    async def exchange(
        self, settlements: Sequence[Settlement], demand: Demand, workflows: Sequence[str]
    ) -> Exchange:
        def script() -> Script[Exchange]:
            return Exchange((yield from settling(settlements)), (yield from claiming(*demand)))

        return await self._write(script())

    def _requiring_encryption(self) -> Script[object]:
        return requiring_encryption()

    def _allowing_clear_text(self) -> Script[object]:
        return allowing_clear_text()

    async def renew(self, leases: Sequence[tuple[str, int]], lease: int) -> list[bool]:
        return await self._write(renewing(leases, lease))

    async def note_progress(self, notes: Sequence[tuple[str, int, str]]) -> set[str]:
        def script() -> Script[set[str]]:
            written = set()
            for note in notes:
                if (yield run("note progress", *note)):
                    written.add(note[0])
            return written

        return await self.transact(script())

    async def upcoming(self, types: Sequence[str], horizon: int, limit: int) -> Upcoming:
        [(now, lists)] = await self.select(SQL["upcoming"], list(types), horizon, limit)
        first = heapq.nsmallest(limit, chain.from_iterable(from_json(lists)))
        return Upcoming(now, [(operation_id, due, name) for due, operation_id, name in first])

    async def arrivals(self, asked: Sequence[tuple[str, str]]) -> tuple[int, list[list[Arrival]]]:
        bounds = PAGE_OF_ENDS, PAGE_OF_SIGNALS, SHORT_OUTCOME
        now, pages = from_json((await self.select(SQL["arrivals"], list(asked), *bounds))[0][0])
        return now, [list(map(Arrival._make, page)) for page in pages]

    async def following(self, place: Place, limit: int) -> tuple[int, Rows]:
        run, script = self._reader.connection.run, self._pages.following(place, limit)
        return await self._reader.submit(lambda: run(script, write=False))

    async def scrub(self) -> str | None:
        return await self._writer.submit(lambda: scrub(self._writer.connection))

    async def advance_clock(self, micros: int) -> None:
        """Move this store's clock, for every process that uses it. Only tests do that."""
        await self.transact(fetch("UPDATE duly_meta SET clock_offset = clock_offset + $1", micros))

    def watch(self, listener: Callable[[Hint], None] | None) -> None:
        self._pipes.listen(listener)

    def announce(self, hint: Hint) -> None:
        self._throttle.announce(hint)

    async def close(self) -> None:
        self._pipes.listen(None)
        await self._throttle.close()
        await self._reader.close()
        await self._writer.close()


async def open_sqlite(location: str, *, create: bool) -> SqliteStore:
    """Open the file named by what follows `sqlite://`."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise StoreError(
            f"Duly needs SQLite 3.35 or newer; this Python has {sqlite3.sqlite_version}"
        )
    name = location.removeprefix("/")
    if name == location or name in ("", ":memory:"):
        raise Misuse(
            "a SQLite store is a file: use sqlite:///relative.db or sqlite:////absolute.db "
            "(in tests, duly.testing.Sandbox makes a throwaway one)"
        )
    path = Path(name).expanduser().absolute()
    if not create and not path.exists():
        raise StoreError(f"there is no store at {path}; check --store or DULY_STORE")
    store = SqliteStore(path, create=create)
    try:
        await store.migrate()
    except BaseException as error:
        await store.close()
        if getattr(error.__cause__, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
            raise StoreUnavailable(
                f"Duly cannot set up its tables in {path} while another connection has a "
                "transaction open; end it, and if it is the one that you pass as connection=, "
                "run `duly migrate` once beforehand"
            ) from error
        raise
    return store
