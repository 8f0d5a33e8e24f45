"""The link to Django's connections, and the closing of those that have broken."""

import contextlib
import logging
import re
import sys
from typing import Any, TypeVar

from duly.model.errors import Misuse
from duly.store.drivers.dbapi import CursorLink
from duly.store.drivers.link import ALREADY_BEGUN, BlockingRunner
from duly.store.sql.script import Script

T = TypeVar("T")

log = logging.getLogger("duly.attempt")

_WRITE = re.compile(r"\s*(INSERT|UPDATE|DELETE)\b", re.IGNORECASE)


class DjangoLink(CursorLink):
    """One of `django.db.connections`. A handler's transaction is an outermost `atomic` block."""

    def __init__(self, owner: Any, call: BlockingRunner) -> None:
        from django.core.exceptions import SynchronousOnlyOperation  # type: ignore[import-untyped,unused-ignore]

        try:
            owner.close_if_health_check_failed()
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
        self._guards = contextlib.ExitStack()

    def _connections(self) -> tuple[Any, Any]:
        return self._owner.connection, self._owner.connection

    def _run(self, script: Script[T]) -> T:
        try:
            return super()._run(script)
        except Exception:
            # Django tests a connection after an error, but sees none beneath its own cursor.
            self._owner.errors_occurred = True
            raise

    def _others(self) -> list[Any]:
        from django.db import connections  # type: ignore[import-untyped,unused-ignore]

        return [each for each in connections.all() if each.alias != self._owner.alias]

    def _join(self) -> bool:
        joined = super()._join()
        for other in () if joined else self._others():
            if other.in_atomic_block:
                raise Misuse(
                    f'the open atomic block is on the database "{other.alias}", and Duly was given '
                    f'"{self._owner.alias}", so the operation would survive its rollback; pass '
                    f'connections["{other.alias}"], or defer in atomic(using="{self._owner.alias}")'
                )
        return joined

    def _refuse_write(
        self, execute: Any, sql: Any, parameters: Any, many: bool, context: Any
    ) -> Any:
        if _WRITE.match(str(sql)):
            raise Misuse(
                f'this write goes to the database "{context["connection"].alias}", and the '
                f'handler\'s transaction is on "{self._owner.alias}", so they cannot commit '
                "together; route the model there, or write it before ctx.transaction_sync()"
            )
        return execute(sql, parameters, many, context)

    def _in_transaction(self) -> bool:
        return not self._owner.get_autocommit()

    def _begin(self) -> None:
        from django.db import router, transaction  # type: ignore[import-untyped,unused-ignore]

        if self._in_transaction():
            raise Misuse(ALREADY_BEGUN)
        atomic = transaction.atomic(self._owner.alias)
        atomic.__enter__()
        self._atomic, self._begun = atomic, self._wrapped()
        self._owner.on_commit(lambda: setattr(self, "_committed", True))
        # A router can send a model elsewhere with no sign of it in the handler's code.
        for other in self._others() if router.routers else ():
            self._guards.enter_context(other.execute_wrapper(self._refuse_write))

    def _flush(self) -> None:
        self._owner.validate_no_broken_transaction()  # `atomic` would roll back without a word

    def _finish(self, *, commit: bool) -> None:
        self._guards.close()
        super()._finish(commit=commit)

    def _end(self, *, commit: bool) -> None:
        atomic, self._atomic = self._atomic, None
        try:
            if atomic is not None:
                atomic.__exit__(None if commit else Exception, None, None)
        except Exception as error:
            if not self._committed:
                raise
            log.error("an on_commit hook raised %s; the commit stands", type(error).__name__)


def close_broken_connections(*, is_async: bool) -> None:
    """After a handler has failed, close what no longer works, so that Django connects again.

    An `async` handler's queries run on one shared thread, where no request ever ends. That thread
    works in order, so this comes before the next query.
    """
    if "django.db" not in sys.modules:
        return
    if is_async:
        from asgiref.sync import SyncToAsync

        with contextlib.suppress(RuntimeError):  # the interpreter is ending
            SyncToAsync.single_thread_executor.submit(_close_broken)
    else:
        _close_broken()


def _close_broken() -> None:
    """Not `close_old_connections`, which closes sound ones too, under another handler's cursor."""
    from django.db import connections  # type: ignore[import-untyped,unused-ignore]

    with contextlib.suppress(Exception):  # Django may be imported, and not set up
        for each in connections.all(initialized_only=True):
            suspect = each.errors_occurred and each.connection and not each.in_atomic_block
            if suspect and not each.is_usable():
                each.close()
