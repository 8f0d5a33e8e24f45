"""Puts a test's function in the place of a handler for a while."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from duly.engine.declare.handler import HandlerSpec, calling_form
from duly.engine.declare.spec import OperationSpec
from duly.model.errors import Misuse


@contextmanager
def replacing(spec: OperationSpec, function: Callable[..., Any]) -> Iterator[None]:
    """It is never isolated, so that the test sees what the function records."""
    before = spec.handler, spec.isolate
    _set(spec, _handler_for(spec, function), False)
    try:
        yield
    finally:
        _set(spec, *before)


def _set(spec: OperationSpec, handler: HandlerSpec, isolate: bool) -> None:
    """The spec is changed in place, since its operation, followers and schedules all hold it."""
    object.__setattr__(spec, "handler", handler)
    object.__setattr__(spec, "isolate", isolate)


def _handler_for(spec: OperationSpec, function: Callable[..., Any]) -> HandlerSpec:
    real, wrong = spec.handler, f'what replaces "{spec.name}" must be a function'
    if not callable(function):
        raise Misuse(f"{wrong}; for a fixed outcome, use a lambda that returns it")
    if real.parameters:
        call, takes_context = real.parameters.calling(function), False
        if not _takes(function, *real.parameters.shape):
            raise Misuse(f"{wrong} that takes all of that task's parameters")
    else:
        call, takes_context = function, not _takes(function, 1)
        if takes_context and not _takes(function, 2):
            second = "ctx" if spec.signals is None else "flow"
            raise Misuse(f"{wrong} of (value) or of (value, {second})")
    if spec.signals is not None:
        return replace(real, call=_as_body(call), takes_context=takes_context)
    call, is_async = calling_form(function, call)
    return replace(real, call=call, is_async=is_async, takes_context=takes_context)


def _takes(function: Callable[..., Any], count: int, keywords: tuple[str, ...] = ()) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    except ValueError:  # a builtin with no signature
        pass
    return True


def _as_body(function: Callable[..., Any]) -> Callable[..., Any]:
    async def body(*arguments: object) -> Any:
        result = function(*arguments)
        return await result if inspect.isawaitable(result) else result

    return body
