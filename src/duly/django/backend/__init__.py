"""`Backend`: runs the tasks of `django.tasks` as operations of `duly.django.app`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from duly.django.backend import results
from duly.django.backend.api import (
    BaseTaskBackend,
    InvalidTask,
    Task,
    TaskResult,
    TaskResultDoesNotExist,
    normalize_json,
    signals,
)
from duly.django.backend.calls import (
    REROUTED,
    AnyTask,
    Call,
    ReroutedCall,
    by_name,
    definition_of,
    rank,
)
from duly.django.backend.reading import read_result
from duly.django.backend.running import BackendRunner
from duly.django.project import app
from duly.engine.app import runtime_of
from duly.engine.operation import Operation
from duly.engine.support.sync import run_sync
from duly.model.errors import DeclarationError, NotFound

P = ParamSpec("P")
R = TypeVar("R")

_OPTIONS = ("retry", "timeout")
# Django makes a backend for each thread, and the types are the process's.
_types: dict[str, Operation[Any, Any]] = {}
_declaring = threading.Lock()


class Backend(BaseTaskBackend):
    """A backend for Django's `TASKS` setting. Each task is a type, named `module.function`.

    Its `OPTIONS` are `retry`, which is one attempt by default, and `timeout`.
    """

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        if unknown := sorted(self.options.keys() - _OPTIONS):
            raise ImproperlyConfigured(
                f'TASKS["{alias}"] has no option "{unknown[0]}"; its OPTIONS are retry and timeout'
            )
        self._runner = BackendRunner(runtime_of(app), type(self), self.options.get("retry"))
        try:
            for queue in self.queues or ["default"]:
                self._declare(self._rerouted(queue), self._runner.rerouted, queue)
        except DeclarationError as error:
            raise ImproperlyConfigured(f'TASKS["{alias}"]: {error}') from None

    def validate_task(self, task: AnyTask) -> None:
        """Django calls this for each task and each copy of one, so this is where its type is declared."""
        super().validate_task(task)
        defined = definition_of(task)
        if defined.backend != self.alias or defined.module_path in _types:
            return
        name, queue = defined.module_path, defined.queue_name
        try:
            self._declare(name, self._runner.handler(defined), queue, rank(defined.priority))
            self._declare(self._rerouted(queue), self._runner.rerouted, queue)
        except DeclarationError as error:
            raise InvalidTask(str(error)) from None

    def enqueue(
        self, task: "Task[P, R]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "TaskResult[P, R]":
        """Store the call. Inside `atomic()`, it exists only if that commits."""
        self.validate_task(task)
        args, kwargs = cast(list[Any], normalize_json([args, kwargs]))
        call = Call(
            args=by_name(task, args),
            kwargs=dict(kwargs),
            priority=task.priority,
            run_after=task.run_after,
        )
        name, defined, queue = task.module_path, definition_of(task), task.queue_name
        if (defined.backend, defined.queue_name) != (self.alias, queue):
            # A queue belongs to a type, so each queue has one for the calls of other queues' tasks.
            call = ReroutedCall(**vars(call), task=name, backend=self.alias, queue=queue)
            name = self._rerouted(queue)
            if name not in _types:
                raise InvalidTask(
                    f'no worker would know the queue "{queue}"; list it in QUEUES of TASKS["{self.alias}"]'
                )
        at = task.run_after
        if at is not None and timezone.is_naive(at):
            at = timezone.make_aware(at, timezone.get_default_timezone())
        handle = _types[name].defer_sync(call, at=at, priority=rank(task.priority))
        result = results.ready(task, handle.id, call)
        # It is stored, and an error from here would have the caller enqueue it again.
        signals.task_enqueued.send_robust(type(self), task_result=result)
        return cast("TaskResult[P, R]", result)

    def get_result(self, result_id: str) -> results.AnyResult:
        """Return where a task stands. Raises `TaskResultDoesNotExist`, also once it is purged."""
        try:
            return run_sync(read_result(runtime_of(app), result_id))
        except NotFound as error:
            raise TaskResultDoesNotExist(str(error)) from None

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        """Django's system check."""
        if apps.is_installed("duly.django"):
            return []
        return [
            checks.Error(
                f'TASKS["{self.alias}"] uses Duly, which is not an installed app.',
                hint='Add "duly.django" to INSTALLED_APPS.',
                id="duly.E100",
            )
        ]

    def _rerouted(self, queue: str) -> str:
        return f"{REROUTED}{self.alias}:{queue}"

    def _declare(
        self, name: str, handler: Callable[..., Any], queue: str, priority: int = 0
    ) -> None:
        with _declaring:
            if name not in _types:
                options: dict[str, Any] = {"retry": None, **self.options}
                declare = app.operation(name, queue=queue, priority=priority, **options)
                _types[name] = declare(handler)
