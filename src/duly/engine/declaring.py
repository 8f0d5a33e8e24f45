"""The type of the `App.operation` decorator, from which an editor learns value and outcome."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar, overload

from pydantic import BaseModel

from duly.engine.context import Context
from duly.engine.operation import Operation

V = TypeVar("V", bound=BaseModel)
O = TypeVar("O", bound=BaseModel | None)  # noqa: E741
V_contra = TypeVar("V_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)


class _Handles(Protocol[V_contra, R_co]):
    def handle(self, value: V_contra, /) -> R_co: ...


class _HandlesInContext(Protocol[V_contra, R_co]):
    def handle(self, value: V_contra, ctx: Context, /) -> R_co: ...


class Declare(Protocol):
    """Takes a function or a class, with or without a context, `async` or not."""

    @overload
    def __call__(self, handler: Callable[[V], Coroutine[Any, Any, O]], /) -> Operation[V, O]: ...
    @overload
    def __call__(
        self, handler: Callable[[V, Context], Coroutine[Any, Any, O]], /
    ) -> Operation[V, O]: ...
    @overload
    def __call__(self, handler: Callable[[V], O], /) -> Operation[V, O]: ...
    @overload
    def __call__(self, handler: Callable[[V, Context], O], /) -> Operation[V, O]: ...
    @overload
    def __call__(
        self, handler: type[_Handles[V, Coroutine[Any, Any, O]]], /
    ) -> Operation[V, O]: ...
    @overload
    def __call__(
        self, handler: type[_HandlesInContext[V, Coroutine[Any, Any, O]]], /
    ) -> Operation[V, O]: ...
    @overload
    def __call__(self, handler: type[_Handles[V, O]], /) -> Operation[V, O]: ...
    @overload
    def __call__(self, handler: type[_HandlesInContext[V, O]], /) -> Operation[V, O]: ...
