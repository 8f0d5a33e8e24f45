"""Decides what follows an attempt: turns the way that it ended into a settlement."""

import inspect
import json
import logging
import random
from collections.abc import Sequence
from typing import Any

from duly.engine.commands.keys import gated, lane_of
from duly.engine.commands.tagging import tagged_if_possible
from duly.engine.declare.followers import parameter_for, takes
from duly.engine.declare.spec import OperationSpec
from duly.engine.support.current import labels
from duly.engine.support.moves import (
    LOST,
    Reason,
    cancellation,
    dumps,
    failed,
    following,
    handed_back,
    marked,
    moved,
    on_end,
    parent_of,
    with_handler_end,
)
from duly.model.caller import load_caller
from duly.model.endings import DeadLetter, HandlerEnd
from duly.model.errors import Error, Forbidden, InvalidValue, Misuse, StoreError
from duly.model.failure import describe, format_traceback, namesake, wordless
from duly.model.options import Options, as_argument
from duly.model.projection import leaves
from duly.model.retry import (
    MAX_LOSSES,
    AttemptTimeout,
    Decision,
    Fail,
    Postponed,
    Reject,
    RetryAfter,
    Setback,
    after_error,
    after_loss,
    decisive,
)
from duly.model.scrub import scrub
from duly.model.sealed import Undecryptable, is_sealed
from duly.model.states import Event, State
from duly.model.unknown_fields import PATIENCE, UnknownFields, next_wait
from duly.store.port import Admission, Claim, Settlement, Store

log = logging.getLogger("duly.attempt")
_VERDICTS = (Reject, Fail, RetryAfter)
_DONE = State.COMPLETED, Event.COMPLETED


def completed(
    spec: OperationSpec, claim: Claim, outcome: object, hash_key: bytes, keyed: bool
) -> Settlement:
    """Check the outcome, which an inline operation stores only as the answer to its key."""
    text = view = answer = None
    if outcome is not None or not spec.outcomes.allows_none:
        try:
            encoded = spec.outcomes.encode(outcome)
        except InvalidValue as problem:  # the work is done, and a retry would only do it again
            raise Fail("outcome.invalid", message=_misfit(spec, outcome, problem)) from None
        if not claim.inline:
            text, view = encoded, spec.outcomes.projection.view(encoded, hash_key)
        elif keyed:
            answer = encoded
    done = Settlement(claim.id, claim.fence, claim.sequence, claim.attempt, *_DONE, text, view)
    if claim.options is None and answer is None:
        return done
    return done._replace(
        answer=answer, admissions=on_end(claim, State.COMPLETED, None), parent=parent_of(claim)
    )


def _misfit(spec: OperationSpec, outcome: object, problem: InvalidValue) -> str:
    if inspect.iscoroutine(outcome):
        outcome.close()
        return "the handler returned a coroutine, which never ran; await it in an `async def`"
    declared = spec.outcomes.annotation
    expected = declared.__name__ if isinstance(declared, type) else str(declared)
    returned = type(outcome).__name__
    if declared is Any or returned == expected or any(each.field for each in problem.violations):
        return f"the handler returned {returned}, but {problem}"
    return f"the handler returned {returned}; it must return {expected}: {problem}"


def raised(
    spec: OperationSpec,
    claim: Claim,
    exception: BaseException,
    hash_key: bytes,
    seen: Sequence[str] = (),
) -> Settlement:
    """The handler raised, or ran out of time. It has `seen` more secrets than its value has."""
    try:
        return _judged(spec, claim, exception, hash_key, seen)
    except Exception:  # reading an exception runs its own code, and the attempt must still end
        return _judged(spec, claim, namesake(exception), hash_key, seen)


