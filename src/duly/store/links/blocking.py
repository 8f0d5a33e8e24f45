"""Links to everything that ends in a DB-API cursor: plain drivers, Django and SQLAlchemy."""

import contextlib
import logging
import threading
from typing import Any, TypeVar

from duly.model.errors import Misuse
from duly.store.links.cursors import PostgresWire, SqliteWire
from duly.store.links.link import ALREADY_BEGUN, Call, Link
from duly.store.sql.script import Script, Statement, drive

log = logging.getLogger("duly.attempt")

T = TypeVar("T")


class CursorLink(Link):
    """A plain connection, and the base for those that an ORM holds. Made within `call`."""

    def __init__(self, owner: Any, dialect: str, call: Call) -> None:
        self.dialect = dialect
        self.identity = self._owner = owner
        self._call = call
        self._begun: SqliteWire | PostgresWire | None = None
        self._by_statement = False  # in autocommit mode, a driver's own `commit` may do nothing
        self._cutting = threading.Lock()
        self._was_cut = False

    async def run(self, script: Script[T]) -> T:
        return await self._call(lambda: drive(script, self._wire().execute))

    async def join(self) -> bool:
        return await self._call(lambda: self._wire().join())

    async def begin(self) -> None:
        await self._call(self._begin)

    async def flush(self) -> None:
        await self._call(self._flush)

    async def commit(self) -> None:
        await self._call(lambda: self._finish(commit=True))

    async def rollback(self) -> None:
        await self._call(lambda: self._finish(commit=False))

    def cut(self) -> None:
        import sqlite3

        # A connection that is bound to its thread refuses, and is rolled back when that returns.
        with self._cutting, contextlib.suppress(sqlite3.Error):
            if self._begun and isinstance(driver := self._begun.driver, sqlite3.Connection):
                driver.execute("PRAGMA query_only = ON")
                self._was_cut = True
                driver.execute("ROLLBACK")

    def _connections(self) -> tuple[Any, Any]:
        return self._owner, self._owner

    def _wire(self) -> SqliteWire | PostgresWire:
        return (SqliteWire if self.dialect == "sqlite" else PostgresWire)(*self._connections())

    def _begin(self) -> None:
        self._begun = wire = self._wire()
        if not wire.join():
            wire.execute(Statement("BEGIN"))
            self._by_statement = True

    def _flush(self) -> None:
        """A plain connection holds nothing back."""

    def _finish(self, *, commit: bool) -> None:
        with self._cutting:
            wire, self._begun = self._begun, None
        if wire and self._was_cut:
            wire.execute(Statement("PRAGMA query_only = OFF"))
            if commit:  # the driver would commit nothing, and report success
                raise Misuse("the transaction was cut off as it was about to commit")
        if self._by_statement and self._wire().join():
            self._wire().execute(Statement("COMMIT" if commit else "ROLLBACK"))
        self._end(commit=commit)

    def _end(self, *, commit: bool) -> None:
        (self._owner.commit if commit else self._owner.rollback)()


class AlchemyLink(CursorLink):
    """A SQLAlchemy `Session` or `Connection`."""

    def __init__(self, owner: Any, call: Call) -> None:
        self._owner = owner
        self._is_session = hasattr(owner, "flush")
        # A session that is bound to a connection in a transaction only pretends to commit.
        bound = getattr(getattr(owner, "bind", None), "in_transaction", None)
        self._enclosed = bool(bound and bound() and not owner.in_transaction())
        super().__init__(owner, self._connection().dialect.name, call)

    def _begin(self) -> None:
        if self._enclosed:
            raise Misuse(ALREADY_BEGUN)
        super()._begin()

    def _connection(self) -> Any:
        if self._is_session:
            return self._owner.connection()
        if not self._owner.in_transaction():
            self._owner.begin()  # or its `commit` would take it that nothing was written
        return self._owner

    def _connections(self) -> tuple[Any, Any]:
        pooled = self._connection().connection
        return pooled.dbapi_connection, pooled.driver_connection

    def _flush(self) -> None:
        if self._is_session:
            self._owner.flush()


class DjangoLink(CursorLink):
    """One of `django.db.connections`. A handler's transaction is an outermost `atomic` block."""

    def __init__(self, owner: Any, call: Call) -> None:
        from django.core.exceptions import SynchronousOnlyOperation  # type: ignore[import-untyped,unused-ignore]

        try:
            owner.ensure_connection()
        except SynchronousOnlyOperation:
            raise Misuse(
                "Django's connection cannot be used from async code; "
                "use defer_sync or ctx.transaction_sync, in a `def` function"
            ) from None
        super().__init__(owner, owner.vendor, call)
        self.identity = owner.connection  # `owner` may be the proxy that every thread shares
        self._atomic: Any = None
        self._committed = False

    def _connections(self) -> tuple[Any, Any]:
        return self._owner.connection, self._owner.connection

    def _begin(self) -> None:
        from django.db import transaction  # type: ignore[import-untyped,unused-ignore]

        if not self._owner.get_autocommit():
            raise Misuse(ALREADY_BEGUN)
        atomic = transaction.atomic(self._owner.alias)
        atomic.__enter__()
        self._atomic, self._begun = atomic, self._wire()
        self._owner.on_commit(lambda: setattr(self, "_committed", True))

    def _flush(self) -> None:
        self._owner.validate_no_broken_transaction()  # `atomic` would roll back without a word

    def _end(self, *, commit: bool) -> None:
        atomic, self._atomic = self._atomic, None
        try:
            if atomic is not None:
                atomic.__exit__(None if commit else Exception, None, None)
        except Exception as error:
            if not self._committed:
                raise
            log.error("an on_commit hook raised %s; the commit stands", type(error).__name__)
