"""Holds other operations back for how an attempt ended: by a breaker, or by `RetryAfter(hold=True)`."""

import json
import logging

from duly.engine.declare.gates import limit_scope
from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.controls import Scope, SteeringChange, steer
from duly.engine.runtime.session import Session
from duly.model.errors import StoreError
from duly.model.options import Options
from duly.model.states import Event, State
from duly.model.time import SECOND
from duly.store.audit_log import AuditEntry
from duly.store.port import Claim, Settlement

log = logging.getLogger("duly.attempt")

_SUCCESSES = (State.COMPLETED, State.REJECTED, State.WAITING)  # a refusal is an answer too


def asks_to_hold(settlement: Settlement) -> bool:
    """Whether the handler raised `RetryAfter(hold=True)`. Quotes in an error's text are escaped."""
    return settlement.cause_data is not None and '"hold":' in settlement.cause_data


async def hold_others(
    session: Session, spec: OperationSpec, claim: Claim, ending: Settlement
) -> None:
    """Store what follows for other operations. If the store is away, the next attempt will."""
    gates, options, breaker = spec.gates, Options.load(claim.options), spec.gates.breaker
    own = Scope(spec.name)
    lane = Scope(options.fair_lane, spec.name, options.key) if options.fair_lane else None
    changes = []
    if asks_to_hold(ending):
        delay = round(json.loads(ending.cause_data or "")["hold"] * SECOND)
        shared = [Scope(limit_scope(spec.name, limit)) for limit in gates.named]
        for scope in shared or [lane if lane and gates.per_key else own]:
            changes.append(SteeringChange(scope, lambda it, now: it.held(now + delay)))
    failed = ending.cause is Event.ATTEMPT_FAILED
    counted = breaker and (failed or ending.state in _SUCCESSES) and (lane if breaker.by else own)
    if breaker and counted:
        changes.append(
            SteeringChange(counted, lambda it, now: it.after_attempt(failed, breaker, now))
        )
    try:
        before, after = (await steer(session, changes))[-1] if changes else (None, None)
        if counted and before and after and before.probe_every != after.probe_every:
            await _report(session, spec.name, counted, after.failures)
    except StoreError as error:
        log.warning("%s could not hold back its type: %s", spec.name, error)


async def _report(session: Session, name: str, scope: Scope, failures: int) -> None:
    about = {"type": name} | ({"key": scope.key} if scope.lane_type else {})
    what = " ".join(f"{word} {text!r}" for word, text in about.items())
    if failures:
        log.error("the breaker of %s has opened, after %d failed attempts in a row", what, failures)
    else:
        log.warning("the breaker of %s has closed, after an attempt that succeeded", what)
    action = "breaker.opened" if failures else "breaker.closed"
    reason = f"{failures} attempts failed in a row" if failures else "an attempt succeeded"
    await session.store.audit([AuditEntry(action, "breaker", None, about | {"reason": reason})])
