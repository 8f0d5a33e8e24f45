"""The PostgreSQL store: a schema of its own, in a database that any number of machines share."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

from duly.model.errors import DulyError, StoreError
from duly.store.capacity import UNLIMITED, Capacity
from duly.store.clear_text import guards
from duly.store.formats import versioned
from duly.store.hints import HintChannel
from duly.store.inbox import Arrival
from duly.store.port import (
    Admission,
    Claims,
    Contended,
    Demand,
    Exchange,
    Hint,
    Refusal,
    Served,
    Settlement,
    Upcoming,
)
from duly.store.postgres import calls, feed, schema, shortcuts
from duly.store.postgres.address import Address
from duly.store.postgres.calls import as_rows, fold
from duly.store.postgres.eras import FORGETTING, EraWatch
from duly.store.postgres.hosts import CALL_SECONDS, DRIVER_ERRORS, Connection, Hosts
from duly.store.postgres.opening import bring_up_to_date, check_server
from duly.store.postgres.pool import Budget, Pool, channel, listen
from duly.store.postgres.vacuum import Vacuum
from duly.store.retention import Remnant
from duly.store.sql.base import SqlStore
from duly.store.sql.feed import Place
from duly.store.sql.script import Rows, Script, Statement, drive_async, fetch
from duly.store.unchecked import Placement

T = TypeVar("T")

HANDLER_CONNECTIONS = 16
# A prepared statement keeps its plan, which may date from when its table was empty.
_SETUP = (
    "SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; "
    "SET enable_material = off; SET jit = off; SET plan_cache_mode = force_generic_plan; "
    "SET default_transaction_isolation = 'read committed'"
)
_BOUNDED = f"SET LOCAL idle_in_transaction_session_timeout = '{CALL_SECONDS}s'"
_BEGIN_SNAPSHOT = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_BOUNDED}"
_BEGIN = (
    f"BEGIN ISOLATION LEVEL READ COMMITTED; {_BOUNDED}; "
    f"SELECT {schema.SYNC_COMMIT}, duly.now()"  # the clock fails once this format is barred
)
_NOTE_WAKE = f"INSERT INTO duly.wakes VALUES ($1, 0) RETURNING {schema.SYNC_COMMIT}"

# The heartbeat sends this, so it must not wait for a row that a handler's transaction has locked.
# The state is tested in a form that the index of leases cannot serve.
_NOTE_PROGRESS = """
    UPDATE duly.pending p SET progress = a.progress
    FROM unnest($1::uuid[], $2::int[], $3::text[]) a (id, attempt, progress), LATERAL (
        SELECT id, state FROM duly.pending WHERE id = a.id AND attempt = a.attempt
        FOR UPDATE SKIP LOCKED
    ) free
    WHERE p.id BETWEEN free.id AND free.id AND free.state || '' = 'running' RETURNING p.id::text
