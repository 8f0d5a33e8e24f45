"""One resume of a workflow: an attempt that runs its code as far as it can go, and parks or ends it.

All that a resume does is in its settlement, so one that has lost its fence has done nothing. The exceptions
only repeat what is stored already: it cancels recorded losers, and copies signals and others' endings.
"""

import hmac
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from duly.engine.commands.cancel import cancel_many
from duly.engine.declare.context import Context
from duly.engine.declare.spec import OperationSpec
from duly.engine.execution import decide
from duly.engine.execution.attempt import Attempt, Owner
from duly.engine.runtime.runtime import Runtime
from duly.engine.support import moves, traces
from duly.engine.support.current import current_attempt
from duly.engine.workflow.beginning import Beginning, Refused
from duly.engine.workflow.branches import NotRepeatable
from duly.engine.workflow.cache import Cache
from duly.engine.workflow.calls import ends_needed
from duly.engine.workflow.catch_up import Incomplete, catch_up
from duly.engine.workflow.events import Happening, InboxEvents, take_over_signals
from duly.engine.workflow.flow import Flow
from duly.engine.workflow.inheritance import inherit
from duly.engine.workflow.run import Misfit, Run
from duly.model import history
from duly.model.errors import (
    DulyError,
    Error,
    Forbidden,
    Misuse,
    NotCompleted,
    Rejected,
    StoreError,
)
from duly.model.failure import describe
from duly.model.history import UNDO_FAILED
from duly.model.options import Options
from duly.model.retry import Decision, Fail, Postponed, Reject, Setback
from duly.model.states import Event, State
from duly.model.time import NEVER, SECOND
from duly.store.encrypted import keyring_of, require_label_key
from duly.store.inbox import ENDS, Arrival
from duly.store.port import Claim, Settlement

_FIRST = 2  # the sequence of an operation's first start
_MOST_ENTRIES = 2500  # in one resume
# Another's operation does not tell this run of its end, so it looks: soon at first, then less often.
_POLLS = SECOND // 20, 300 * SECOND
# A short run that waits longer than this for no step is cheaper to rebuild than to keep.
_SHORT_RUN, _LONG_WAIT = 20, 60 * SECOND


def new_run(
    runtime: Runtime, spec: OperationSpec, origin_id: str, hash_key: bytes, value: object
) -> tuple[Run, Callable[[], Awaitable[Any]]]:
    """Return a run that has not started, and its body."""
    run = Run(spec, runtime.specs, lambda: hmac.digest(hash_key, origin_id.encode(), "sha256"))
    return run, body_of(run, value)


def body_of(run: Run, value: object) -> Callable[[], Awaitable[Any]]:
    """Return what starts a run's code."""
    handler = run.spec.handler
    return partial(handler.call, value, *([Flow(run)] if handler.takes_context else ()))