def _judged(
    spec: OperationSpec, claim: Claim, thrown: BaseException, hash_key: bytes, seen: Sequence[str]
) -> Settlement:
    retry = None if claim.inline else spec.retry
    exception = decisive(thrown, retry)
    if isinstance(exception, Postponed):
        later = Decision(State.RETRY_SCHEDULED, claim.failures, wait=exception.delay)
        return moved(claim, later)._replace(data=dumps({"reason": "postponed"}))
    if isinstance(exception, Setback):
        cause = exception if exception.wait is None else RetryAfter(exception.wait)
        decision = after_error(exception.retry, cause, claim.failures, random.random())
        error = Error(exception.code, scrub(exception.message, ()))
        ending = decided(spec, claim, decision, error, hash_key, Event.ATTEMPT_FAILED)
        return _noting(ending, reply=exception.reply) if exception.reply else ending
    secrets = [*spec.values.secrets(claim.value, claim.value_view), *seen]
    if isinstance(exception, Forbidden):
        exception = Reject(exception.code, "forbidden", message=str(exception))
    if spec.ephemeral:
        exception, secrets = wordless(exception), list(leaves(json.loads(claim.value or "null")))
    error = describe(exception, secrets)
    # `on=(ExceptionGroup,)` retries a group whatever is in it, short of the handler's own verdict.
    by_group = retry and isinstance(thrown, retry.on) and not isinstance(exception, _VERDICTS)
    decision = after_error(
        retry, thrown if by_group else exception, claim.failures, random.random()
    )
    if decision.state is State.REJECTED:
        return decided(spec, claim, decision, error, hash_key)
    traceback = format_traceback(exception if spec.ephemeral else thrown, secrets)
    ending = decided(spec, claim, decision, error, hash_key, Event.ATTEMPT_FAILED, traceback)
    if isinstance(exception, RetryAfter) and exception.hold:
        return _noting(ending, hold=exception.delay)
    return ending


def _noting(ending: Settlement, **facts: object) -> Settlement:
    """Add facts to the record of the attempt's failure."""
    return ending._replace(cause_data=dumps(json.loads(ending.cause_data or "{}") | facts))


def other_kind(spec: OperationSpec, options: str | None) -> Setback | None:
    """The failure of an operation whose type has become a workflow since it was stored, or the reverse."""
    if Options.load(options).workflow == spec.options.workflow:
        return None
    message = (
        "it was stored as a workflow, which its type no longer is; restore the workflow and "
        "replay this run, or replay it with `again` to start anew"
    )
    if spec.options.workflow:
        message = "it was stored before its type became a workflow; replay it to run it as one"
    return Setback("workflow.misfit", message, spec.retry, None)


def unreadable(
    spec: OperationSpec, claim: Claim, problem: InvalidValue, hash_key: bytes
) -> Settlement:
    """The stored value no longer fits its model, or is gone, which no retry can mend."""
    error = Error("value.unreadable", f"{problem}; mend the model, then replay the operation")
    if claim.value is None:
        error = Error("operation.damaged", "its value is gone from the store; defer it again")
    decision = Decision(State.DEAD_LETTERED, claim.failures + 1)
    return decided(spec, claim, decision, error, hash_key, Event.ATTEMPT_FAILED)


def damaged(
    spec: OperationSpec, claim: Claim, problem: Undecryptable, hash_key: bytes
) -> Settlement:
    """The stored value is damaged, which no retry can mend."""
    decision, error = (
        Decision(State.DEAD_LETTERED, claim.failures + 1),
        Error(problem.code, str(problem)),
    )
    return decided(spec, claim, decision, error, hash_key, Event.ATTEMPT_FAILED)


