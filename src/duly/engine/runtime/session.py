"""An app's open store on one event loop, and the opening of one for each loop of each process."""

import asyncio
import contextvars
import os
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from itertools import compress
from typing import Any, Protocol, TypeVar

from duly.engine.runtime.waiters import Waiters
from duly.engine.support.activity import ActivityWriter
from duly.engine.support.batcher import Batcher
from duly.engine.support.funnel import Funnel
from duly.engine.support.meters import Meters
from duly.model.states import QUEUED, State
from duly.model.time import SECOND
from duly.store.drivers import Host, Link, host_for, require_sql
from duly.store.port import Admission, Hint, Refusal, Settlement, Store
from duly.store.rationing import Rationed

T = TypeVar("T")

# How far ahead workers load timers. A later due time needs no hint: their poll loads it in time.
HORIZON = 2 * SECOND
_COMPLETED = State.COMPLETED  # looking a member up costs as much as the rest of the test
_NO_WAIT = frozenset({(0, False)})
_CLOSE_SECONDS = 5
_UNWIND_SECONDS = 2
# Nobody tells Duly when a caller's transaction commits. After these guesses, the poll finds it.
_LATE_HINTS = (0.002, 0.015, 0.06)
# Were a task collected with an app that was dropped, its clean-up would run inside whichever task
# set off the collection, and a timeout in that would cancel the wrong one.
_spawned: set["asyncio.Task[Any]"] = set()


class LeaseKeeper(Protocol):
    """The heartbeat, as the session that it serves sees it."""

    def interrupt(self, operation_id: str, ending: Settlement | None) -> None:
        """Stop an operation's attempt, if it runs here."""

    def stop(self) -> None:
        """End, without waiting."""

    async def close(self) -> None:
        """End, and release the connection."""


class Taker(Protocol):
    """A worker's claimer, as the session that settles for it sees it."""

    async def exchange(self, settlements: Sequence[Settlement]) -> tuple[list[bool], bool] | None:
        """Settle and claim at once, if it can, and say also whether it took all that fell due."""


class Framework(Protocol):
    """A web framework that owns the database, and knows which transaction a caller is in."""

    def url(self) -> str:
        """Return the store's URL, which may change, as when tests begin."""

    async def open_transaction(self) -> Link | None:
        """Return the link to the running caller's transaction, if it has one."""

    async def may_hold_write_lock(self) -> bool:
        """Whether a write on another connection could wait for the caller's transaction."""


