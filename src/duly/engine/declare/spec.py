"""`OperationSpec`: a declared operation type, with its options checked and its defaults filled in."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from duly.engine.declare.followers import parameter_for, takes, takes_dead_letter
from duly.engine.declare.gates import Gates, read_gates
from duly.engine.declare.handler import Authorizer, HandlerSpec
from duly.engine.declare.signals import SignalSpec, read_signals
from duly.engine.support.meters import Meters, TypeMeter
from duly.model.codec import Codec
from duly.model.endings import Ended
from duly.model.errors import DeclarationError, Misuse
from duly.model.names import check_name
from duly.model.options import Follower, Options, Terms
from duly.model.retry import ONCE, Retry
from duly.model.route import Route
from duly.model.time import read_expiry, to_seconds

_PRIORITIES = "priority must be 0, 1, 2 or 3, where 3 runs first"


_OPTIONS = frozenset({
    "deferred", "route", "retry", "timeout", "queue", "priority", "authorize", "ephemeral",
    "serial_by", "fair_by", "limit", "breaker", "on_dead_letter", "isolate", "on_end", "expires",
    "tags",
})  # fmt: skip


@dataclass(frozen=True, slots=True, eq=False)
class OperationSpec:
    """All that the engine knows of an operation type. Users hold an `Operation` around it."""

    name: str
    module: str
    qualname: str
    description: str
    handler: HandlerSpec
    values: Codec[Any]
    outcomes: Codec[Any]
    meter: TypeMeter
    deferred: bool = False
    route: Route | None = None
    retry: Retry = field(default_factory=Retry)
    timeout: float = 3600
    queue: str = "default"
    priority: int = 0
    authorizer: Authorizer | None = None
    ephemeral: bool = False
    isolate: bool = False
    serial_by: Callable[[Any], object] | None = None
    tags: Callable[[Any], Mapping[str, object] | None] | None = None
    gates: Gates = field(default_factory=Gates)
    gated: bool = False  # whether each of its operations has a fair lane or a cost
    limited: bool = False
    on_dead_letter: "OperationSpec | None" = None
    signals: Mapping[str, SignalSpec] | None = None  # a workflow has these, if only none
    options: Options = field(default_factory=Options)  # what is stored with each operation
    terms: Terms = field(default_factory=Terms)  # made from those

    @property
    def waits_its_turn(self) -> bool:
        """Whether a key or a limit can hold it back."""
        return self.serial_by is not None or self.limited

    @property
    def ends_on_return(self) -> bool:
        """Whether an interrupted attempt must not end before its handler has, whatever the ending."""
        if self.signals is not None:  # a resume has no effect but its settlement
            return False
        return self.waits_its_turn or self.isolate or not self.handler.is_async


def make_spec(
    name: str, target: Any, handler: HandlerSpec, options: Mapping[str, Any], meters: Meters
) -> OperationSpec:
    """Check the options of a declaration, or refuse them with the fix."""
    given = dict(options)
    try:
        signals = _read_workflow(name, given) if handler.filename else None
        _check_options(given, handler)
        gates = read_gates(*(given.pop(it, None) for it in ("fair_by", "limit", "breaker")))
        given |= {"gates": gates, "limited": bool(gates.limits)}
        given["gated"] = gates.key_of is not None or gates.costed is not None
        if (hook := given.pop("authorize", None)) is not None:
            given["authorizer"] = Authorizer(hook, name, handler.value_type)
        if given.get("route") is not None:
            given["route"] = _read_route(given["route"], handler)
        if "timeout" in given:
            given["timeout"] = to_seconds(given["timeout"], "timeout", positive=True)
        if "retry" in given:
            given["retry"] = given["retry"] or ONCE
        stored = Options(_read_on_end(given.pop("on_end", None)), workflow=signals is not None)
        if expiry := read_expiry(given.pop("expires", None)):
            stored = stored.expiring(expiry)
        given |= {"options": stored, "terms": stored.terms(), "signals": signals}
        check_name(given.get("queue", "default"), "queue")
    except Misuse as error:
        raise DeclarationError(f'operation "{name}": {error}') from None
    values = Codec[Any](handler.value_type, f'the value of "{name}"')
    outcomes = Codec[Any](handler.outcome_type, f'the outcome of "{name}"')
    about = target.__module__, target.__qualname__, inspect.cleandoc(target.__doc__ or "")
    return OperationSpec(name, *about, handler, values, outcomes, meters.of(name), **given)


def check_priority(priority: int | None) -> int | None:
    """Return the priority of a type or of one call, if one was given."""
    if priority is not None and (type(priority) is not int or not 0 <= priority <= 3):
        raise Misuse(_PRIORITIES)
    return priority


def _check_options(options: Mapping[str, Any], handler: HandlerSpec) -> None:
    """Refuse options that are unknown, or that cannot work with this handler."""
    if unknown := sorted(options.keys() - _OPTIONS):
        raise DeclarationError(
            f"{unknown[0]} is no option; the options are {', '.join(sorted(_OPTIONS))}"
        )
    if not isinstance(options.get("retry"), Retry | None):
        raise DeclarationError("retry must be duly.Retry(attempts=...), or None for one attempt")
    for flag in ("deferred", "ephemeral", "isolate"):
        if not isinstance(options.get(flag, False), bool):
            raise DeclarationError(f"{flag} must be True or False")
    if options.get("ephemeral"):
        for name in (
            "deferred",
            "serial_by",
            "fair_by",
            "limit",
            "breaker",
            "on_dead_letter",
            "expires",
        ):
            if options.get(name):
                raise DeclarationError(f"an ephemeral operation only runs inline; leave out {name}")
    if check_priority(options.get("priority", 0)) is None:
        raise DeclarationError(_PRIORITIES)
    _check_waiting(options)
    _check_tags(options)
    for name in ("on_dead_letter", "on_end"):
        if getattr(options.get(name), "ephemeral", False):
            raise DeclarationError(f"{name} is deferred, so it cannot be ephemeral")
    if (follower := options.get("on_dead_letter")) is not None and not (
        isinstance(follower, OperationSpec) and takes_dead_letter(follower.handler, handler)
    ):
        raise DeclarationError(
            "on_dead_letter must be a task with the same parameters, or take a duly.DeadLetter"
            if handler.parameters
            else "on_dead_letter must be an operation whose value is "
            f"{handler.value_type.__name__} or duly.DeadLetter"
        )


def _read_workflow(name: str, options: dict[str, Any]) -> dict[str, SignalSpec]:
    """Take a workflow's signals out of its options, and refuse those that it cannot have."""
    for option in ("ephemeral", "isolate"):
        if options.get(option):
            raise DeclarationError(f"a workflow cannot have {option}; give that to its steps' work")
    if not options.setdefault("deferred", True):
        raise DeclarationError("a workflow is always deferred; callers may send Prefer: wait=N")
    if getattr(options.get("retry"), "on", (Exception,)) != (Exception,):
        raise DeclarationError(
            "a workflow is retried only for a bug in its code, so its retry takes no on=; "
            "raise duly.Fail or duly.Reject to end it"
        )
    return read_signals(name, options.pop("signals", {}))


