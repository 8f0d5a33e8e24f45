"""The worker: starts the claimer, its timers and its poll, and shuts them down gracefully."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any, Self

from duly.engine.declare.spec import OperationSpec
from duly.engine.execution.attempt import Attempt
from duly.engine.execution.heartbeat import Heartbeat
from duly.engine.execution.isolation.pool import ChildPool
from duly.engine.runtime.catalog import publish
from duly.engine.runtime.patience import patiently
from duly.engine.runtime.runtime import Runtime, keep_doing
from duly.engine.runtime.session import Session
from duly.engine.worker.claim import Claimer
from duly.engine.worker.claim_isolated import IsolatingClaimer
from duly.engine.worker.pacing import Pacing
from duly.engine.worker.timers import Timers
from duly.engine.workflow.cache import Cache
from duly.model.errors import Misuse, StoreError
from duly.model.time import Duration, to_seconds
from duly.store.port import Hint

log = logging.getLogger("duly.worker")

SLOTS = 100
MAX_SLOTS = 100_000
GRACE = 10
# Hints only speed things up: this poll finds lapsed leases, and whatever a lost hint was about.
POLL = 0.25
_HAND_BACK_SECONDS = 5
_POLLING_SECONDS = 0.25  # for a `def` handler to see `ctx.cancelled`


class Worker:
    """Runs deferred operations in this process, inside `async with`. Made by `App.worker`."""

    def __init__(
        self,
        runtime: Runtime,
        slots: int,
        queues: Collection[str] | None,
        grace: Duration,
        on_stuck: Callable[[str], None] | None,
    ) -> None:
        if not isinstance(slots, int) or not 1 <= slots <= MAX_SLOTS:
            raise Misuse(f"slots must be from 1 to {MAX_SLOTS:,}")
        self.slots = slots
        self.grace = to_seconds(grace, "grace")
        self.specs = _served(runtime, [queues] if isinstance(queues, str) else queues)
        self.does_chores = True  # a sandbox takes their steps itself
        self.keeps_workflows = True  # and may have every resume go through its history
        self.workflows: Cache | None = None  # where they are kept, if that outlasts this worker
        self._runtime = runtime
        self._on_stuck = on_stuck
        self._reported = False

    async def __aenter__(self) -> Self:
        session = await patiently(self._connect)
        self._claimer = await self._make_claimer(session)
        self._intake = self._claimer.intake
        if self.does_chores:  # so that its types can be asked for by name as soon as it has started
            with contextlib.suppress(StoreError):
                await publish(self._runtime, session.store, await session.store.now())
        if self.workflows:
            self._claimer.workflows = self.workflows
        if not self.keeps_workflows:
            self._claimer.workflows.close()
        self._pacing = Pacing(self._look, self._is_busy, session.store.announce)
        self.timers = Timers(session.store, list(self.specs), self._claimer.wake, self._pacing)
        self._claiming, *self._chores = map(
            self._start, (self._claimer.run(), self.timers.run(), self._poll(), self._intake.run())
        )
        self._chores_started = 0
        self._start_new_chores()
        session.listen(self._hear)
        self._claimer.heartbeat.workers += 1
        self._runtime.count_user(+1)  # so that no `async with app` closes the store under it
        return self

    async def __aexit__(self, *_: object) -> None:
        """Claim no more, let running attempts end within the grace, and hand back the rest.

        A `def` handler that still runs then keeps its lease, and is handed back when it returns.
        """
        claimer = self._claimer
        claimer.session.unlisten(self._hear)
        self._pacing.close()
        claimer.stop()
        for task in self._chores:
            task.cancel()
        deadline = time.monotonic() + self.grace
        try:
            await asyncio.wait([self._claiming], timeout=self.grace + _HAND_BACK_SECONDS)
            await _within(deadline - time.monotonic(), claimer.quiet)
        finally:
            self._claiming.cancel()
            for attempt in list(claimer.attempts):
                if not attempt.claim.lost:
                    attempt.hand_back()
            claimer.workflows.close()
            claimer.heartbeat.workers -= 1
            self._runtime.count_user(-1)
            if claimer.pool:
                await claimer.pool.close()
            await _within(_POLLING_SECONDS, claimer.quiet)
            if self._unsettled():
                await _within(_HAND_BACK_SECONDS, claimer.quiet)
            for attempt in self._unsettled():
                attempt.revoke()
            await claimer.session.let_unwind()
        if self.does_chores:
            await claimer.session.activity.flush()

    async def drain(self) -> None:
        """Wait until this worker finds nothing that it may start, and runs no attempt."""
        with contextlib.suppress(StoreError):  # the claims below wait for the store
            await self._intake.check_all()
        claimer, began = self._claimer, time.monotonic()
        while claimer.idle_at < began:
            await claimer.quiet.wait()
            claimer.claimed.clear()
            claimer.wake()
            await claimer.claimed.wait()

    @property
    def held_for(self) -> int | None:
        """For Duly's own packages: in how many microseconds something that is held back may start."""
        return self._claimer.held_for

    @property
    def started(self) -> int:
        """For Duly's own packages: how many attempts this worker has claimed."""
        return self._claimer.started

    async def _connect(self) -> Session:
        session = await self._runtime.session()
        await Heartbeat.of(session).connect()
        return session

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work, context=contextvars.Context())
        task.add_done_callback(self._check_task)
        return task

    def _start_new_chores(self) -> None:
        """An app may gain one while its worker runs, as when a feature is added to it."""
        for chore in self._runtime.chores[self._chores_started :] if self.does_chores else ():
            self._chores.append(self._start(keep_doing(chore, self._claimer.session)))
            self._chores_started += 1

    async def _make_claimer(self, session: Session) -> Claimer:
        runtime, pool = self._runtime, None
        if any(spec.isolate for spec in self.specs.values()):
            pool = ChildPool(runtime, session)
            pool.open()  # before `lifespan`, whose threads and connections a fork would break
        try:
            resources = await runtime.resources(session)
        except BaseException:
            if pool:
                await pool.close()
            raise
        arguments = runtime, session, self.specs, self.slots, resources, self._stuck
        return IsolatingClaimer(pool, *arguments) if pool else Claimer(*arguments)

    def _is_busy(self) -> bool:
        return 3 * len(self._claimer.attempts) >= self.slots

    def _hear(self, hint: Hint, own: bool) -> None:
        self._pacing.note_hint()
        if own:  # a caller here may be waiting for the result before it defers the next
            self._look(hint)
        else:
            self._pacing.ask(hint)

    def _look(self, hint: Hint) -> None:
        if Hint.UNCHECKED in hint:
            self._intake.wake()
        if Hint.DUE in hint:
            self._claimer.wake()
        if Hint.SOON in hint:
            self.timers.refill()

    async def _poll(self) -> None:
        self._claimer.wake()
        while True:
            self.timers.poll()
            await asyncio.sleep(POLL)
            self._start_new_chores()

    def _unsettled(self) -> list[Attempt]:
        """The attempts that are left, but for those whose threads the heartbeat sees out."""
        return [each for each in self._claimer.attempts if not (each.thread and each.lingers)]

    def _check_task(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("a loop of the worker broke", exc_info=error)
            self._stuck(f"a loop of the worker broke with {type(error).__name__}")

    def _stuck(self, reason: str) -> None:
        if not self._reported:
            self._reported = True
            log.critical("this process needs a restart: %s", reason)
            if self._on_stuck is not None:
                self._on_stuck(reason)


def _served(runtime: Runtime, queues: Collection[str] | None) -> dict[str, OperationSpec]:
    operations = runtime.specs
    known = sorted({spec.queue for spec in operations.values()})
    for queue in queues or ():
        if queue not in known:
            raise Misuse(
                f'no operation is in the queue "{queue}"; the queues are: {", ".join(known)}'
            )
    return {name: op for name, op in operations.items() if not queues or op.queue in queues}


async def _within(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
