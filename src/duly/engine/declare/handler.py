"""Reads the signatures of a handler and of its `authorize` hook, and refuses a wrong one with the fix."""

import asyncio
import contextlib
import contextvars
import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from duly.engine.declare.context import Context
from duly.engine.declare.parameters import Parameters
from duly.engine.support.current import current_attempt
from duly.engine.support.sync import calling_thread, home_loop
from duly.engine.support.threads import run_in_thread
from duly.model.caller import ANONYMOUS, Caller
from duly.model.errors import DeclarationError, Forbidden

_EXAMPLE = "(value: MyValue, ctx: duly.Context) -> MyOutcome"
_FLOW_EXAMPLE = "(value: MyValue, flow: duly.Flow) -> MyOutcome"


@dataclass(frozen=True, slots=True)
class HandlerSpec:
    """A user's function or class, in one calling form."""

    call: Callable[..., Any]
    is_async: bool
    takes_context: bool
    value_type: type[BaseModel]
    outcome_type: Any
    parameters: Parameters | None = None  # of a task
    filename: str = ""  # of a workflow


class FlowBase:
    """What a declaration knows of `duly.Flow`."""

    __slots__ = ()


def read_handler(name: str, target: Any, second: type = Context) -> HandlerSpec:
    """Check a function, or a class with `handle()`, that is declared as the operation `name`."""
    wrong = partial(_wrong, name)
    kind, example = ("Context", _EXAMPLE) if second is Context else ("Flow", _FLOW_EXAMPLE)
    is_class = isinstance(target, type)
    function = getattr(target, "handle", None) if is_class else target
    if not inspect.isroutine(function):
        raise wrong(f"must be a function {_EXAMPLE}, or a class with such a method named handle")
    parameters = list(inspect.signature(function).parameters.values())
    if is_class:
        if not _binds(target):
            raise wrong(
                "is built anew for each attempt, with no arguments; use ctx.resources instead"
            )
        if inspect.isfunction(inspect.getattr_static(target, "handle")):
            del parameters[:1]
    if not 1 <= len(parameters) <= 2 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise wrong(f"must take the value and, if it likes, the {kind.lower()}: {example}")
    hints = _read_hints(name, function)
    value_type = _unmarked(hints.get(parameters[0].name))
    if not _is_model(value_type):
        raise wrong(f"must annotate `{parameters[0].name}` with a pydantic model: {example}")
    given = _unmarked(hints.get(parameters[1].name, second)) if parameters[1:] else second
    if not (isinstance(given, type) and issubclass(given, second)):
        raise wrong(f"must annotate `{parameters[1].name}` as duly.{kind}; data goes in the value")
    if "return" not in hints:
        raise wrong("must annotate its return with the type of its outcome, or with `-> None`")
    outcome = _read_outcome(name, hints["return"])

    call = (lambda *arguments: target().handle(*arguments)) if is_class else target
    call, is_async = calling_form(function, call)
    return HandlerSpec(call, is_async, len(parameters) == 2, value_type, outcome)


def read_workflow(name: str, function: Any) -> HandlerSpec:
    """Check a function that is declared as the workflow `name`."""
    if not inspect.isroutine(function) or not inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise _wrong(name, f"must be an `async def` of {_FLOW_EXAMPLE}")
    filename = inspect.unwrap(function).__code__.co_filename
    return replace(read_handler(name, function, FlowBase), is_async=True, filename=filename)


def read_task(name: str, function: Any) -> HandlerSpec:
    """Check a function that is declared as the task `name`, and make its value model."""
    if not inspect.isroutine(function):
        raise _wrong(name, "must be a function; declare a class with @app.operation")
    hints = _read_hints(name, function)
    outcome = _read_outcome(name, hints.pop("return", Any))
    for parameter, hint in hints.items():
        if hint is Context:
            raise _wrong(name, f"cannot take `{parameter}`; call duly.context() inside it instead")
        _check_storable(name, f"`{parameter}`", hint)
    parameters = Parameters(name, function, hints)
    call, is_async = calling_form(function, parameters.call)
    return HandlerSpec(call, is_async, False, parameters.model, outcome, parameters)


def _wrong(name: str, problem: str) -> DeclarationError:
    return DeclarationError(f'the handler of "{name}" {problem}')


