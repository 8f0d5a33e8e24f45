"""One attempt: runs the handler, and settles how it ended, unless something else ended it first."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from duly.engine.declare.context import Context
from duly.engine.declare.spec import OperationSpec
from duly.engine.execution import decide, notes
from duly.engine.execution.calling import Calling
from duly.engine.execution.heartbeat import STUCK_LEASES, Heartbeat, Interruption
from duly.engine.execution.holding import asks_to_hold, hold_others
from duly.engine.execution.isolation.pool import ChildPool, Job
from duly.engine.execution.settle import Settler
from duly.engine.execution.spending import Spending
from duly.engine.execution.transaction import Transaction
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.engine.support import moves, traces
from duly.engine.support.current import current_attempt, labels
from duly.engine.support.exits import contain_exits
from duly.engine.support.sync import home_loop, run_sync
from duly.engine.support.threads import Calls, ThreadCall
from duly.model.caller import LOCAL
from duly.model.endings import HandlerEnd
from duly.model.errors import InvalidValue, Misuse
from duly.model.progress import Progress
from duly.model.retry import AttemptTimeout, Postponed
from duly.model.sealed import MissingKey, Undecryptable
from duly.model.states import MESSAGE_TYPE, Event
from duly.model.time import to_datetime
from duly.model.unknown_fields import UnknownFields
from duly.store.drivers.django import close_broken_connections
from duly.store.port import Claim, Settlement

log = logging.getLogger("duly.attempt")

_WAIT_FOR_KEY = 30  # seconds
_RETURNED = HandlerEnd.RETURNED  # looking a member up costs as much as a call


class Owner:
    """Whoever starts attempts: a worker, or the caller of an inline operation."""

    keyed = False  # whether an inline outcome is kept, for repeats of the request
    pool: ChildPool | None = None  # of child processes, if it runs an isolated type

    def __init__(self, runtime: Runtime, session: Session, resources: Any) -> None:
        self.runtime = runtime
        self.session = session
        self.heartbeat = Heartbeat.of(session)
        self.calls = session.cached(Calls, Calls)
        self.resources = resources
        contain_exits(session.loop)

    def freed(self, attempt: "Attempt") -> None:
        """The handler has returned, or nothing that follows has to wait for it."""

    def ended(self, attempt: "Attempt", applied: Settlement | None) -> None:
        """The store has applied a settlement, or nothing will be written."""

    def holds_others(self) -> None:
        """An attempt has ended in a way that may hold other operations back."""

    def avoid(self, claim: Claim, key_id: str) -> bool:
        """An operation needs a key that is not here. Says whether it will not be claimed again soon."""
        return False

    def grace_for_lapsed(self) -> float:
        """How long to wait before judging a thread's lease that ran out, if that is above 0."""
        return 0

    def stuck(self, reason: str) -> None:
        """A handler does not stop. Called on the heartbeat's thread."""
        log.critical("%s", reason)


