"""Pauses and resumes work, and overrides its limits. None of it needs the app's code."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from duly.engine.commands.targets import FoundTarget, Target, find_target
from duly.engine.runtime.controls import Scope, SteeringChange, steer
from duly.engine.runtime.runtime import Runtime
from duly.model.caller import Caller
from duly.model.errors import DeclarationError, Forbidden, Misuse
from duly.model.limit import Limit, rate_of
from duly.model.steering import Override, Pause, Steering
from duly.model.time import NEVER, SECOND, Duration, due_time, rfc3339, to_datetime, to_seconds
from duly.store.audit_log import AuditEntry
from duly.store.controls import budget_scope, named_scope

MAX_REASON = 500


@dataclass(frozen=True, slots=True)
class Steered:
    """What a command was about, whether that `changed`, and when a pause ends."""

    subject: str
    changed: bool
    until: datetime | None = None


async def pause(
    runtime: Runtime,
    target: Target,
    caller: Caller,
    reason: str = "",
    until: Duration | datetime | None = None,
) -> Steered:
    """Start nothing more of a type, a key or a queue. A second pause takes the place of the first."""
    _check_reason(reason)
    length, end = _read_end(until)
    found = await find_target(runtime, target, caller, "a type or a queue")
    if found.doubt:
        raise found.doubt
    if end is not None and end <= await (await runtime.store()).now():
        raise Misuse("the end of this pause has passed; give a later one, or none")

    def make(it: Steering, now: int) -> Steering:
        ends = end or (now + length if length else NEVER)
        return replace(it, pause=Pause(ends, caller.id, now, reason, caller.tenant is not None))

    after, _ = await _apply(runtime, caller, [SteeringChange(found.scope, make)])
    assert after.pause is not None
    ends = None if after.pause.until == NEVER else to_datetime(after.pause.until)
    await _audit(runtime, "work.paused", caller, found, reason, until=ends and rfc3339(ends))
    return Steered(found.subject, True, ends)


async def resume(runtime: Runtime, target: Target, caller: Caller, reason: str = "") -> Steered:
    """End a pause and a hold, and close a breaker. A type's holds include those on its named limits."""
    _check_reason(reason)
    found = await find_target(runtime, target, caller, "a type or a queue")
    shared = () if found.scope.lane_type else found.declared.named
    changes = [
        SteeringChange(scope, lambda it, _: replace(it.released(), pause=None))
        for scope in (found.scope, *(Scope(named_scope(name)) for name in shared))
    ]
    return await _undo(runtime, "work.resumed", caller, found, reason, changes)


async def set_limit(
    runtime: Runtime,
    target: Target,
    caller: Caller,
    reason: str = "",
    running: int | None = None,
    per_second: float | None = None,
    per_minute: int | None = None,
) -> Steered:
    """Put numbers in place of the code's. Those that are not given stay as they are."""
    _check_reason(reason)
    try:
        Limit(running, per_second, per_minute=per_minute)
    except DeclarationError as error:
        raise Misuse(str(error)) from None
    found = await find_target(runtime, target, caller, "a type or the name of a limit")
    if found.doubt:
        raise found.doubt
    given = {"running": running, "per_second": per_second, "per_minute": per_minute}
    numbers = {name: it for name, it in given.items() if it is not None}
    gate, budget = _split(found, numbers, caller)

    def setting(numbers: Mapping[str, Any]) -> Callable[[Steering, int], Steering]:
        def make(it: Steering, now: int) -> Steering:
            who = {"by": caller.id, "at": now, "reason": reason, "own": caller.tenant is not None}
            return replace(it, override=replace(it.override or Override("", 0), **who, **numbers))

        return make

    changes = [SteeringChange(found.scope, setting(gate))] if gate else []
    if budget is not None:
        changes.append(SteeringChange(_budget_of(found, target), setting({"budget": budget})))
    await _apply(runtime, caller, changes)
    await _audit(runtime, "limit.set", caller, found, reason, **numbers)
    return Steered(found.subject, True)