class Session:
    """Batches admissions and settlements, and tells this loop's workers and waiters about them."""

    def __init__(self, store: Store, lease: float, connections: int | None, meters: Meters) -> None:
        if isinstance(store, Rationed):
            store.ration(connections)
        self.store = store
        self.meters = meters
        self.activity = ActivityWriter(store, meters)
        self.loop = asyncio.get_running_loop()
        self.admissions = Batcher(self._admit, halves=store.remote)
        self._stored_apart = Funnel(self._tell)
        self.settlements = Batcher(self._settle)
        self.waiters = Waiters(store)
        self.lease = lease
        self.connections = connections
        self.heartbeat: LeaseKeeper | None = None  # from the first attempt on
        self.taker: Taker | None = None
        self.framework: Framework | None = None
        self.interrupted: weakref.WeakSet[asyncio.Task[None]] = weakref.WeakSet()
        self.closing = asyncio.Event()
        self._cache: dict[object, Any] = {}
        self._host: Host | None = None
        self._late_hints: set[tuple[float, Hint]] = set()
        self._listeners: list[Callable[[Hint, bool], None]] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    def cached(self, key: object, make: Callable[[], T]) -> T:
        """Return what a feature keeps under `key` for as long as this session, made on first use."""
        if key not in self._cache:
            self._cache[key] = make()
        kept: T = self._cache[key]
        return kept

    def host(self, feature: str) -> Host:
        """The host of users' transactions. A store without SQL refuses `feature`."""
        if self._host is None:
            self._host = host_for(require_sql(self.store, feature), self.lease)
        return self._host

    def spawn(
        self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> "asyncio.Task[T]":
        """Run work that may outlast its caller. Closing gives it a moment to end."""
        task = self.loop.create_task(work, context=context or contextvars.Context())
        for tasks in (self._tasks, _spawned):
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        return task

    def listen(self, listener: Callable[[Hint, bool], None]) -> None:
        """Pass on each hint, and whether it comes from this loop and not from another connection."""
        if not self._listeners:
            self.store.watch(self._hear)
        self._listeners.append(listener)

    def unlisten(self, listener: Callable[[Hint, bool], None]) -> None:
        """Undo `listen`."""
        self._listeners.remove(listener)
        if not self._listeners:
            self.store.watch(None)

    def hint(self, hint: Hint) -> None:
        """Tell workers here and elsewhere to look."""
        self._hear(hint, own=True)
        self.store.announce(hint)

    def admitted_later(self, admission: Admission) -> None:
        """Hint at an operation that a caller has yet to commit."""
        if hint := _hint_for({(admission.delay, admission.at is not None)}):
            self.hint_later(hint)

    def hint_later(self, hint: Hint) -> None:
        """Hint a few times at what a caller has yet to commit. Hints that are near merge."""
        for delay in _LATE_HINTS:
            late = (self.loop.time() // delay + 2) * delay, hint
            if late not in self._late_hints:
                self._late_hints.add(late)
                self.loop.call_at(late[0], self._hint_late, late, context=contextvars.Context())

    def _hint_late(self, late: tuple[float, Hint]) -> None:
        self._late_hints.discard(late)
        if not self.closing.is_set():
            self.hint(late[1])

    async def move(self, name: str, settlement: Settlement) -> bool:
        """Settle an operation of the type `name` from outside any attempt, if its fence stands."""
        return (await self.move_all([(name, settlement)]))[0]

    async def move_all(self, moves: Sequence[tuple[str, Settlement]]) -> list[bool]:
        """`move` many in one commit."""
        applied = await self.settlements.submit([settlement for _, settlement in moves], 0)
        for name, settlement in compress(moves, applied):
            self.meters.of(name).settled(settlement)
            if new := settlement.admissions:
                self.meters.admitted(new, [None] * len(new))
        return applied

    def admitted(self, admissions: Sequence[Admission], refusals: Sequence[Refusal | None]) -> None:
        """Count those that were stored, in this process's meters and soon in the shared rings."""
        self.meters.admitted(admissions, refusals)
        self.activity.touch()

    def admit_here(self, admission: Admission) -> list[Refusal | None] | None:
        """Admit on a lone caller's own thread. `None` leaves it to `admissions`."""
        began = time.monotonic()
        refusals = self.store.admit_here((admission,)) if self.admissions.quiet else None
        if refusals is not None:
            self.meters.took("admit", time.monotonic() - began)
            self.meters.admitted((admission,), refusals)
            self._stored_apart.add(admission)
        return refusals

    def settled(self, settlements: Sequence[Settlement], taken: bool = False) -> None:
        """Wake whoever waits for these operations, or could claim them unless they are `taken`."""
        self.activity.touch()
        self.waiters.nudge(s.id for s in settlements if s.state is not State.WAITING)
        waits = set()
        for each in settlements:
            if each.state is _COMPLETED and not (each.parent or each.admissions):
                continue
            if each.admissions:
                waits |= {(new.delay, new.at is not None) for new in each.admissions}
            if each.state is State.WAITING:  # whose `delay` says about how far off its `at` is
                waits |= {(0, False), (each.delay, False)}
            elif each.state in QUEUED:
                waits.add((each.delay, each.at is not None))
            elif each.parent:
                waits.add((0, False))
        self._hint_now(waits - _NO_WAIT if taken else waits)

    async def let_unwind(self) -> None:
        """Give interrupted handlers a moment for their clean-up."""
        if tasks := set(self.interrupted) - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=_UNWIND_SECONDS)
            self.interrupted -= tasks

    async def close(self) -> None:
        """Finish what is queued, and release the store."""
        try:
            await self.let_unwind()
            self.closing.set()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)
            await self.admissions.flush()
            await self.settlements.flush()
        finally:
            self.closing.set()
            for task in self._tasks:
                task.cancel()
            self._stored_apart.close()
            self.waiters.close()
            self.activity.close()
            if self._host:
                self._host.close()
            if self.heartbeat:
                await self.heartbeat.close()
            await self.store.close()

    def _hear(self, hint: Hint, own: bool = False) -> None:
        for listener in self._listeners:
            listener(hint, own)

    async def _admit(self, admissions: Sequence[Admission]) -> list[Refusal | None]:
        with self.meters.timing("admit"):
            refusals = await self.store.admit(admissions)
        # Put off so that the next batch goes out first. It still runs before the callers do.
        self.loop.call_soon(self._count_and_tell, admissions, refusals)
        return refusals

    def _count_and_tell(
        self, admissions: Sequence[Admission], refusals: Sequence[Refusal | None]
    ) -> None:
        self.meters.admitted(admissions, refusals)
        self._tell(admissions)

    def _tell(self, admissions: Sequence[Admission]) -> None:
        self.activity.touch()
        self._hint_now({(a.delay, a.at is not None) for a in admissions if not a.inline})

    async def _settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        """What a workflow's step makes due is claimed in the same call, where a worker is idle."""
        with self.meters.timing("settle"):
            exchanged = self.taker and await self.taker.exchange(settlements)
            applied, taken = exchanged or (await self.store.settle(settlements), False)
        self.settled(settlements, taken)
        return applied

    def _hint_now(self, waits: set[tuple[int, bool]]) -> None:
        if hint := _hint_for(waits):
            self.hint(hint)


