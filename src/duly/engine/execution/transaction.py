"""A handler's transaction, which commits together with its completion or not at all."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from typing import TYPE_CHECKING, Any

from duly.engine.support.sync import calling_thread, waiting_thread
from duly.engine.support.threads import run_in_thread
from duly.model.errors import Misuse, StoreError
from duly.model.retry import Fail
from duly.store.drivers import BlockingRunner, Link, link_to
from duly.store.encrypted import identity_of
from duly.store.port import Settlement, Store

if TYPE_CHECKING:
    from duly.engine.execution.attempt import Attempt

log = logging.getLogger("duly.attempt")

# Who holds each connection, by the `id` of its link's identity, for every app in the process.
_holders: dict[int, "Transaction"] = {}
# How long an interrupted attempt lets its BEGIN finish.
_BEGIN_GRACE = 2


class Transaction:
    """Made by an attempt whose handler asks for one. Its coroutines run on the attempt's loop."""

    def __init__(self, attempt: "Attempt") -> None:
        self.committing = False
        self.committed: Settlement | None = None
        self.written: set[str] = set()  # the operations that it has deferred, cancelled or moved
        self._attempt = attempt
        self._session = attempt.session
        self._host = self._session.host("ctx.transaction()")
        self._timeout_at = attempt.deadline
        self._connection: Any = None
        self._link: Link | None = None
        self._mark: int | None = None
        self._exclusive = self._over = False
        self._thread: threading.Thread | None = None  # a `def` handler's
        self._handler: object = None  # the thread or task that ends the transaction
        self._using = asyncio.Lock()
        self._closed = asyncio.Event()
        self._write_lock = contextlib.AsyncExitStack()
        self._loan = contextlib.AsyncExitStack()

    @property
    def overdue(self) -> str | None:
        """Why the attempt's deadline has come, if this transaction brought it forward."""
        if not self._exclusive or time.monotonic() >= self._timeout_at:
            return None
        return (
            f"the transaction held SQLite's only write lock for {self._host.longest:g} s; "
            "do slow work before ctx.transaction(), or use PostgreSQL"
        )

    async def open(self, connection: Any) -> Any:
        """Begin on `connection`, or on one of the store's. A second call gives the same one."""
        async with self._using:
            self._check_attempt()
            if self._link is None:
                try:
                    await self._begin(connection)
                except BaseException:
                    await self._release()
                    raise
            elif connection is not None and connection is not self._connection:
                raise Misuse(
                    "this attempt has a transaction on another connection already; "
                    "use the one that the first ctx.transaction call returned"
                )
            return self._connection

    @contextlib.asynccontextmanager
    async def join(self) -> AsyncIterator[Link | None]:
        """Give the link for one of Duly's writes, or None if the write falls outside the transaction."""
        on_loop = asyncio.get_running_loop() is self._session.loop
        if not (self.committing or self._over) and self._link is not None:
            if not on_loop or waiting_thread() is not self._thread:
                raise Misuse(
                    "this call comes from another thread or event loop than the handler's "
                    "transaction, so it cannot join that; make it in the handler itself (awaited "
                    "in an `async def`, or as a _sync call in a `def`), or before ctx.transaction()"
                )
            async with self._using:
                if not (self.committing or self._over) and self._link is not None:
                    self._check_attempt()
                    yield self._link
                    return
        # The handler's own code gets here in `around_attempt`, or in a hook after the commit.
        if self._mark is not None and _thread_or_task() is not self._handler:
            if on_loop and waiting_thread() is None:
                await self._closed.wait()
            if not self.committed:
                raise Misuse(
                    "this task or thread has outlived its handler, whose transaction has not "
                    "committed, so nothing was stored; wait for it before the handler returns"
                )
        yield None

    def is_on(self, link: Link) -> bool:
        """Whether a link is to this transaction's connection."""
        return self._link is not None and self._link.identity is link.identity

    def refuse_other_writer(self, what: str, store: Store) -> None:
        """A write through the store's own connection would wait for this transaction."""
        if self._exclusive and identity_of(store) == identity_of(self._session.store):
            raise Misuse(
                "this handler's transaction holds SQLite's only write lock; "
                f"{what} before ctx.transaction()"
            )

    async def commit(self) -> None:
        """Write the completion after the handler's last write, and commit if the fence stands."""
        attempt, link, mark = self._attempt, self._link, self._mark
        if link is None or mark is None:
            return
        self._handler = _thread_or_task()
        self._check_attempt()
        completion = attempt.completion()
        if attempt.spending:
            await attempt.spending.store()
        await link.flush()  # an ORM's listeners may defer, so this comes before the lock
        async with self._using:
            if not await self._host.still_open(link):
                self._check_attempt()
                raise _ended_by_handler("committed, rolled back or closed")
            if not await self._host.settle(link, mark, completion):
                raise _ended()
            self._check_attempt()
            self.committing = True
        self.written.clear()
        await self._release_write_lock()
        await link.commit()
        self.committed, self._link = completion, None

    async def close(self) -> None:
        """Roll back whatever is not committed, and give back what was lent.

        Fail for good if the handler committed, whatever it raised afterwards.
        """
        self._over, self._handler = True, _thread_or_task()
        self.written.clear()
        try:
            # A child task's statements would otherwise run on after the rollback, and be kept.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._session.lease), self._using:
                    pass
        finally:
            self._closed.set()
            await self._release()
        if self._mark is None or self.committing or self._attempt.cancelled:
            return
        with contextlib.suppress(StoreError):  # the handler's own error stands
            if await self._host.was_committed(self._mark):
                raise _ended_by_handler("committed")

    def cut(self) -> None:
        """The attempt was ended from outside. Free the write lock without the handler's help."""
        if self._exclusive and (link := self._link):
            self._exclusive = False
            run_in_thread(link.cut)
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._session.loop.call_soon_threadsafe(
                    lambda: self._session.spawn(self._write_lock.aclose())
                )

    async def _begin(self, connection: Any) -> None:
        attempt, host = self._attempt, self._host
        call: BlockingRunner | None = _on_handlers_thread if calling_thread() else None
        await self._write_lock.enter_async_context(host.write_lock())
        if connection is None:
            connection = await self._loan.enter_async_context(host.lend(call))
        link = await link_to(connection, call)
        self._hold(link.identity)
        self._connection, self._link, self._thread = connection, link, waiting_thread()
        async with host.turn(link, self._check_attempt):
            beginning = host.begin(link)
            self._mark = await (beginning if call else _uninterrupted(beginning))
        if host.longest is not None:
            self._exclusive = True
            attempt.deadline = min(attempt.deadline, time.monotonic() + host.longest)
        self._check_attempt()

    def _hold(self, identity: object) -> None:
        if _holders.setdefault(id(identity), self) is not self:
            raise Misuse(
                "another running attempt has its transaction on this connection or session; "
                "give each attempt its own (async handlers share a thread's scoped_session)"
            )
        self._loan.callback(lambda: _holders.pop(id(identity)))

    async def _release_write_lock(self) -> None:
        if self._exclusive and not self._attempt.cancelled:
            self._attempt.deadline = self._timeout_at
        self._exclusive = False
        await self._write_lock.aclose()

    async def _release(self) -> None:
        link, self._link = self._link, None
        clean = self.committed is not None
        try:
            if link is not None:
                async with asyncio.timeout(self._session.lease):
                    await link.rollback()
                clean = self._mark is not None and not self.committing
        except Exception as error:  # a broken connection has lost its transaction anyway
            log.debug("a rollback failed with %s", type(error).__name__)
        finally:
            await self._release_write_lock()
            if clean and not self._attempt.cancelled:
                await self._loan.aclose()
            else:  # a statement may still be on its way, so the connection must not be lent again
                await self._loan.__aexit__(asyncio.CancelledError, asyncio.CancelledError(), None)

    def _check_attempt(self) -> None:
        if self._over or self._attempt.cancelled or self._attempt.revoked:
            raise _ended()


async def _uninterrupted(beginning: Coroutine[Any, Any, int]) -> int:
    """asyncpg, cancelled during a BEGIN, believes for ever that a transaction is open.

    That would also spoil a connection from the user's own pool, which Duly cannot drop.
    """
    task = asyncio.create_task(beginning)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        try:
            await asyncio.wait([task], timeout=_BEGIN_GRACE)
        finally:
            task.cancel()
        await asyncio.wait([task])
        raise


def _thread_or_task() -> object:
    return waiting_thread() or asyncio.current_task()


def _ended() -> Misuse:
    return Misuse("this attempt has ended, so it can write nothing more; poll ctx.cancelled")


def _ended_by_handler(how: str) -> Fail:
    """For good, since a retry could repeat what the handler committed."""
    return Fail(
        "transaction.ended",
        message=f"the handler {how} its transaction; "
        "leave it open, and Duly commits it with the completion",
    )


def _on_handlers_thread(job: Any) -> Any:
    """A link outlives the `_sync` call that made it, so each job goes to whichever now waits."""
    call = calling_thread()
    assert call is not None
    return call(job)
