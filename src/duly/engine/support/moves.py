"""Builds the settlements that move an operation to its next state. Nothing here touches a store.

Python cannot stop a thread, so an attempt whose handler was told to stop keeps its lease, its turn
and its place under a limit until that returns. Its *mark* is the operation's error meanwhile. That
shows why it is stopping, and says how it ends to whoever sees the end: its own worker, or the next.
"""

import json
from dataclasses import asdict
from enum import StrEnum
from functools import lru_cache

from duly.model.endings import HandlerEnd
from duly.model.errors import Error
from duly.model.ids import new_id
from duly.model.options import Options, as_argument
from duly.model.retry import Decision, after_loss, is_last_try
from duly.model.scrub import screened
from duly.model.states import TRANSITIONS, Event, State
from duly.model.tags import as_mapping
from duly.model.time import SECOND
from duly.store.port import LAST_TRY, Admission, Claim, Settlement, Stored

LOST = Error(
    "attempt.lost", "its lease ran out: the process died, froze or could not reach the store"
)
CANCELLING = "workflow.cancelling"
EXPIRED = Error("operation.expired", "it expired before an attempt could start")


def moved(operation: Claim | Stored, decision: Decision) -> Settlement:
    """The move from where the operation stands to what was decided."""
    if isinstance(operation, Stored):
        state = operation.state
    elif operation.expired:
        state = State.RETRY_SCHEDULED if operation.attempt else State.ACCEPTED
    else:
        state = State.RUNNING
    return Settlement(
        operation.id,
        operation.fence,
        operation.sequence,
        operation.attempt if state is State.RUNNING else None,
        decision.state,
        TRANSITIONS[state, decision.state],
        delay=round(decision.wait * SECOND),
        rank=LAST_TRY if is_last_try(decision.losses) else operation.priority,
        failures=decision.failures,
        losses=decision.losses,
        parent=parent_of(operation) if decision.state.terminal else None,
    )


def parent_of(operation: Claim | Stored) -> str | None:
    """The ID of the workflow that an operation is a step of, if any."""
    return operation.causation_id if Options.load(operation.options).step else None


def cancelling(by: str) -> str:
    """A workflow's error from the request to cancel it, until its undos have run."""
    return dumps({"code": CANCELLING, "message": f"cancelled by {by}; it ends after its undos"})


def cancel_requested(workflow: Stored, by: str) -> Settlement:
    """The move that asks a workflow to cancel itself. A resume that is under way comes to nothing."""
    move = moved(workflow, Decision(State.WAITING, 0))
    return move._replace(
        attempt=None, event=Event.CANCEL_REQUESTED, error=cancelling(by), data=dumps({"by": by})
    )


def cancelled(operation: Claim | Stored, by: str) -> Settlement:
    """A caller cancels it."""
    settlement = moved(operation, Decision(State.CANCELLED, operation.failures))
    error, text, data = _cancelled_by(by)
    admissions = on_end(operation, State.CANCELLED, error)
    return settlement._replace(error=text, data=data, admissions=admissions)


@lru_cache(maxsize=16)  # a bulk cancel asks for each operation
def _cancelled_by(by: str) -> tuple[Error, str, str]:
    error = Error("operation.cancelled", f"cancelled by {by}")
    return error, dumps(asdict(error)), dumps({"by": by})


def with_handler_end(ending: Settlement, how: HandlerEnd | None) -> Settlement:
    """Have a cancellation's record say how the handler stopped, if that is known."""
    if how is None or ending.state is not State.CANCELLED:
        return ending
    return ending._replace(data=dumps(json.loads(ending.data or "{}") | {"handler": how}))


def expired(claim: Claim) -> Settlement:
    """Its expiry has passed while it waited."""
    return failed(claim, Decision(State.FAILED, claim.failures), EXPIRED, None)


def on_end(operation: Claim | Stored, state: State, error: Error | None) -> tuple[Admission, ...]:
    """The `on_end` operation that goes with a move to `state`, if there is one."""
    options = Options.load(operation.options)
    if (follower := options.on_end) is None or not state.terminal:
        return ()
    facts = {"id": operation.id, "type": operation.type, "state": state}
    text = dumps(facts | {"error": error and asdict(error), "tags": as_mapping(options.tags)})
    made = following(
        operation,
        follower.type,
        follower.queue,
        follower.priority,
        as_argument(follower.parameter, text),
        follower.options,
    )
    return (made,)