class Attempt(Calling):
    """The handler's return, its timeout, a failed heartbeat and a shutdown race to end an attempt.

    Whichever calls `_decide` first wins, on any thread, and the others do nothing. An interrupted
    attempt is settled once its handler has returned, so that nothing runs beside it.
    """

    __slots__ = (
        "_began", "_began_at", "_borrowed", "_span", "_task", "_undecided", "asked_at",
        "began_in_format_1", "cancelled", "claim", "concluding", "deadline", "fence", "gauge",
        "handler_end", "interruption", "outcome", "owner", "renewed_at", "resources", "revoked",
        "saved", "sequence", "session", "spending", "started", "thread", "transaction",
    )  # fmt: skip

    def __init__(self, owner: Owner, spec: OperationSpec, claim: Claim, asked_at: float):
        """`asked_at` is when the lease was asked for, on the monotonic clock."""
        self.owner = owner
        self.session = owner.session
        self.resources = owner.resources
        self.spec = spec
        self.claim = claim
        self.fence: int | None = claim.fence  # for renewals; `None` once the lease is gone
        self.sequence = claim.sequence  # that goes with that fence
        self.renewed_at = self.asked_at = asked_at
        self.interruption: Interruption | None = None
        self.deadline = math.inf
        self.began_in_format_1 = self.cancelled = self.revoked = self.concluding = False
        self.started = False
        self.outcome: Any = None
        self.handler_end: HandlerEnd | None = None
        self.thread: ThreadCall | Job | None = None
        self.transaction: Transaction | None = None
        self.gauge: notes.Gauge | None = None
        self.spending: Spending | None = None
        self.saved: Any = None
        self._error = None
        self._borrowed: Sequence[Future[Any]] = ()
        self._undecided = [True]
        self._began: float | None = None
        self._span = traces.begin_attempt(claim, spec.queue, asked_at)
        owner.heartbeat.track(self)

    def start(self) -> bool:
        """Run the handler, unless the attempt was interrupted while it waited. Says which."""
        if not self.cancelled:
            self.started = True
            # Not by the loop's factory, which costs a twentieth of a drain and may start it at once.
            self._task = asyncio.Task(self._run(), loop=self.session.loop)
        return self.started

    async def begin(self, connection: Any) -> Any:
        """Open the transaction of an `async def` handler, and return its connection."""
        if not self.spec.handler.is_async:
            raise Misuse("in a `def` handler, call ctx.transaction_sync()")
        return await self._begin(connection)

    def begin_sync(self, connection: Any) -> Any:
        """`begin` for a `def` handler."""
        if self.spec.handler.is_async:
            raise Misuse("in an `async def` handler, await ctx.transaction()")
        home_loop.set(self.session.loop)
        return run_sync(self._begin(connection))

    async def _begin(self, connection: Any) -> Any:
        if self.concluding:
            raise Misuse("this attempt has ended; call ctx.transaction before the handler returns")
        if self.spending and not self.transaction:  # which on SQLite would keep that waiting
            await self.spending.store()
        self.transaction = self.transaction or Transaction(self)
        return await self.transaction.open(connection)

    def report(self, progress: Progress) -> None:
        """Have progress stored with the next heartbeat. From any thread."""
        self.gauge = self.gauge or notes.Gauge(self.spec, self.claim, progress)
        self.gauge.latest = progress

    async def save(self, value: object) -> None:
        """Store a value for later attempts."""
        self.saved = await notes.save(self.owner.runtime, self.claim, value)

    def spend(self, actual: float) -> None:
        """Replace the estimate of its cost. From any thread."""
        cost = self._cost(actual)
        if self.transaction:
            self.transaction.refuse_other_writer("call ctx.spend", self.session.store)
        if self.spending is None:
            self.spending = Spending(self.session, self.spec, self.claim, self.asked_at)
        self.spending.correct(cost)

    def completion(self) -> Settlement:
        """The settlement for the outcome that the handler has returned."""
        hash_key = self.session.store.hash_key
        return decide.completed(self.spec, self.claim, self.outcome, hash_key, self.owner.keyed)

    @property
    def times_out_at(self) -> float:
        """When its timeout comes, as `time.time()` counts. A transaction may bring that forward."""
        return self._began_at + min(self.spec.timeout, self.deadline - (self._began or 0))

    @property
    def lingers(self) -> bool:
        """Whether it was interrupted, and keeps its lease for a handler that has not returned."""
        if self.interruption is None or not self.interruption.waits:
            return False
        return not (self.thread.done() if self.thread else self.concluding)

    def interrupt(self, ending: Settlement | None, mark: Settlement | None = None) -> None:
        """Tell the handler to stop, from any thread. `mark` is stored if that takes a while."""
        if not self._decide():
            return
        spec, session, now = self.spec, self.session, time.monotonic()
        retried = ending is not None and not ending.state.terminal
        # The caller of an inline operation is owed its answer on time, and nothing follows it.
        waits = not (self.claim.inline or self.claim.lost or self.claim.expired) and (
            retried or spec.ends_on_return
        )
        self.interruption = Interruption(ending, mark, waits, now)
        self.cancelled = True
        if self.transaction:
            self.transaction.cut()
        timeout_at = (self._began or now) + spec.timeout
        self.deadline = max(timeout_at, now) + STUCK_LEASES * session.lease
        if isinstance(self.thread, Job):
            self.deadline += self.thread.pool.cleanup
            self.thread.stop()
        if asyncio._get_running_loop() is session.loop:
            self._cancel_task(self.interruption)
        else:
            self._call_soon(self._cancel_task, self.interruption)

    def start_clock(self) -> None:
        """The timeout counts from now."""
        self._began, self._began_at = time.monotonic(), time.time()
        self.deadline = self._began + self.spec.timeout
        if not self.claim.inline:
            self.spec.meter.started(self.claim.late)

    @property
    def seconds_run(self) -> float:
        """How long ago its clock started."""
        return 0 if self._began is None else time.monotonic() - self._began

    def borrow(self, thread: "Future[Any]") -> None:
        """Wait for this thread too, if the attempt is interrupted."""
        self._borrowed = [*(each for each in self._borrowed if not each.done()), thread]

    def hand_back(self) -> None:
        """Interrupt it for a shutdown, which spends no retry."""
        mark = moves.mark(self.claim, moves.Reason.SHUTDOWN, "its worker is shutting down")
        self.interrupt(moves.handed_back(self.claim), mark)

    def pass_deadline(self) -> None:
        """Time out, or if it was interrupted long ago, tell the owner. On the heartbeat's thread."""
        if self._undecided:
            overdue = self.transaction and self.transaction.overdue
            text = overdue or f"the attempt ran past its timeout of {self.spec.timeout:g} s"
            mark = moves.mark(self.claim, moves.Reason.TIMEOUT, text)
            self.interrupt(self._raised(AttemptTimeout(text)), mark)
            return
        self.deadline = math.inf
        late = f"long after {self.claim.type} {self.claim.id} ran out of time"
        if self.thread and self.lingers:
            self.owner.stuck(
                f"a handler's thread still runs {late}; "
                "give its blocking calls a timeout, or poll ctx.cancelled"
            )
        elif self.cancelled and not self.concluding:
            self.owner.stuck(
                f"the event loop is still blocked, or the handler ignores CancelledError, {late}; "
                "move blocking work into a `def` handler"
            )

    def revoke(self) -> None:
        """The heartbeat has failed, so nothing more may be written. Called on any thread."""
        self.revoked = True
        # A renewal is refused, too, once the attempt's own transaction has completed the operation.
        if not (self.transaction and self.transaction.committing):
            self.interrupt(None)

    def release(self, applied: Settlement | None) -> None:
        """Stop keeping the lease: the store has answered, or never will."""
        self.owner.heartbeat.attempts.discard(self)
        if self._span is not None:
            traces.end_attempt(self._span, applied)
        if applied is not None:
            self.spec.meter.settled(applied)
            if new := applied.admissions:
                self.session.meters.admitted(new, [None] * len(new))
        self.owner.ended(self, applied)

    def _decide(self) -> bool:
        try:
            return self._undecided.pop()  # atomic, and far cheaper than a lock for each attempt
        except IndexError:
            return False

    def _call_soon(self, step: Callable[[Interruption], None], interruption: Interruption) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so the heartbeat settles
            self.session.loop.call_soon_threadsafe(step, interruption)

    def _cancel_task(self, interruption: Interruption) -> None:
        if not self.started:
            self._conclude(interruption.ending)
            return
        self._task.cancel()
        self.session.interrupted.add(self._task)
        if interruption.waits:
            handler = self.thread or self._task
            handler.add_done_callback(lambda _: self._call_soon(self._returned, interruption))
        else:
            self._conclude(interruption.ending)

    def _returned(self, interruption: Interruption) -> None:
        if busy := [each for each in self._borrowed if not each.done()]:
            busy[0].add_done_callback(lambda _: self._call_soon(self._returned, interruption))
        elif not self.session.closing.is_set():  # or else the heartbeat settles
            ending = interruption.ending
            self._conclude(ending and moves.with_handler_end(ending, self.handler_end))

    async def _run(self) -> None:
        if self.cancelled:  # while it waited for a blocked loop
            return
        spec, claim = self.spec, self.claim
        hash_key = self.session.store.hash_key
        if claim.expired:
            settlement = moves.expired(claim)
        elif claim.lost:
            if not spec.handler.is_async:
                await asyncio.sleep(self.owner.grace_for_lapsed())
            settlement = decide.after_lapse(spec, claim, hash_key)
        elif claim.options != spec.terms.options and (
            change := decide.other_kind(spec, claim.options)
        ):
            settlement = self._raised(change)
        else:
            try:
                value = spec.values.decode(claim.value or "null", whole=True)
            except UnknownFields as problem:
                store = self.session.store
                settlement = await decide.unknown_fields(spec, claim, problem, store)
            except Undecryptable as problem:
                settlement = self._left(problem) or decide.damaged(spec, claim, problem, hash_key)
            except InvalidValue as problem:
                settlement = decide.unreadable(spec, claim, problem, hash_key)
            except BaseException as error:  # a validator of the user's broke
                settlement = self._raised(error)
            else:
                settlement = await self._handle(value)
        if self._decide():
            self._conclude(settlement)

    async def _handle(self, value: object) -> Settlement:
        spec = self.spec
        handler, around = spec.handler, self.owner.runtime.around_attempt
        current_attempt.set(self)
        if self._span is not None:
            traces.enter(self._span)
        if spec.isolate:  # until it waits for a child, the timeout bounds `authorize`
            self.deadline, self._began_at = time.monotonic() + spec.timeout, time.time()
        else:
            self.start_clock()
        try:
            if self.claim.attempt > 1 or self.claim.origin_id or spec.authorizer:
                await self._check(value)
            if spec.isolate and self.owner.pool:
                self.deadline = math.inf
                return await self.owner.pool.run(self)
            if not handler.is_async:
                self.thread = call = self.owner.calls.start(self._call_in_thread, value)
                await call.returned
            elif around is None:
                await self._call_on_loop(value)
            else:
                with self._surrounded(around):
                    await self._call_on_loop(value)
            if self.transaction and self.transaction.committed:
                if self._error is not None:
                    name = type(self._error).__name__
                    log.error("around_attempt raised %s after the commit, which stands", name)
                return self.transaction.committed
            if self._error is not None:
                return self._left(self._error) or self._raised(self._error)
            return self.completion()
        except BaseException as error:
            if asyncio.current_task(self.session.loop) is None:
                raise  # not the handler's own: the loop is gone, and its tasks are being collected
            return self._left(error) or self._raised(error)

    async def _check(self, value: object) -> None:
        if self.claim.attempt > 1 or self.claim.origin_id:
            self.began_in_format_1 = await _began_in_format_1(self.session, self.claim)
        if self.claim.saved:
            self.saved = await notes.load_saved(self.session.store, self.claim)
        if self.spec.authorizer and not self.claim.inline:  # which has only just been asked
            await self.spec.authorizer.check(Context(self).caller, [value])

    async def _call_on_loop(self, value: object) -> None:
        try:
            self.outcome = await self._call(value)
            self.handler_end = _RETURNED
            if self.transaction:
                await self.transaction.commit()
        except Exception:
            self.handler_end = self.handler_end or HandlerEnd.RAISED
            close_broken_connections(is_async=True)
            raise
        finally:
            if self.transaction:
                await self.transaction.close()

    def _call_in_thread(self, value: object) -> None:
        if self.cancelled:  # while it waited for its thread
            return
        home_loop.set(self.session.loop)
        if around := self.owner.runtime.around_attempt:
            with self._surrounded(around):
                self._call_blocking(value)
            return
        try:
            self._call_blocking(value)
        except BaseException as error:
            self._error = error

    def _call_blocking(self, value: object) -> None:
        try:
            self.outcome = self._call(value)
            self.handler_end = _RETURNED
            if self.transaction:
                run_sync(self.transaction.commit())
        except Exception:
            close_broken_connections(is_async=False)
            raise
        finally:
            self.handler_end = self.handler_end or HandlerEnd.RAISED
            if self.transaction:
                run_sync(self.transaction.close())

    def _left(self, error: BaseException) -> Settlement | None:
        """Leave the operation to a worker with the key, unless a user's handler has begun its work."""
        claim = self.claim
        if not isinstance(error, MissingKey) or claim.inline:
            return None
        if self.handler_end and claim.type != MESSAGE_TYPE:
            return None
        return self._raised(
            Postponed(0 if self.owner.avoid(claim, error.key_id) else _WAIT_FOR_KEY)
        )

    def _raised(self, error: BaseException) -> Settlement:
        return decide.raised(self.spec, self.claim, error, self.session.store.hash_key)

    def _conclude(self, settlement: Settlement | None) -> None:
        self.concluding = True
        if self.started:  # the task's context refers back here, and a cycle would wait for the GC
            del self._task
        if self.spending:
            storing = self.session.spawn(self.spending.store())
            storing.add_done_callback(lambda _: self._hold_others(settlement))
        else:
            self._hold_others(settlement)

    def _hold_others(self, settlement: Settlement | None) -> None:
        ending = (self.transaction and self.transaction.committed) or settlement
        if ending and (self.spec.gates.breaker or (ending.cause and asks_to_hold(ending))):
            # Before its slot is free, so that this worker starts nothing that is to be held back.
            holding = self.session.spawn(hold_others(self.session, self.spec, self.claim, ending))
            holding.add_done_callback(lambda _: self._held(settlement))
        else:
            self._finish(settlement)

    def _held(self, settlement: Settlement | None) -> None:
        self.owner.holds_others()
        self._finish(settlement)

    def _finish(self, settlement: Settlement | None) -> None:
        self.owner.freed(self)
        if self._began is not None:
            self.spec.meter.duration.add(time.monotonic() - self._began)
        if self.transaction and (completion := self.transaction.committed):
            self.session.settled([completion])
            Settler(self, completion).set_result([True])
            return
        if settlement is not None:
            Settler(self, settlement).send()
            return
        claim = self.claim
        text = "%s %s was interrupted: cancelled, or its lease is gone"
        log.info(text, claim.type, claim.id, extra=labels(claim))
        self.release(None)


async def _began_in_format_1(session: Session, claim: Claim) -> bool:
    """Whether earlier attempts stored their keys as `local`'s, so that a retry must use those."""
    if claim.owner == LOCAL.owner:
        return False
    upgrades = session.cached(_began_in_format_1, list[int])
    if not upgrades:
        upgrades.append(sum(int(it.body) for it in await session.store.documents("format", "2")))
    if not upgrades[0]:
        return False
    records = await session.store.journal(claim.origin_id or claim.id)
    starts = (record.at for record in records if record.event is Event.ATTEMPT_STARTED)
    return any(at <= to_datetime(upgrades[0]) for at in starts)