"""


class PostgresStore(SqlStore):
    """Each hot path is one statement, and so one round trip and one commit."""

    def __init__(self, address: Address, url: str) -> None:
        self.url = url
        self.remote = True
        self.address = address
        self.schema = address.schema
        self.database = ""
        self.hash_key = b""
        self.translate = lru_cache(maxsize=512)(lambda sql: address.translate(versioned(sql)))
        self._eras = EraWatch(address.label, self.translate)
        self.hosts = hosts = Hosts(address)
        self._pool = Pool(hosts, 1, "duly", _SETUP)
        self._handlers = Pool(hosts, HANDLER_CONNECTIONS, "duly-handler")
        self._budget = Budget(self._pool)
        self._vacuum = Vacuum(self._pool, address.schema)
        self._notifying = asyncio.Lock()
        errors = (DulyError, *DRIVER_ERRORS)
        self._channel = HintChannel(self._notify, partial(listen, hosts), errors)

    async def open(self, create: bool) -> None:
        """Learn what is at the other end, and bring the schema up to date."""
        self.database = await self._pool.call(partial(check_server, self.address))
        self.hash_key = await bring_up_to_date(self.address, self._pool, create=create)

    def borrow(self) -> AbstractAsyncContextManager[Connection]:
        """Lend a connection for a handler's transaction. Duly's own never wait for these."""
        return self._handlers.borrow()

    async def transact(self, script: Script[T]) -> T:
        return await self._transact(_BEGIN, script)

    async def snapshot(self, script: Script[T]) -> T:
        return await self._transact(_BEGIN_SNAPSHOT, script)

    async def _transact(self, begin: str, script: Script[T]) -> T:
        begun = False

        async def work(connection: Connection) -> tuple[T] | Exception:
            nonlocal begun
            await connection.execute(self.translate(begin))
            begun = True  # a script cannot be started twice
            try:
                result = await self._drive(script, connection)
            except DRIVER_ERRORS:
                raise
            except Exception as refusal:  # the script's own, so the connection is worth keeping
                await connection.execute("ROLLBACK")
                return refusal
            await connection.execute("COMMIT")
            return (result,)

        ended = await self._call(work, lambda: not begun)
        if isinstance(ended, Exception):
            raise ended
        return ended[0]

    async def select(self, sql: str, *parameters: Any) -> Rows:
        sql = self.translate(sql)
        rows: Any = await self._call(lambda connection: connection.fetch(sql, *parameters))
        return cast(Rows, rows)

    def admitting(self, admissions: Sequence[Admission]) -> Script[list[Refusal | None]]:
        return calls.admitting(admissions, None)

    def settling(self, settlements: Sequence[Settlement]) -> Script[list[bool]]:
        return calls.settling(settlements, None)

    def waking(self, operation_id: str) -> Script[None]:
        yield Statement(_NOTE_WAKE, [operation_id])

    def rechecking(self, name: str, lane: str) -> Script[None]:
        yield Statement("INSERT INTO duly.fair_nudges VALUES ($1, ARRAY[$2::text])", [name, lane])

    def inserting(self, table: str, columns: str, rows: Rows, tail: str = "") -> Script[None]:
        if rows:
            names = ", ".join(column.partition(":")[0] for column in columns.split())
            forms, parameters = fold(zip(*rows, strict=True))
            sql = f"INSERT INTO {table} ({names}) {as_rows(columns, forms)} {tail}"
            yield Statement(sql, parameters)

    async def has_table(self, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = $1 AND tablename = $2"
        return bool(await self.select(sql, self.schema, name))

    async def admit(self, admissions: Sequence[Admission]) -> list[Refusal | None]:
        try:
            refusals = await self._alone(lambda: shortcuts.admitting(admissions))
        except Contended as error:
            if not error.repeat:
                raise
            refusals = await self._alone(lambda: calls.admitting(admissions, calls.PATIENCE))
        self._eras.admitted(admissions, refusals)
        if self._notifying.locked() and self._pool.size == 1 < len(admissions):
            # A hint has the only connection. Let it finish before these callers take the loop,
            # or the next batch could not go out until they are all done.
            async with self._notifying:
                pass
        return refusals

    def admit_here(self, admissions: Sequence[Admission]) -> None:
        """asyncpg works only on a loop."""

    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        return await self._alone(lambda: shortcuts.settling(settlements))

    async def unchecked(self, lanes: Sequence[str], limit: int) -> list[str]:
        return [row[0] for row in await self.select(calls.UNCHECKED, list(lanes), limit)]

    async def place(self, placements: Sequence[Placement]) -> None:
        await self._alone(lambda: calls.placing(placements))

    async def claim(
        self,
        served: Sequence[Served],
        count: int,
        lease: int,
        data: str,
        last_try: bool,
        capacity: Capacity = UNLIMITED,
    ) -> Claims:
        claims = await self._alone(
            lambda: calls.claiming(served, count, lease, data, last_try, capacity)
        )
        self._vacuum.claimed(len(claims))
        return claims

    async def exchange(
        self, settlements: Sequence[Settlement], demand: Demand, workflows: Sequence[str]
    ) -> Exchange:
        done = await self._alone(lambda: calls.exchanging(settlements, demand, workflows))
        self._vacuum.claimed(len(done.claims))
        return done

    def _requiring_encryption(self) -> Script[object]:
        return fetch("SELECT duly.require_encryption()")

    def _allowing_clear_text(self) -> Script[object]:
        """Not a function with its owner's rights, so only the tables' owner can lift the guards."""
        yield Statement(f"SELECT {schema.SYNC_COMMIT}, set_config('lock_timeout', '500ms', true)")
        yield Statement("UPDATE duly.meta SET encrypted = false")
        for each in guards():
            yield Statement(f"DROP TRIGGER IF EXISTS {each.name} ON duly.{each.table}")
        return None

    async def renew(self, leases: Sequence[tuple[str, int]], lease: int) -> list[bool]:
        return await self._alone(lambda: calls.renewing(leases, lease))

    async def note_progress(self, notes: Sequence[tuple[str, int, str]]) -> set[str]:
        columns = map(list, zip(*notes, strict=True))
        return {row[0] for row in await self.transact(fetch(_NOTE_PROGRESS, *columns))}

    async def upcoming(self, types: Sequence[str], horizon: int, limit: int) -> Upcoming:
        (_, now, _), *timers = await self.select(calls.UPCOMING, list(types), horizon, limit)
        return Upcoming(now, [(operation_id, due, name) for operation_id, due, name in timers])

    async def arrivals(self, asked: Sequence[tuple[str, str]]) -> tuple[int, list[list[Arrival]]]:
        return await self._alone(lambda: calls.reading_inboxes(asked))

    async def following(self, place: Place, limit: int) -> tuple[int, Rows]:
        page = await self.transact(feed.following(place, limit))
        self._eras.resuming(place.position)
        return page

    async def delete_remnants(self, remnants: Sequence[Remnant]) -> int:
        if remnants:  # so that no process takes them for lost
            await self.transact(fetch(FORGETTING, max(each.id for each in remnants)))
        return await super().delete_remnants(remnants)

    @property
    def pooled(self) -> bool:
        """Whether a pooler stands between this process and the server."""
        return not self._pool.direct

    def ration(self, most: int | None) -> None:
        """Stay within so many connections, of which one is left for renewing leases."""
        self._budget.most = most
        self._budget.share(working=False)

    def watch(self, listener: Callable[[Hint], None] | None) -> None:
        listens = self._budget.share(working=listener is not None)
        self._channel.watch(listener if listens else None)

    def announce(self, hint: Hint) -> None:
        self._channel.announce(hint)

    async def close(self) -> None:
        try:
            await self._vacuum.close()
            await self._channel.close()
        finally:
            self._pool.close()
            self._handlers.close()

    async def _notify(self, message: str) -> None:
        """Sent apart from the commit, since NOTIFY holds a server-wide lock while it commits."""
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(1), self._notifying:
                await self.select("SELECT pg_notify($1, $2)", channel(self.address), message)

    def _alone(self, script: Callable[[], Script[T]]) -> Awaitable[T]:
        """Run a script whose statements each commit by themselves, and are safe to repeat."""
        return self._call(lambda connection: self._drive(script(), connection))

    def _call(
        self, work: Callable[[Connection], Awaitable[T]], repeat: Callable[[], bool] = lambda: True
    ) -> Awaitable[T]:
        async def watched(connection: Connection) -> T:
            await self._eras.check(connection)
            return await work(connection)

        return self._pool.call(watched, repeat)

    def _drive(self, script: Script[T], connection: Connection) -> Awaitable[T]:
        def execute(statement: Statement) -> Awaitable[Any]:
            return connection.fetch(self.translate(statement.sql), *statement.parameters)

        return drive_async(script, execute)


async def open_postgres(location: str, *, create: bool) -> PostgresStore:
    """Open the store named by what follows `postgresql://`."""
    store = PostgresStore(Address.parse(location), f"postgresql://{location}")
    try:
        await store.open(create)
    except BaseException:
        await store.close()
        raise
    return store