def following(
    operation: Claim | Stored,
    name: str,
    queue: str,
    priority: int,
    value: str | None,
    options: Options,
) -> Admission:
    """Describe an operation that another's ending causes, for the same caller and with its tags."""
    terms = options.inheriting(Options.load(operation.options).tags).terms()
    return Admission(
        new_id(),
        name,
        queue,
        priority,
        operation.owner,
        operation.roles,
        value,
        correlation_id=operation.correlation_id or operation.id,
        causation_id=operation.id,
        trace=operation.trace if isinstance(operation, Claim) else None,
        **terms._asdict(),
    )


def handed_back(claim: Claim, reason: str = "shutdown") -> Settlement:
    """The worker is shutting down, or has no slot for it. No budget is spent."""
    if claim.expired:
        return expired(claim)
    decision = Decision(State.RETRY_SCHEDULED, claim.failures, claim.losses)
    return moved(claim, decision)._replace(data=dumps({"reason": reason}))


def lost_inline(stored: Stored) -> Settlement:
    """An inline operation's lease has run out, and no worker has claimed it."""
    return failed(
        stored, after_loss(True, stored.failures, stored.losses), LOST, Event.ATTEMPT_LOST
    )


def failed(
    operation: Claim | Stored,
    decision: Decision,
    error: Error,
    cause: Event | None,
    traceback: str | None = None,
) -> Settlement:
    """The move that follows an attempt which did not complete."""
    facts = {name: fact for name, fact in asdict(error).items() if fact is not None}
    details = {"error": facts} | ({"traceback": traceback} if traceback else {})
    return moved(operation, decision)._replace(
        error=dumps(facts),
        data=dumps({"error": facts}) if decision.state.terminal else None,
        cause=cause,
        cause_data=cause and dumps(details),
        admissions=on_end(operation, decision.state, error),
    )


def dumps(data: object) -> str:
    """Write a record's data or an error."""
    return json.dumps(data, separators=(",", ":"))


def load_error(text: str | None) -> Error | None:
    """Read a stored error."""
    if text is None:
        return None
    facts = screened(json.loads(text))
    return Error(facts["code"], facts["message"], facts.get("kind"))


_CANCELLED_BY = "cancelled by "


_STILL_RUNS = "; it keeps its lease until its handler returns"


class Reason(StrEnum):
    """A mark's error code."""

    CANCELLED = "stopping.cancelled"
    TIMEOUT = "stopping.timeout"
    SHUTDOWN = "stopping.shutdown"
    LAPSED = "stopping.lapsed"


def mark(operation: Claim | Stored, reason: Reason, message: str) -> Settlement:
    """The move that marks it. Its `delay` or `at` is to be set to the end of the lease."""
    error = {"code": reason, "message": message + _STILL_RUNS}
    stay = moved(operation, Decision(State.RUNNING, operation.failures, operation.losses))
    return stay._replace(error=dumps(error), data=dumps({"error": error}))


def mark_cancelled(stored: Stored, by: str) -> Settlement:
    """The move that stores a cancellation, and leaves the lease as it is."""
    return mark(stored, Reason.CANCELLED, _CANCELLED_BY + by)._replace(at=stored.due)


def mark_again(stored: Stored) -> Settlement:
    """The move by which a thread's worker takes back a lease that another has seized."""
    found = marked(stored) or Error(Reason.LAPSED, "its lease ran out while its worker was away")
    return mark(stored, Reason(found.code), found.message)


def marked(operation: Claim | Stored) -> Error | None:
    """Return the mark of a running operation, if it has one."""
    error = load_error(operation.error)
    if error is None or error.code not in list(Reason):
        return None
    return Error(error.code, error.message.removesuffix(_STILL_RUNS))


def cancellation(operation: Claim | Stored) -> Settlement | None:
    """The ending of a running operation that is marked as cancelled."""
    if (found := marked(operation)) and found.code == Reason.CANCELLED:
        return cancelled(operation, found.message.removeprefix(_CANCELLED_BY))
    return None
