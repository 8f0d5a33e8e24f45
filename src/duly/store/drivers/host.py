"""A store as the host of users' transactions: what is the same on every SQL store."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

from duly.model.errors import DulyError, Misuse
from duly.store.audit_log import AuditEntry
from duly.store.drivers.link import BlockingRunner, Link
from duly.store.inbox import SignalFate, StoredSignal
from duly.store.port import Admission, Refusal, ScheduleChange, Settlement, Store, Stored
from duly.store.schedules import ScheduleRow
from duly.store.sql.base import SqlStore
from duly.store.sql.retention import auditing
from duly.store.sql.script import Script, fetch

T = TypeVar("T")

# How asyncpg and SQLAlchemy say that a handler has returned its connection to their pool.
_GIVEN_BACK = ("released back to the pool", "This Connection is closed")


class Elsewhere(Misuse):
    """The connection is to another database than the store's."""


class Host(ABC):
    """Admits and settles over a link. One for each open store."""

    dialect: ClassVar[str]
    # For how many seconds a handler may keep every other writer out, where it does.
    longest: float | None = None

    def __init__(self, store: SqlStore, where: str) -> None:
        self._store = store
        self._where = where
        self._joining: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def admit(self, link: Link, parts: Sequence[Sequence[Admission]]) -> list[Refusal | None]:
        """Admit all or nothing, and leave the link's transaction open and usable."""

        def admitting() -> Script[list[Refusal | None]]:
            refusals: list[Refusal | None] = []
            for part in parts:
                refusals += yield from self._store.admitting(part)
            return refusals

        return await self._join(link, admitting())

    async def move(self, link: Link, settlement: Settlement) -> bool:
        """Settle another operation than the handler's own, if its fence stands."""
        return (await self._join(link, self._store.settling([settlement])))[0]

    async def send(self, link: Link, signals: Sequence[StoredSignal]) -> list[SignalFate]:
        """Store signals in the link's transaction."""
        return await self._join(link, self._store.sending(signals))

    async def audit(self, link: Link, entries: Sequence[AuditEntry]) -> None:
        """Append entries to the audit log, in the link's transaction."""
        await self._join(link, auditing(entries))

    async def schedule(self, link: Link, key: str) -> tuple[int, ScheduleRow | None]:
        """Read the clock, and a schedule as the link's transaction has left it."""
        return await self._join(link, self._store.reading_schedule(key))

    async def change_schedule(self, link: Link, change: ScheduleChange) -> bool:
        """Apply a change to a schedule in the link's transaction, unless the schedule has moved."""
        return (await self._join(link, self._store.changing_schedules([change])))[0]

    async def read(self, link: Link, ids: Sequence[str]) -> dict[str, Stored]:
        """Read a few operations as the link's transaction has left them."""
        return await self._join(link, self._store.reading(ids))

    async def value(self, link: Link, operation_id: str) -> str | None:
        """Return the value of an operation that the link's transaction has admitted."""
        return await self._join(link, self._store.reading_value(operation_id))

    async def _join(self, link: Link, script: Script[T]) -> T:
        """Run a script under a savepoint of its own."""

        def checked() -> Script[T]:
            yield from self._checking()
            yield from self._locking()
            result = yield from script
            self._check_lock()
            return result

        self._check_dialect(link)
        lock = self._joining.setdefault(id(link.identity), asyncio.Lock())
        try:
            async with lock:  # savepoints on one connection must not interleave
                if not await link.join():
                    return await self._alone(link, checked())
                await link.run(fetch("SAVEPOINT duly_join"))
                try:
                    result = await self._run(link, checked())
                except BaseException:
                    await _undo(link, "ROLLBACK TO duly_join", "RELEASE duly_join")
                    raise
                await link.run(fetch("RELEASE duly_join"))
        except DulyError:
            raise
        except Exception as error:
            raise self._explain(error) from error
        return result

    async def begin(self, link: Link) -> int:
        """Open a handler's transaction, and return its mark for `was_committed`."""
        self._check_dialect(link)
        await link.begin()
        try:
            await self._run(link, self._checking())
            mark = await self._prepare(link)
            await link.run(fetch("SAVEPOINT duly_attempt"))  # lasts only as long as it does
        except DulyError:
            raise
        except Exception as error:
            raise self._explain(error) from error
        return mark

    @abstractmethod
    async def was_committed(self, mark: int) -> bool:
        """Whether a transaction that ended before `settle` was committed. It can be asked once."""

    async def still_open(self, link: Link) -> bool:
        """Whether the transaction is the one that `begin` opened. It can be asked once."""
        try:
            await link.run(fetch("RELEASE duly_attempt"))
        except DulyError:
            raise
        except Exception as error:
            if self._lacks_savepoint(error) or any(words in str(error) for words in _GIVEN_BACK):
                return False
            raise self._explain(error) from error
        return True

    async def settle(self, link: Link, mark: int, settlement: Settlement) -> bool:
        """Apply a settlement in the link's transaction, if its fence stands."""
        try:
            await self._unmark(link, mark)
            [applied] = await self._run(link, self._store.settling([settlement]))
        except Exception as error:
            raise self._explain(error) from error
        self._check_lock()
        return applied

    def write_lock(self) -> AbstractAsyncContextManager[object]:
        """What a handler holds while its transaction is open."""
        return contextlib.nullcontext()

    def turn(self, link: Link, check: Callable[[], None]) -> AbstractAsyncContextManager[object]:
        """What a handler holds while it begins. `check` raises once it need wait no longer."""
        return contextlib.nullcontext()

    @abstractmethod
    def lend(self, call: BlockingRunner | None) -> AbstractAsyncContextManager[Any]:
        """A connection for a handler that brings none. With `call`, a blocking one.

        If the block ends with an exception, the connection is never lent again.
        """

    def close(self) -> None:  # noqa: B027
        """Close the connections that are kept for lending."""

    async def _run(self, link: Link, script: Script[T]) -> T:
        return await link.run(script)

    async def _alone(self, link: Link, script: Script[T]) -> T:
        """In autocommit mode the script commits as a single statement would."""
        try:
            await link.run(fetch("BEGIN"))
            result = await self._run(link, script)
            await link.run(fetch("COMMIT"))
        except BaseException:
            await _undo(link, "ROLLBACK")
            raise
        return result

    def _check_dialect(self, link: Link) -> None:
        if link.dialect != self.dialect:
            raise self._elsewhere(f"a {link.dialect} database")

    def _elsewhere(self, found: str) -> Elsewhere:
        return Elsewhere(
            f"the connection is to {found}, and Duly's store is {self._where}; one transaction "
            "cannot span both, so point DULY_STORE at the database that holds your data"
        )

    @abstractmethod
    def _checking(self) -> Script[None]:
        """Refuse a connection to another database."""

    def _locking(self) -> Script[None]:
        """Take what a script needs before its first read."""
        yield from ()

    def _check_lock(self) -> None:  # noqa: B027
        """Refuse a transaction that has written, and has lost its lock since."""

    @abstractmethod
    async def _prepare(self, link: Link) -> int:
        """Fit a new transaction for a handler, and mark it."""

    async def _unmark(self, link: Link, mark: int) -> None:  # noqa: B027
        """Remove whatever `_prepare` wrote."""

    @abstractmethod
    def _lacks_savepoint(self, error: Exception) -> bool: ...

    @abstractmethod
    def _explain(self, error: Exception) -> DulyError: ...


async def _undo(link: Link, *statements: str) -> None:
    with contextlib.suppress(Exception):  # the first error is the one to report
        for sql in statements:
            await link.run(fetch(sql))


def require_sql(store: Store, feature: str) -> SqlStore:
    """The store itself, or a refusal that names the `feature` which needs SQL."""
    if not isinstance(store, SqlStore):
        raise Misuse(
            f"{feature} needs a SQL store, and this app's is Redis; "
            "point DULY_STORE at PostgreSQL or SQLite to use it"
        )
    return store