def _read_on_end(follower: object) -> Follower | None:
    """Describe it in full, since a process without the code may be the one to defer it."""
    if follower is None:
        return None
    if not isinstance(follower, OperationSpec) or not takes(follower.handler, Ended):
        raise DeclarationError("on_end must be an operation or a task that takes a duly.Ended")
    if follower.serial_by or follower.gated or follower.tags:
        raise DeclarationError(
            "on_end cannot have serial_by, a key, a cost or tags=, since a process without the code "
            "may have to defer it; let it defer an operation that has"
        )
    parameter = parameter_for(follower.handler, Ended)
    return Follower(follower.name, follower.queue, follower.priority, follower.options, parameter)


def _check_tags(options: Mapping[str, Any]) -> None:
    if (tags := options.get("tags")) is None:
        return
    if not callable(tags) or inspect.iscoroutinefunction(tags):
        raise DeclarationError(
            "tags must be a plain function from value to mapping, "
            'such as lambda value: {"order": value.order}'
        )
    if options.get("ephemeral"):
        raise DeclarationError(
            "nothing of an ephemeral operation's value is stored; leave out tags"
        )


def _check_waiting(options: Mapping[str, Any]) -> None:
    key, limit = options.get("serial_by"), options.get("limit")
    if key is not None and (not callable(key) or inspect.iscoroutinefunction(key)):
        raise DeclarationError(
            "serial_by must be a plain function from value to key, such as lambda value: value.account"
        )
    if (key or limit) and options.get("route") and not options.get("deferred"):
        raise DeclarationError(
            "its route would run it inline, where it cannot wait for serial_by or limit; "
            "add deferred=True, and let callers send Prefer: wait=N for the outcome"
        )


def _read_route(text: str, handler: HandlerSpec) -> Route:
    """Return a route whose path binds only fields that the value has."""
    route = Route.parse(text)
    fields = handler.value_type.model_fields
    for parameter in route.parameters:
        if parameter not in fields:
            raise DeclarationError(
                f"route {text!r} binds {{{parameter}}}, but the fields of "
                f"{handler.value_type.__name__} are {', '.join(fields) or 'none'}"
            )
    return route
