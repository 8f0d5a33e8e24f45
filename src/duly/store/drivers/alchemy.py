"""The link to SQLAlchemy, which keeps a session's writes and Duly's in one commit.

SQLAlchemy has no public way to ask which connections a session holds, or what a savepoint is
called, so this reads `_connections`, `_previous_nested` and `_savepoint`.
"""

import asyncio
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from duly.model.errors import Misuse
from duly.store.drivers.dbapi import CursorLink, sqlite_autocommits
from duly.store.drivers.link import ALREADY_BEGUN, BlockingRunner
from duly.store.sql.script import Script

T = TypeVar("T")

_REMEDY = (
    "give Duly a session that is bound to the store's engine alone, and use another for the rest"
)
# The sessions that have Duly's listener, and their transactions in which it takes part.
_watched: WeakSet[Any] = WeakSet()
_joined: WeakSet[Any] = WeakSet()
# For each SQLite connection, the savepoint whose release could commit.
_outermost: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class AlchemyLink(CursorLink):
    """A SQLAlchemy `Session` or `Connection`."""

    def __init__(self, owner: Any, call: BlockingRunner) -> None:
        self._owner = owner
        self._is_session = hasattr(owner, "flush")
        super().__init__(owner, self._connection().dialect.name, call)
        if self._is_session:
            _keep_to_one_connection(owner)

    def _run(self, script: Script[T]) -> T:
        connection = self._connection()
        try:
            return super()._run(script)
        except asyncio.CancelledError as error:
            # As SQLAlchemy does for its own statements. Back in its pool, an asyncpg connection
            # that was cancelled during BEGIN would report commits that it never makes.
            connection.invalidate(error)
            raise

    def _join(self) -> bool:
        if joined := super()._join():
            if self.dialect == "sqlite":
                _keep_savepoint_from_committing(self._connection())
        elif self._is_session and (self._owner.new or self._owner.dirty or self._owner.deleted):
            raise Misuse(
                "the session is in AUTOCOMMIT mode, so the operation would be stored without the "
                "changes that it has yet to flush; use a session with transactions, or flush first"
            )
        return joined

    def _begin(self) -> None:
        connection = self._connection()
        # A session on a connection that was in a transaction already only pretends to commit.
        pretends = self._is_session and not _held(self._owner)[connection]
        if pretends or connection.in_nested_transaction():
            raise Misuse(ALREADY_BEGUN)
        super()._begin()

    def _connection(self) -> Any:
        if self._is_session:
            return _only_connection(self._owner)
        if not self._owner.in_transaction():
            self._owner.begin()  # or its `commit` would take it that nothing was written
        return self._owner

    def _connections(self) -> tuple[Any, Any]:
        pooled = self._connection().connection
        return pooled.dbapi_connection, pooled.driver_connection

    def _flush(self) -> None:
        if self._is_session:
            self._owner.flush()


def _held(session: Any) -> dict[Any, bool]:
    """The connections of a session's transaction, and whether its `commit` commits each."""
    transaction = session.get_transaction()
    entries = transaction._connections.values() if transaction else ()
    return {connection: commits for connection, _, commits, _ in entries}


def _only_connection(session: Any) -> Any:
    """The connection that the session has used so far, or else its default one."""
    from sqlalchemy.exc import UnboundExecutionError

    _refuse_several(held := _held(session))
    try:
        return session.connection(bind_arguments={"bind": next(iter(held), None)})
    except UnboundExecutionError:
        raise Misuse(f"the session has no default engine; {_REMEDY}") from None


def _refuse_several(held: dict[Any, bool]) -> None:
    if len(held) > 1:
        raise Misuse(
            "the session routes between several engines, which commit one after another, so "
            f"Duly cannot commit together with your writes; {_REMEDY}"
        )


def _keep_to_one_connection(session: Any) -> None:
    """`binds=` and `get_bind` choose an engine only at a flush, which may come after Duly's write."""
    from sqlalchemy import event

    if session not in _watched:
        _watched.add(session)
        event.listen(session, "after_begin", _on_new_connection)
    _joined.add(session.get_transaction())


def _on_new_connection(session: Any, *_: object) -> None:
    from sqlalchemy import event

    if session.get_transaction() in _joined and len(_held(session)) > 1:
        if not event.contains(session, "before_commit", _check_session):
            event.listen(session, "before_commit", _check_session)  # the error may be swallowed
        _check_session(session)


def _check_session(session: Any) -> None:
    if session.get_transaction() in _joined:
        _refuse_several(_held(session))


def _keep_savepoint_from_committing(connection: Any) -> None:
    """sqlite3 sends no BEGIN before a SAVEPOINT, and SQLite commits when such a one is released.

    Left unreleased, it ends with the transaction's own commit or rollback, as on PostgreSQL.
    """
    from sqlalchemy import event

    nested = connection.get_nested_transaction()
    if nested is None or sqlite_autocommits(connection.connection.driver_connection):
        return  # in AUTOCOMMIT mode, the release is meant to commit
    while nested._previous_nested is not None:
        nested = nested._previous_nested
    if connection not in _outermost:
        event.listen(connection, "before_cursor_execute", _skip_release, retval=True)
    _outermost[connection] = nested._savepoint


def _skip_release(
    connection: Any, cursor: Any, sql: str, parameters: Any, *_: object
) -> tuple[str, Any]:
    return "SELECT 1" if sql == f"RELEASE SAVEPOINT {_outermost[connection]}" else sql, parameters