def _read_hints(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise _wrong(name, "is a generator; return the outcome instead of yielding it")
    try:
        return typing.get_type_hints(function, localns=_declaring_scope(), include_extras=True)
    except NameError as error:
        problem = f"has an annotation that cannot be read ({error}); define that first"
        raise _wrong(name, problem) from None


def _read_outcome(name: str, hint: Any) -> Any:
    if hint in (typing.NoReturn, typing.Never):
        hint = type(None)
    if hint is not type(None) and not _is_model(hint):
        _check_storable(name, "its return", hint)
    return hint


def _check_storable(name: str, what: str, hint: Any) -> None:
    with contextlib.suppress(PydanticUserError, TypeError):
        if hint is not BaseModel:  # which has no fields, and would drop everything
            TypeAdapter(hint)
            return
    raise _wrong(
        name,
        f"annotates {what} with {inspect.formatannotation(hint)}, which pydantic cannot store; "
        "use plain data, a dataclass or a model, or pass an ID",
    )


def _unmarked(hint: Any) -> Any:
    return typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Annotated else hint


def _is_model(annotation: object) -> typing.TypeGuard[type[BaseModel]]:
    return (
        isinstance(annotation, type)
        and issubclass(annotation, BaseModel)
        and annotation is not BaseModel
    )


def _binds(target: type) -> bool:
    try:
        inspect.signature(target).bind()
    except TypeError:
        return False
    return True


def _declaring_scope() -> dict[str, Any]:
    """The names where the decorator was applied, for string annotations of local models."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("duly.engine."):
        frame = frame.f_back
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


class Authorizer:
    """Only `True` allows, so a hook that forgets to return refuses."""

    def __init__(self, hook: Callable[..., Any], name: str, value_type: type) -> None:
        try:
            parameters = list(inspect.signature(hook).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        parameters = [p for p in parameters if p.default is p.empty]
        if not 1 <= len(parameters) <= 2 or any(
            p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters
        ):
            raise DeclarationError(
                "authorize must be a function of (caller, value), or of (caller)"
            )
        if parameters[0].name == "value" or parameters[0].annotation is value_type:
            raise DeclarationError("authorize takes the caller first: (caller, value)")
        self._hook = hook
        self._arguments = len(parameters)
        self._name = name

    async def check(self, caller: Caller, values: Sequence[object]) -> None:
        """Raise `Forbidden` unless the caller may ask for every value."""
        if not await ask(self._hook, [(caller, value)[: self._arguments] for value in values]):
            anonymous = caller.owner == ANONYMOUS.owner
            remedy = "authenticate first" if anonymous else "ask its operator for access"
            raise Forbidden(f'this caller may not ask for "{self._name}"; {remedy}', anonymous)


async def ask(hook: Callable[..., Any], questions: Sequence[Sequence[object]]) -> bool:
    """Whether an `authorize` hook says `True` to each list of arguments. A `def` gets a thread."""

    def ask_all() -> list[Any]:
        return [hook(*arguments) for arguments in questions]

    if inspect.iscoroutinefunction(hook):
        return all([await hook(*arguments) is True for arguments in questions])
    if call := calling_thread():  # where the caller's own connection lives
        answers = await call(ask_all)
    else:
        context = contextvars.copy_context()
        answers = await asyncio.wrap_future(run_in_thread(lambda: context.run(ask_all)))
    return all([(await it if inspect.isawaitable(it) else it) is True for it in answers])


def calling_form(
    function: Callable[..., Any], call: Callable[..., Any]
) -> tuple[Callable[..., Any], bool]:
    """Return what to call in place of `call`, which leads to `function`, and whether to await it."""
    if inspect.iscoroutinefunction(function):
        return call, True
    if not inspect.iscoroutinefunction(inspect.unwrap(function, stop=inspect.iscoroutinefunction)):
        return call, False

    async def awaited(*arguments: object) -> Any:
        """The wrapper gets a thread, since it may block, or finish the body with `asyncio.run`."""
        context = contextvars.copy_context()
        context.run(home_loop.set, asyncio.get_running_loop())
        thread = run_in_thread(lambda: context.run(call, *arguments))
        if attempt := current_attempt.get():
            attempt.borrow(thread)
        result = await asyncio.wrap_future(thread)
        return await result if inspect.isawaitable(result) else result

    return awaited, True
