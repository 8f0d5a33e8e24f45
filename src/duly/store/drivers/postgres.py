"""Users' transactions on PostgreSQL."""

import asyncio
import contextlib
import math
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from duly.model.errors import DulyError, Misuse, StoreUnavailable
from duly.store.drivers.host import Host
from duly.store.drivers.link import BlockingRunner, Link
from duly.store.encrypted import identity_of
from duly.store.postgres.errors import explain, sqlstate
from duly.store.postgres.hosts import CALL_SECONDS, DRIVER_ERRORS
from duly.store.postgres.idle import Idle
from duly.store.postgres.store import HANDLER_CONNECTIONS, PostgresStore
from duly.store.postgres.turns import Turns
from duly.store.sql.script import Script, Statement, fetch

T = TypeVar("T")

_NO_SAVEPOINT = ("3B001", "25P01")
_NO_SCHEMA = ("42P01", "3F000")
_ABORTED = "25P02"
_IDLE_TOO_LONG = "25P03"
_RESET = "RESET ROLE; RESET ALL"  # ALL leaves out the role
# After a failover or a restore, the ID in a mark of an earlier era may be another transaction's.
_STATUS = "SELECT txid_status($1::bigint - era) FROM duly.era() era WHERE $1::bigint > era"


class PostgresHost(Host):
    """The server itself ends the transaction of a handler that has gone quiet for a lease."""

    dialect = "postgresql"

    def __init__(self, store: PostgresStore, lease: float) -> None:
        super().__init__(store, f'the schema "{store.schema}" of the database "{store.database}"')
        self._postgres = store
        self._lease = lease
        self._idle: Idle[Any] = Idle(lambda connection: connection.close())
        self._turns = Turns(store.hosts) if store.pooled else None
        self._room = asyncio.Semaphore(HANDLER_CONNECTIONS)
        self._closed = False

    def lend(self, call: BlockingRunner | None) -> AbstractAsyncContextManager[Any]:
        return self._lend_asyncpg() if call is None else self._lend_psycopg(call)

    @contextlib.asynccontextmanager
    async def turn(self, link: Link, check: Callable[[], None]) -> AsyncIterator[None]:
        # One that has a server connection already would keep it while it waits for others.
        if self._turns is None or await link.has_begun():
            yield
        else:
            async with self._turns.take(check):
                yield

    def close(self) -> None:
        self._closed = True
        self._idle.trim()
        if self._turns:
            self._turns.close()

    async def was_committed(self, mark: int) -> bool:
        return any(status == "committed" for (status,) in await self._store.select(_STATUS, mark))

    @contextlib.asynccontextmanager
    async def _lend_asyncpg(self) -> AsyncIterator[Any]:
        async with self._postgres.borrow() as connection:
            try:
                async with asyncio.timeout(CALL_SECONDS):
                    await connection.execute(_RESET)
            except DRIVER_ERRORS as error:
                raise explain(error) from error
            yield connection

    @contextlib.asynccontextmanager
    async def _lend_psycopg(self, call: BlockingRunner) -> AsyncIterator[Any]:
        async with self._room:
            hosts = self._postgres.hosts
            kept, host = self._idle.take(), hosts.primary
            connection = await call(lambda: self._connect(kept, host))
            if connection is not kept:
                hosts.track(connection, host, _cut)
            try:
                yield connection
            except BaseException:
                connection.close()
                raise
            if self._closed or connection.info.transaction_status:
                connection.close()
            else:
                self._idle.put(connection)

    def _connect(self, kept: Any, host: str) -> Any:
        try:
            import psycopg
        except ImportError:
            raise Misuse(
                "ctx.transaction_sync() gives a psycopg connection, and psycopg is not installed; "
                'run `pip install "psycopg[binary]"`, or pass a connection of your own'
            ) from None
        if kept is not None:
            with contextlib.suppress(psycopg.Error):  # the server may have restarted since
                kept.row_factory = psycopg.rows.tuple_row
                kept.execute(_RESET)
                return kept
            kept.close()
        try:
            # Prepared statements do not survive every PgBouncer.
            return psycopg.connect(
                self._postgres.address.dsn_of(host),
                connect_timeout=math.ceil(self._postgres.hosts.timeout),
                autocommit=True,
                prepare_threshold=None,
                application_name="duly-handler",
            )
        except psycopg.Error as error:
            raise explain(error) from error

    async def _run(self, link: Link, script: Script[T]) -> T:
        return await link.run(self._translated(script))

    def _translated(self, script: Script[T]) -> Script[T]:
        try:
            sql, parameters = next(script)
            while True:
                rows = yield Statement(self._postgres.translate(sql), parameters)
                sql, parameters = script.send(rows)
        except StopIteration as end:
            result: T = end.value
            return result

    def _checking(self) -> Script[None]:
        """The name tells a copy of the database apart, and the key another server's namesake."""
        [(name, key)] = yield Statement(
            "SELECT CAST(current_database() AS text), hash_key FROM duly.meta"
        )
        if name != self._postgres.database or key != identity_of(self._postgres).hex():
            raise self._elsewhere(f'another database, "{name}"')

    async def _prepare(self, link: Link) -> int:
        limit = round(self._lease * 1000)
        setting = f"set_config('idle_in_transaction_session_timeout', '{limit}', true)"
        [(mark, _)] = await self._run(link, fetch(f"SELECT duly.here(), {setting}"))
        return int(mark)

    def _lacks_savepoint(self, error: Exception) -> bool:
        return sqlstate(error) in _NO_SAVEPOINT

    def _explain(self, error: Exception) -> DulyError:
        if sqlstate(error) in _NO_SCHEMA:
            return self._elsewhere("a database without that store")
        if sqlstate(error) == _ABORTED:
            return Misuse(
                "an earlier statement failed, so PostgreSQL has aborted this transaction; "
                "let that error through, or run the statement in a nested transaction"
            )
        cause = str(error).partition("\n")[0]
        if "another operation is in progress" in cause:
            return Misuse(
                "the connection is busy with another statement; await that one before calling Duly"
            )
        if sqlstate(error) in ("", "08003", _IDLE_TOO_LONG):
            return StoreUnavailable(
                f"the transaction's connection cannot be used ({cause}); the server closes a "
                f"handler's after it is idle for one lease ({self._lease:g} s), so do slow work "
                "before ctx.transaction(); otherwise it was closed or lost, and needs a new one"
            )
        return explain(error)


def _cut(connection: Any) -> None:
    """Wake the thread that waits on a psycopg connection, which closing it would not."""
    if not connection.closed:
        with contextlib.suppress(Exception), socket.socket(fileno=os.dup(connection.fileno())) as s:
            s.shutdown(socket.SHUT_RDWR)