async def unknown_fields(
    spec: OperationSpec, claim: Claim, problem: UnknownFields, store: Store
) -> Settlement:
    """The value has fields that this worker's model would drop, so it is left to another worker."""
    if claim.inline:
        return unreadable(spec, claim, problem, store.hash_key)
    try:
        journal = await store.journal(claim.id)
    except StoreError:
        journal = []
    found = f"{problem}; restore the field, read it through an alias or mark it duly.Retired"
    if (wait := next_wait(journal)) is None:
        error = Error(problem.code, scrub(f"{found}, then replay the operation", ()))
        decision = Decision(State.DEAD_LETTERED, claim.failures + 1)
        return decided(spec, claim, decision, error, store.hash_key, Event.ATTEMPT_FAILED)
    message = f"{found}. It waits up to {PATIENCE // 60} minutes for a worker that can read it"
    later = Decision(State.RETRY_SCHEDULED, claim.failures, wait=wait)
    error = Error(problem.code, scrub(message, ()))
    return failed(claim, later, error, None)._replace(data=dumps({"reason": problem.code}))


def lost(spec: OperationSpec, claim: Claim, hash_key: bytes) -> Settlement:
    """The attempt's lease ran out."""
    decision = after_loss(claim.inline, claim.failures, claim.losses)
    error = LOST
    if decision.state is State.DEAD_LETTERED:
        message = f"{MAX_LOSSES} attempts in a row were lost; it may be killing its process"
        error = Error(LOST.code, message)
    return decided(spec, claim, decision, error, hash_key, Event.ATTEMPT_LOST)


def decided(
    spec: OperationSpec,
    claim: Claim,
    decision: Decision,
    error: Error,
    hash_key: bytes,
    cause: Event | None = None,
    traceback: str | None = None,
) -> Settlement:
    """The move to what was decided, with the `on_dead_letter` operation if it is a dead letter."""
    settlement = failed(claim, decision, error, cause, traceback)
    if decision.state is State.DEAD_LETTERED and (then := _follow_up(spec, claim, error, hash_key)):
        return settlement._replace(admissions=(then, *settlement.admissions))
    return settlement


def after_lapse(spec: OperationSpec, claim: Claim, hash_key: bytes) -> Settlement:
    """How an attempt ends whose lease ran out: as its mark says, or else as lost."""
    found = marked(claim)
    if found is None or found.code == Reason.LAPSED:
        return lost(spec, claim, hash_key)
    if found.code == Reason.TIMEOUT:
        return raised(spec, claim, AttemptTimeout(found.message), hash_key)
    return with_handler_end(cancellation(claim) or handed_back(claim), HandlerEnd.LOST)


def _follow_up(
    spec: OperationSpec, claim: Claim, error: Error, hash_key: bytes
) -> Admission | None:
    """Describe the `on_dead_letter` operation for a dead letter, if its type has one."""
    follower = spec.on_dead_letter
    if follower is None:
        return None
    text, view = claim.value, claim.value_view
    if takes(follower.handler, DeadLetter):
        letter = DeadLetter(
            operation_id=claim.id,
            type=claim.type,
            attempts=claim.attempt,
            code=error.code,
            message=error.message,
        )
        parameter = parameter_for(follower.handler, DeadLetter)
        text, view = as_argument(parameter, letter.model_dump_json()), None
    elif is_sealed(text):
        log.error(
            "%s has no follow-up, as its value does not decrypt", claim.id, extra=labels(claim)
        )
        return None
    elif parameter := parameter_for(follower.handler, spec.handler.value_type):
        text, view = (each and as_argument(parameter, each) for each in (text, view))
    options, its_lane, caller = follower.options, None, load_caller(claim.owner, None)
    try:
        options = gated(follower, options, text or "", view, caller, hash_key)
        its_lane = follower.serial_by and lane_of(
            follower, follower.serial_by, text or "", hash_key
        )
    except Misuse as problem:  # there is no caller to refuse, and the follow-up must not be lost
        log.error(
            "the follow-up of %s runs without a key: %s", claim.id, problem, extra=labels(claim)
        )
    options = tagged_if_possible(follower, options, text or "", view)
    made = following(claim, follower.name, follower.queue, follower.priority, text, options)
    return made._replace(value_view=view, lane=its_lane)