def _hint_for(waits: set[tuple[int, bool]]) -> Hint:
    """Each wait is a delay, and whether it is an `at` instead, which only the store can place."""
    if waits == _NO_WAIT:  # arithmetic on flags is slow
        return Hint.DUE
    hint = Hint(0)
    for delay, absolute in waits:
        if absolute or delay <= HORIZON:
            hint |= Hint.SOON if absolute or delay else Hint.DUE
    return hint


class Sessions:
    """Connections belong to a loop, and a loop to a process, so neither is ever shared."""

    def __init__(self, open_session: Callable[[], Awaitable[Session]]) -> None:
        self.used = False  # whether one has opened since `close_all`
        self._open_session = open_session
        self._open: dict[asyncio.AbstractEventLoop, tuple[Session, AsyncGenerator[None, None]]] = {}
        self._opening: dict[asyncio.AbstractEventLoop, asyncio.Task[Session]] = {}
        self._users: dict[asyncio.AbstractEventLoop, int] = {}
        _everyone.add(self)

    async def get(self) -> Session:
        """Return the running loop's session."""
        loop = asyncio.get_running_loop()
        if entry := self._open.get(loop):
            return entry[0]
        if loop not in self._opening:
            self._opening[loop] = loop.create_task(self._start(loop), context=contextvars.Context())
        return await asyncio.shield(self._opening[loop])

    def on(self, loop: asyncio.AbstractEventLoop) -> Session | None:
        """Return a loop's session, if it is open."""
        entry = self._open.get(loop)
        return entry[0] if entry else None

    def count_user(self, change: int) -> int:
        """Count the running loop's workers and `async with app` blocks, which may precede its session."""
        loop = asyncio.get_running_loop()
        if (users := self._users.pop(loop, 0) + change) > 0:
            self._users[loop] = users
        return max(users, 0)

    async def close(self) -> None:
        """Close the running loop's session, if it has one."""
        if entry := self._open.get(asyncio.get_running_loop()):
            await entry[1].aclose()

    def opened(self) -> list[Session]:
        """Return the session of each loop that has one."""
        return [session for session, _ in self._open.copy().values()]

    def close_all(self) -> list[Future[None]]:
        """Forget every session, and close each on its own loop, from any thread."""
        entries, self._open, self.used = self._open, {}, False
        return [
            asyncio.run_coroutine_threadsafe(_finish(keeper), loop)
            for loop, (_, keeper) in entries.items()
            if loop.is_running()
        ]

    async def _start(self, loop: asyncio.AbstractEventLoop) -> Session:
        for other in list(self._open):
            if other.is_closed() and (entry := self._open.pop(other, None)) and entry[0].heartbeat:
                entry[0].heartbeat.stop()
        try:
            session = await self._open_session()
        finally:
            del self._opening[loop]
        keeper = self._keep(loop, session)
        await anext(keeper)
        self._open[loop], self.used = (session, keeper), True
        return session

    async def _keep(
        self, loop: asyncio.AbstractEventLoop, session: Session
    ) -> AsyncGenerator[None, None]:
        """`asyncio.run` closes a loop's async generators last, which is the one hook at its end."""
        try:
            yield
        finally:
            if self._open.get(loop, (None,))[0] is session:  # `close_all` may have made way
                del self._open[loop]
            await session.close()

    def _leave_to_parent(self) -> None:
        _inherited.append((self._open, self._opening))
        self._open, self._opening = {}, {}


async def _finish(keeper: AsyncGenerator[None, None]) -> None:
    await keeper.aclose()


_everyone: weakref.WeakSet[Sessions] = weakref.WeakSet()
# What a child of `fork` inherits stays referenced: collecting it would close the parent's sockets.
_inherited: list[object] = []


def _after_fork() -> None:
    for sessions in _everyone:
        sessions._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
