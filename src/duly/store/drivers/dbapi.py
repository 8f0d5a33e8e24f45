"""The link to a DB-API connection: sqlite3, psycopg, psycopg2, or SQLAlchemy's adapters."""

import contextlib
import re
import threading
from contextlib import closing
from functools import lru_cache
from typing import Any, TypeVar

from duly.model.errors import Misuse
from duly.store.drivers.link import BlockingRunner, Link
from duly.store.sql.script import Rows, Script, Statement, drive

T = TypeVar("T")


def package_of(thing: object) -> set[str]:
    """The top-level packages that an object's class and its bases come from."""
    return {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}


def refuse_pipeline(driver: Any) -> None:
    """In psycopg's pipeline mode a statement's rows come too late for the next one."""
    if hasattr(driver, "pgconn") and driver.pgconn.pipeline_status:
        raise Misuse("the connection is in pipeline mode; call Duly outside the `pipeline()` block")


def sqlite_autocommits(driver: Any) -> bool:
    """Whether a sqlite3 or aiosqlite connection begins no transaction by itself."""
    # `autocommit` exists from Python 3.12, and -1 defers to the isolation level.
    mode = getattr(driver, "autocommit", -1)
    return mode is True or (mode == -1 and driver.isolation_level is None)


class SqliteConnection:
    """`connection` speaks DB-API. `driver` is the same, or what SQLAlchemy adapts."""

    def __init__(self, connection: Any, driver: Any) -> None:
        self.connection = connection
        self.driver = driver

    def execute(self, statement: Statement) -> Rows:
        from duly.store.sqlite.dialect import execute

        with closing(self.connection.cursor()) as cursor:
            if self.connection is self.driver:
                cursor.row_factory = None
            return execute(cursor, statement)

    def join(self) -> bool:
        if not self.driver.in_transaction:
            if sqlite_autocommits(self.driver):
                return False
            self.execute(Statement("BEGIN"))  # sqlite3 would not, before a savepoint
        return True


class PostgresConnection:
    """`connection` speaks DB-API. `driver` is the same, or what SQLAlchemy adapts."""

    def __init__(self, connection: Any, driver: Any) -> None:
        self.connection = connection
        self.driver = driver
        self._asyncpg = "asyncpg" in package_of(driver)

    def execute(self, statement: Statement) -> Rows:
        with closing(self._cursor()) as cursor:
            cursor.execute(*(statement if self._asyncpg else with_names(statement)))
            rows: Rows = cursor.fetchall() if cursor.description else ()
            return rows

    def join(self) -> bool:
        refuse_pipeline(self.driver)
        if not self.connection.autocommit:
            return True
        driver = self.driver
        return bool(driver.is_in_transaction() if self._asyncpg else driver.info.transaction_status)

    def _cursor(self) -> Any:
        """A plain cursor, whatever factories the connection was given."""
        if self.connection is not self.driver:
            return self.connection.cursor()
        if "psycopg2" in package_of(self.driver):
            from psycopg2.extensions import cursor  # type: ignore[import-untyped,unused-ignore]

            return self.driver.cursor(cursor_factory=cursor)
        from psycopg import Cursor, rows

        return Cursor(self.driver, row_factory=rows.tuple_row)


def with_names(statement: Statement) -> tuple[Any, dict[str, Any] | None]:
    """Spell a statement with `$1` parameters as psycopg takes it."""
    parameters = {
        str(number): list(given) if isinstance(given, tuple) else given
        for number, given in enumerate(statement.parameters, 1)
    }
    return _named(statement.sql) if parameters else statement.sql, parameters or None


@lru_cache(maxsize=256)
def _named(sql: str) -> str:
    return re.sub(r"\$(\d+)", r"%(\1)s", sql.replace("%", "%%"))


class CursorLink(Link):
    """A plain connection, and the base for those that an ORM holds. Made within `call`."""

    def __init__(self, owner: Any, dialect: str, call: BlockingRunner) -> None:
        self.dialect = dialect
        self.identity = self._owner = owner
        self._call = call
        self._begun: SqliteConnection | PostgresConnection | None = None
        self._by_statement = False  # in autocommit mode, a driver's own `commit` may do nothing
        self._cutting = threading.Lock()
        self._was_cut = False

    async def run(self, script: Script[T]) -> T:
        return await self._call(lambda: self._run(script))

    async def join(self) -> bool:
        return await self._call(self._join)

    async def begin(self) -> None:
        await self._call(self._begin)

    async def has_begun(self) -> bool:
        return await self._call(self._has_begun)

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

    def _wrapped(self) -> SqliteConnection | PostgresConnection:
        return (SqliteConnection if self.dialect == "sqlite" else PostgresConnection)(
            *self._connections()
        )

    def _run(self, script: Script[T]) -> T:
        return drive(script, self._wrapped().execute)

    def _join(self) -> bool:
        return self._wrapped().join()

    def _has_begun(self) -> bool:
        driver = self._connections()[1]
        if hasattr(driver, "is_in_transaction"):  # asyncpg, beneath SQLAlchemy
            return bool(driver.is_in_transaction())
        return self.dialect == "postgresql" and bool(driver.info.transaction_status)

    def _begin(self) -> None:
        self._begun = connection = self._wrapped()
        if not connection.join():
            connection.execute(Statement("BEGIN"))
            self._by_statement = True

    def _flush(self) -> None:
        """A plain connection holds nothing back."""

    def _finish(self, *, commit: bool) -> None:
        with self._cutting:
            connection, self._begun = self._begun, None
        if connection and self._was_cut:
            connection.execute(Statement("PRAGMA query_only = OFF"))
            if commit:  # the driver would commit nothing, and report success
                raise Misuse("the transaction was cut off as it was about to commit")
        if self._by_statement and self._wrapped().join():
            with self._ending(commit=commit):
                self._wrapped().execute(Statement("COMMIT" if commit else "ROLLBACK"))
        self._end(commit=commit)

    def _end(self, *, commit: bool) -> None:
        with self._ending(commit=commit):
            (self._owner.commit if commit else self._owner.rollback)()

    def _ending(self, *, commit: bool) -> contextlib.AbstractContextManager[None]:
        if commit and self.dialect == "sqlite" and self._connections()[1].in_transaction:
            return self.around_commit()
        return contextlib.nullcontext()