class Resume(Attempt):
    """The attempt of a workflow."""

    __slots__ = (
        "_beginning",
        "_cache",
        "_earlier",
        "_ends",
        "_events",
        "_kept",
        "_noted",
        "_settlement",
    )

    def __init__(
        self,
        owner: Owner,
        spec: OperationSpec,
        claim: Claim,
        asked_at: float,
        cache: Cache,
        ends: tuple[int, list[Arrival]] | None = None,
    ) -> None:
        """`ends` is the time and the ends of steps in its inbox, if they came with the claim."""
        self._ends = ends
        self._cache = cache
        self._kept: Run | None = None
        self._settlement: Settlement | None = None
        super().__init__(owner, spec, traces.in_one_trace(claim, asked_at), asked_at)

    async def begin(self, connection: Any) -> Any:
        raise Misuse("a workflow has no transaction of its own; open one in a step")

    def completion(self) -> Settlement:
        assert self._settlement is not None
        return self._settlement

    def release(self, applied: Settlement | None) -> None:
        super().release(applied)
        run, self._kept = self._kept, None
        if run and applied and applied is self._settlement and _worth_keeping(run, applied):
            run.sequence = applied.sequence + 1
            run.driver.context.run(current_attempt.set, None)
            self._cache.put(self.claim.id, run, self._earlier)
        elif run:
            run.close()

    async def _check(self, value: object) -> None:
        """A run that has begun is not stopped halfway, so `authorize` is asked only before that."""

    def _raised(self, error: BaseException) -> Settlement:
        if isinstance(error, Forbidden) and self._kept and self._kept.started:
            error = DulyError(str(error))  # its code's, and so no reason to end without undos
        if isinstance(error, Misfit | NotRepeatable | Refused | Incomplete):
            error = Setback(error.code, str(error), self.spec.retry, None)
        secrets = list(self._kept.secrets()) if self._kept else []
        return decide.raised(self.spec, self.claim, error, self.session.store.hash_key, secrets)

    async def _call_on_loop(self, value: object) -> None:
        claim, store = self.claim, self.session.store
        run, self._earlier = self._cache.take(claim.id)
        if run is None:
            if keyring_of(store):
                await require_label_key(store)  # or else `flow.random` would have another seed
            origin_id = claim.origin_id or claim.id
            run, body = new_run(self.owner.runtime, self.spec, origin_id, store.hash_key, value)
        else:
            run.driver.context.run(current_attempt.set, self)
            body = body_of(run, value)
        self._kept = run
        try:
            if claim.sequence != (run.sequence + 1 if run.started else _FIRST):
                await catch_up(run, store, claim.id, claim.sequence, body)
            await self._prepare(run, value)
            await self._go_on(run, body)
        except StoreError:
            raise Postponed(1) from None
        self._settlement = self._settle(run)

    async def _prepare(self, run: Run, value: object) -> None:
        claim, store = self.claim, self.session.store
        if not run.started and self.spec.authorizer:
            await self.spec.authorizer.check(Context(self).caller, [value])
        if (replayed := Options.load(claim.options).replays) and self._earlier is None:
            self._earlier = await inherit(store, replayed)
            run.passed = self._earlier.passed
            run.known_patches |= self._earlier.patches
            if not run.started:
                await take_over_signals(store, replayed, claim.id)
        self._beginning = Beginning(self.owner.runtime, self.session, claim, run, self._earlier)
        self._events = InboxEvents(self.session, claim, run, self._earlier)
        if self._ends:
            self._events.add(ENDS, *self._ends)
        else:
            await self._events.fetch((ENDS, *run.listeners))

    async def _go_on(self, run: Run, body: Callable[[], Awaitable[Any]]) -> None:
        events, beginning = self._events, self._beginning
        if run.abandoned:
            await cancel_many(self.owner.runtime, run.abandoned, f"workflow {self.claim.id}")
            run.abandoned.clear()
        self._noted = 0
        if run.keyed:
            await self._answer_keyed(run)
        if run.cancel_asked_by and not (run.unwinding and run.unwinding.by):
            self._apply(run, Happening(history.Cancel(run.cancel_asked_by), None, 0))
        elif not run.started:
            run.apply(history.Clock((self._earlier and self._earlier.start) or events.now))
            run.start(body)
        polling = True
        while not run.finished:
            if len(run.log) >= _MOST_ENTRIES or (run.driver.calls and beginning.full):
                events.more = True
                return
            if run.driver.calls:
                polling |= await beginning.some(events.now)
                self._note_abandoned(run)
            elif beginning.unasked:
                await self._answer_keyed(run)
                polling = True
            elif polling and run.polled:
                await events.poll()
                polling = False
            elif event := await events.next():
                self._apply(run, event)
            else:
                return

    async def _answer_keyed(self, run: Run) -> None:
        for answer in await self._beginning.answers():
            self._apply(run, Happening(answer, None, 0))

    def _apply(self, run: Run, event: Happening) -> None:
        if (clock := event.clock or self._events.now) != run.clock:
            run.apply(history.Clock(clock))
        run.apply(event.entry, event.given)
        self._note_abandoned(run)

    def _note_abandoned(self, run: Run) -> None:
        """A step that loses in the resume that began it is never admitted."""
        while self._noted < len(run.abandoned):
            step_id = run.abandoned[self._noted]
            admitted = self._beginning.admissions.pop(step_id, None) is None
            run.apply(history.Abandoned(step_id, admitted))
            self._noted += 1
            self._events.more |= admitted

    def _settle(self, run: Run) -> Settlement:
        """One more resume learns what became of keyed steps, and cancels losers."""
        steps = self._beginning.to_store()
        at_once = self._events.more or bool(run.keyed)
        log, run.log = run.log, []
        if run.finished and not at_once:
            end = self._ending(run)
            data = history.with_history(end.data, log)
            return end._replace(data=data, admissions=(*steps, *end.admissions))
        now, timer = self._events.now, run.next_timer()
        due = timer.until if timer and timer.until is not None else NEVER
        waits: dict[str, object] = {}
        if run.awaited or run.polled:
            waits["steps"] = (
                len(run.awaited | run.polled.keys()) if run.polled else len(run.awaited)
            )
        if run.polled:
            pause = (now - max(run.polled.values())) // 4
            due = min(due, now + min(max(pause, _POLLS[0]), _POLLS[1]))
        if run.listeners:
            waits["signals"] = list(run.listeners)
        ends = 0 if at_once else 1 if run.unwinding else ends_needed(run.driver.root)
        by = run.unwinding and run.unwinding.by
        claim = self.claim
        return Settlement(
            claim.id, claim.fence, claim.sequence, claim.attempt, State.WAITING, Event.WAITING,
            data=history.with_history(None, log, **waits),
            error=moves.cancelling(by) if by else None,
            delay=0 if at_once else NEVER if due == NEVER else max(due - now, 1),
            at=None if at_once else due,
            rank=claim.priority,
            admissions=steps,
            ends=ends,
            listens=" ".join(run.listeners) or None,
            read=self._events.read,
        )  # fmt: skip

    def _ending(self, run: Run) -> Settlement:
        spec, claim, hash_key = self.spec, self.claim, self.session.store.hash_key
        assert run.driver.outcome is not None
        result, why = run.driver.outcome[0], run.unwinding
        if why is None:
            try:
                return decide.completed(spec, claim, result, hash_key, False)
            except Fail as problem:  # a bug, for which nothing is undone
                raise DulyError(problem.message) from None
        if result:
            secrets = [*spec.values.secrets(claim.value, claim.value_view), *run.secrets()]
            first = describe(result[0], secrets).message
            error = Error(UNDO_FAILED, f"{len(result)} of its undos failed; the first: {first}")
            decision = Decision(State.DEAD_LETTERED, claim.failures + 1)
            return decide.decided(spec, claim, decision, error, hash_key)
        if why.error is None:
            return moves.cancelled(claim, why.by or "")
        return self._raised(_as_own(why.error, run))


def _as_own(error: BaseException, run: Run) -> BaseException:
    """A step's ending that nothing caught becomes the workflow's, under the same code."""
    if isinstance(error, Rejected):
        return Reject(error.code, error.kind, message=error.error.message)
    if isinstance(error, NotCompleted):
        child = run.children.get(error.operation_id)
        step = f"{child.type} ({child.id})" if child and child.type else error.operation_id
        message = f"the step {step} {error.verb}: {error.error.message or error.code}"
        own = Fail(error.code, message=message)
        return own.with_traceback(error.__traceback__)
    return error


def _worth_keeping(run: Run, applied: Settlement) -> bool:
    long = run.step_count + run.wait_count >= _SHORT_RUN
    return applied.state is State.WAITING and bool(
        long or applied.ends or applied.delay < _LONG_WAIT
    )