async def reset_limit(
    runtime: Runtime, target: Target, caller: Caller, reason: str = ""
) -> Steered:
    """Go back to the code's limits."""
    _check_reason(reason)
    found = await find_target(runtime, target, caller, "a type or the name of a limit")
    scopes = dict.fromkeys((found.scope, _budget_of(found, target)))
    changes = [SteeringChange(scope, lambda it, _: replace(it, override=None)) for scope in scopes]
    return await _undo(runtime, "limit.reset", caller, found, reason, changes)


def _split(
    found: FoundTarget, numbers: Mapping[str, float], caller: Caller
) -> tuple[dict[str, float], int | None]:
    """Tell a gate's numbers from a budget. A key has no budget, so its `per_minute` is a pace."""
    gate, bounds = dict(numbers), found.bounds
    if found.scope.lane_type:
        if rate := rate_of(gate.get("per_second"), gate.pop("per_minute", None)):
            gate["per_second"] = rate
        if caller.tenant is not None and bounds.exceeded_by(gate.get("running"), rate):
            raise Forbidden("a tenant's operator may only lower the limit that the code gives it")
        return gate, None
    budget = gate.pop(bounds.budgeted or "", None)
    if "per_minute" in gate:
        raise Misuse(
            f"{found.subject} declares no per_minute to override; give per_second, which may be a "
            "fraction, or the name of a limit that has one"
        )
    if budget is not None and budget < 1:
        raise Misuse(f"the per_second of {found.subject} is a budget, so it must be 1 or more")
    return gate, None if budget is None else int(budget)


def _budget_of(found: FoundTarget, target: Target) -> Scope:
    whole_type = target.type and not found.scope.lane_type
    return Scope(budget_scope(found.scope.name)) if whole_type else found.scope


async def _apply(
    runtime: Runtime, caller: Caller, changes: Sequence[SteeringChange]
) -> tuple[Steering, bool]:
    """Return the first scope's steering, and whether any has changed."""
    refused = False

    def guarded(change: SteeringChange) -> SteeringChange:
        def make(it: Steering, now: int) -> Steering:
            nonlocal refused
            new = change.make(it, now)
            pairs = (it.pause, new.pause), (it.override, new.override)
            refused = any(old and old != wanted and not old.own for old, wanted in pairs)
            return it if refused else new

        return change if caller.tenant is None else SteeringChange(change.scope, make)

    results = await steer(await runtime.session(), [guarded(each) for each in changes])
    if refused:
        raise Forbidden("an operator that has no tenant set this, so ask one to change it")
    return results[0][1], any(replace(old, key=new.key) != new for old, new in results)


async def _undo(
    runtime: Runtime,
    action: str,
    caller: Caller,
    found: FoundTarget,
    reason: str,
    changes: Sequence[SteeringChange],
) -> Steered:
    _, changed = await _apply(runtime, caller, changes)
    if changed:
        await _audit(runtime, action, caller, found, reason)
    elif found.doubt:
        raise found.doubt
    return Steered(found.subject, changed)


async def _audit(
    runtime: Runtime, action: str, caller: Caller, found: FoundTarget, reason: str, **more: object
) -> None:
    data = found.about | more | {"reason": reason or None, "tenant": caller.tenant}
    entry = AuditEntry(action, caller.id, None, {k: v for k, v in data.items() if v is not None})
    await (await runtime.store()).audit([entry])


def _check_reason(reason: object) -> None:
    if not isinstance(reason, str) or len(reason) > MAX_REASON or not reason.isprintable():
        raise Misuse(f"reason must be one line of text, of at most {MAX_REASON} characters")


def _read_end(until: Duration | datetime | None) -> tuple[int | None, int | None]:
    """Return a pause's length, or else its end."""
    if until is None:
        return None, None
    if isinstance(until, datetime):
        return None, due_time(None, until, ("", "until"))[1]
    return math.ceil(to_seconds(until, "the length of a pause", positive=True) * SECOND), None
