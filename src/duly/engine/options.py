"""The options of an operation, checked when it is declared."""

import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

from duly.engine.handler import Handler
from duly.model.dead_letter import DeadLetter
from duly.model.errors import DeclarationError
from duly.model.limit import Limit
from duly.model.retry import Retry
from duly.model.route import Route
from duly.model.time import Duration

if TYPE_CHECKING:
    from duly.engine.operation import Operation

_NAME = re.compile(r"\w[\w.:/-]{0,199}", re.ASCII)


class Options(TypedDict, total=False):
    """What `App.operation` takes beside the name."""

    deferred: bool
    route: str | None
    retry: Retry | None
    timeout: Duration
    queue: str
    priority: int
    authorize: Callable[..., Any] | None
    ephemeral: bool
    serial_by: Callable[[Any], object] | None
    limit: Limit | None
    on_dead_letter: "Operation[Any, Any] | None"


def check_name(name: object, what: str) -> str:
    """Return the name of a type or a queue."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DeclarationError(
            f"{what} must be 1 to 200 letters, digits and . _ - : /, such as "
            f'"invoice.issue"; got {repr(name)[:60]}'
        )
    return name


def check_options(options: Options, handler: Handler) -> None:
    """Refuse options that are unknown, or that cannot work with this handler."""
    known = Options.__optional_keys__
    if unknown := sorted(options.keys() - known):
        raise DeclarationError(
            f"{unknown[0]} is no option; the options are {', '.join(sorted(known))}"
        )
    if not isinstance(options.get("retry"), Retry | None):
        raise DeclarationError("retry must be duly.Retry(attempts=...), or None for one attempt")
    for flag in ("deferred", "ephemeral"):
        if not isinstance(options.get(flag, False), bool):
            raise DeclarationError(f"{flag} must be True or False")
    if options.get("ephemeral"):
        for name in ("deferred", "serial_by", "limit", "on_dead_letter"):
            if options.get(name):
                raise DeclarationError(f"an ephemeral operation only runs inline; leave out {name}")
    priority = options.get("priority", 0)
    if type(priority) is not int or not 0 <= priority <= 3:
        raise DeclarationError("priority must be 0, 1, 2 or 3, where 3 runs first")
    _check_waiting(options)
    if (follower := options.get("on_dead_letter")) is not None:
        if getattr(follower, "ephemeral", False):
            raise DeclarationError("on_dead_letter is deferred, so it cannot be ephemeral")
        takes = getattr(getattr(follower, "handler", None), "value_type", None)
        if takes not in (handler.value_type, DeadLetter):
            raise DeclarationError(
                "on_dead_letter must be an operation whose value is "
                f"{handler.value_type.__name__} or duly.DeadLetter"
            )


def _check_waiting(options: Options) -> None:
    key, limit = options.get("serial_by"), options.get("limit")
    if key is not None and (not callable(key) or inspect.iscoroutinefunction(key)):
        raise DeclarationError(
            "serial_by must be a plain function from value to key, such as lambda value: value.account"
        )
    if not isinstance(limit, Limit | None):
        raise DeclarationError("limit must be duly.Limit(running=..., per_second=...)")
    if (key or limit) and options.get("route") and not options.get("deferred"):
        raise DeclarationError(
            "its route would run it inline, where it cannot wait for serial_by or limit; "
            "add deferred=True, and let callers send Prefer: wait=N for the outcome"
        )


def read_route(text: str, handler: Handler) -> Route:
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
