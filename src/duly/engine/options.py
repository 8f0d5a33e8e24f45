"""The options of `App.operation`, `App.task` and `App.workflow`, for type checkers."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol, TypeAlias, TypedDict, overload

from pydantic import BaseModel

from duly.engine.declare.signals import Signal
from duly.engine.operation import Handler, O, Operation, V
from duly.engine.task import Task
from duly.engine.workflow.flow import Flow
from duly.model.limit import Breaker, KeyOf, Limit
from duly.model.retry import Retry
from duly.model.time import Duration

# Whatever a decorator of `App` has declared.
Declared: TypeAlias = Operation[Any, Any] | Task[..., Any, Any] | type[Handler[Any, Any]]


class OperationOptions(TypedDict, total=False):
    """What a declaration takes beside the name."""

    deferred: bool
    route: str | None
    retry: Retry | None
    timeout: Duration
    queue: str
    priority: int
    authorize: Callable[..., Any] | None
    ephemeral: bool
    isolate: bool
    serial_by: Callable[[Any], object] | None
    fair_by: KeyOf | None
    limit: Limit | Sequence[Limit] | None
    breaker: Breaker | None
    on_dead_letter: Declared | None
    on_end: Declared | None
    expires: Duration | datetime | None
    tags: Callable[[Any], Mapping[str, object] | None] | None


class WorkflowOptions(OperationOptions, total=False):
    """What `App.workflow` takes beside the name."""

    signals: Mapping[str, type[BaseModel] | Signal]


class DeclareWorkflow(Protocol):
    """The decorator of `App.workflow`, typed so that an editor learns the value and the outcome."""

    @overload
    def __call__(self, body: Callable[[V, Flow], Coroutine[Any, Any, O]], /) -> Operation[V, O]: ...
    @overload
    def __call__(self, body: Callable[[V], Coroutine[Any, Any, O]], /) -> Operation[V, O]: ...
