"""Finds what a pause or a limit is aimed at, and keeps a tenant's operator to its own key."""

from dataclasses import dataclass
from typing import Any

from duly.engine.commands.keys import SHOWN
from duly.engine.commands.survey import shown_key
from duly.engine.runtime.catalog import catalog
from duly.engine.runtime.controls import Scope
from duly.engine.runtime.runtime import Runtime
from duly.model.caller import Caller
from duly.model.declared import Bounds, DeclaredType
from duly.model.errors import DeclarationError, Forbidden, Misuse, NotFound, misnamed
from duly.model.limit import fair_lane, key_text
from duly.model.names import check_name
from duly.model.tags import HIDDEN
from duly.store.controls import named_scope, queue_scope
from duly.store.encrypted import require_label_key


@dataclass(frozen=True, slots=True)
class Target:
    """A type, a key of one, a queue, or a named `limit`. A `lane` stands for a key that is hidden."""

    type: str | None = None
    queue: str | None = None
    key: object = None
    limit: str | None = None
    lane: str | None = None


@dataclass(frozen=True, slots=True)
class FoundTarget:
    """A target's scope, its name in a sentence, and what the audit log says `about` it."""

    scope: Scope
    subject: str
    about: dict[str, Any]
    declared: DeclaredType
    bounds: Bounds  # the code's
    doubt: Exception | None  # why it cannot be steered, though what was stored can be undone


async def find_target(runtime: Runtime, target: Target, caller: Caller, wanted: str) -> FoundTarget:
    """Find a target within the caller's reach. `wanted` says what the command takes."""
    caller.require("operator")
    keyed = target.key is not None or target.lane is not None
    if sum(it is not None for it in (target.type, target.queue, target.limit)) != 1:
        raise Misuse(f"give {wanted}, and only one of them")
    if keyed and target.type is None:
        raise Misuse("a key belongs to a type, so give that type with it")
    if caller.tenant is not None and not keyed:
        raise _beyond(caller)
    types, store = await catalog(runtime), await runtime.store()
    doubt: Exception | None = None
    if target.queue is not None:
        name, queues = _name(target.queue, "a queue"), {it.queue for it in types.values()}
        if name not in queues:
            doubt = misnamed("queue", name, queues, "the queues are")
        scope, subject = Scope(queue_scope(name)), f"the queue {name}"
        return FoundTarget(scope, subject, {"queue": name}, DeclaredType(name), Bounds(), doubt)
    if target.limit is not None:
        name = _name(target.limit, "a limit")
        limits = {name: it for each in types.values() for name, it in each.named.items()}
        if name not in limits:
            doubt = misnamed("limit", name, limits, "the named limits are")
        scope, bounds = Scope(named_scope(name)), limits.get(name, Bounds())
        return FoundTarget(
            scope, f"the limit {name}", {"limit": name}, DeclaredType(""), bounds, doubt
        )
    name = _name(target.type, "a type")
    declared = types.get(name, DeclaredType(""))
    if name not in types and not await store.newest(name, None, 1):
        doubt = misnamed("type", name, types, "the types that workers have published are")
    if not keyed:
        return FoundTarget(Scope(name), name, {"type": name}, declared, declared.whole, doubt)
    if declared.key is None:
        doubt = doubt or Misuse(f"{name} has no keys; declare fair_by, or steer the whole type")
    scope = await _lane(runtime, name, declared, target, caller)
    about = {"type": name, "key": scope.key}
    return FoundTarget(
        scope, f"the key {scope.key} of {name}", about, declared, declared.per_key, doubt
    )


async def _lane(
    runtime: Runtime, name: str, declared: DeclaredType, target: Target, caller: Caller
) -> Scope:
    store, text = await runtime.store(), key_text(target.key)
    await require_label_key(store)
    lane = fair_lane(name, text, store.hash_key) if target.lane is None else target.lane
    if caller.tenant is not None:
        if declared.key != "tenant" or lane != fair_lane(name, caller.tenant, store.hash_key):
            raise _beyond(caller)
        text = caller.tenant
    elif target.lane is not None or declared.sensitive or declared.key is None:
        shown = await shown_key(store, name, lane) if lane.isalnum() and lane.isascii() else None
        if shown is None and target.lane is not None:
            raise NotFound(f"{name} has no work in this lane now; give its key instead")
        text = HIDDEN if shown is None else shown
    return Scope(lane, name, text[:SHOWN].encode(errors="replace").decode())


def _name(given: object, what: str) -> str:
    try:
        return check_name(given, f"the name of {what}")
    except DeclarationError as error:
        raise Misuse(str(error)) from None


def _beyond(caller: Caller) -> Forbidden:
    return Forbidden(
        f'an operator of a tenant steers only the key "{caller.tenant}" of a type that is keyed by '
        '"tenant"; for anything else, ask an operator that has no tenant'
    )
