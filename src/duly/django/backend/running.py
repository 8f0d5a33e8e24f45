"""The handlers that run Django's tasks, with their context and their signals."""

import contextlib
import inspect
import json
import os
import socket
import traceback
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, cast

from asgiref.sync import sync_to_async

from duly.django.backend import results
from duly.django.backend.api import TaskContext, TaskError, normalize_json, signals
from duly.django.backend.calls import AnyTask, Call, ReroutedCall, defined_at
from duly.django.backend.reading import read_result
from duly.engine.declare.context import Context
from duly.engine.execution.attempt import Attempt
from duly.engine.runtime.runtime import Runtime
from duly.engine.support.current import current_attempt
from duly.engine.support.sync import run_sync
from duly.model.errors import DulyError
from duly.model.journal import Record
from duly.model.retry import ONCE, Fail, Retry, after_error, decisive

_CANCELLED = "duly.Cancelled"


class BackendRunner:
    """Makes the handlers of one backend. `sender` is that of the signals."""

    def __init__(self, runtime: Runtime, sender: type, retry: Retry | None) -> None:
        self._runtime = runtime
        self._sender = sender
        self._retry = retry or ONCE

    def handler(self, task: AnyTask) -> Callable[..., Any]:
        """Return the handler of a task's own type."""

        def in_thread(value: Call, ctx: Context) -> Any:
            return self._run(defined_at(task.module_path) or task, value, ctx)

        async def on_loop(value: Call, ctx: Context) -> Any:
            return await self._run_async(defined_at(task.module_path) or task, value, ctx)

        chosen = on_loop if inspect.iscoroutinefunction(task.func) else in_thread
        for name in ("__module__", "__qualname__", "__doc__"):
            setattr(chosen, name, getattr(task.func, name))
        return chosen

    def rerouted(self, value: ReroutedCall, ctx: Context) -> Any:
        """Runs the Django tasks that `using()` sent to this queue or backend."""
        if (task := defined_at(value.task)) is None:
            raise LookupError(
                f"this worker has no task {value.task}; import its module from a tasks.py"
            )
        return self._run(task, value, ctx)

    def _run(self, defined: AnyTask, call: Call, ctx: Context) -> Any:
        result = _begun(defined, call, ctx, run_sync(self._past(ctx)) if ctx.attempt > 1 else ())
        signals.task_started.send_robust(self._sender, task_result=result)
        try:
            outcome = _storable(result.task.call(*_arguments(result), **result.kwargs))
        except BaseException as error:
            self._raised(result, error, ctx)
            raise
        self._returned(result, outcome, ctx)
        return outcome

    async def _run_async(self, defined: AnyTask, call: Call, ctx: Context) -> Any:
        """Receivers may use the ORM, so they get a thread."""
        result = _begun(defined, call, ctx, await self._past(ctx) if ctx.attempt > 1 else ())
        await sync_to_async(signals.task_started.send_robust)(self._sender, task_result=result)
        try:
            outcome = _storable(await result.task.acall(*_arguments(result), **result.kwargs))
        except BaseException as error:
            if not isinstance(error, GeneratorExit):  # its loop is gone
                await sync_to_async(self._raised)(result, error, ctx)
            raise
        await sync_to_async(self._returned)(result, outcome, ctx)
        return outcome

    async def _past(self, ctx: Context) -> list[Record]:
        journal = await (await self._runtime.store()).journal(ctx.operation_id)
        return [record for record in journal if (record.attempt or 0) < ctx.attempt]

    def _returned(self, result: results.AnyResult, outcome: object, ctx: Context) -> None:
        if ctx.cancelled:
            self._interrupted(result)
        else:
            self._finished(results.succeeded(result, outcome, datetime.now(UTC)))

    def _raised(self, result: results.AnyResult, error: BaseException, ctx: Context) -> None:
        """A task that will be retried has not finished."""
        if ctx.cancelled:
            self._interrupted(result)
            return
        attempt = current_attempt.get()
        assert attempt is not None
        cause = decisive(error, self._retry)
        if after_error(self._retry, cause, attempt.claim.failures, 0).state.terminal:
            found = TaskError(
                exception_class_path=f"{type(error).__module__}.{type(error).__qualname__}",
                traceback="".join(traceback.format_exception(error)),
            )
            self._finished(results.failed(result, [found], datetime.now(UTC)))

    def _interrupted(self, result: results.AnyResult) -> None:
        """A cancel ends a task, as does a timeout with no retry left. A shutdown does not."""
        interruption = cast(Attempt, current_attempt.get()).interruption
        ending = interruption.ending if interruption else None
        if ending is None:  # the store has moved on: it was cancelled, or the lease was lost
            with contextlib.suppress(DulyError):
                stored = run_sync(read_result(self._runtime, result.id))
                if (
                    stored.status == "FAILED"
                    and stored.errors[-1].exception_class_path == _CANCELLED
                ):
                    self._finished(stored)
        elif ending.state.terminal:
            error = json.loads(ending.error) if ending.error else {"code": "operation.cancelled"}
            self._finished(results.failed(result, [results.task_error(error)], datetime.now(UTC)))

    def _finished(self, result: results.AnyResult) -> None:
        """The work is done, so a receiver's error is only logged."""
        signals.task_finished.send_robust(self._sender, task_result=result)


def _begun(defined: AnyTask, call: Call, ctx: Context, past: Sequence[Record]) -> results.AnyResult:
    before = results.after(results.ready(call.task_for(defined), ctx.operation_id, call), past)
    worker = f"{socket.gethostname()}:{os.getpid()}"  # as the journal has it
    return results.started(before, worker, datetime.now(UTC))


def _arguments(result: results.AnyResult) -> list[Any]:
    context = [TaskContext(task_result=result)] if result.task.takes_context else []
    return [*context, *result.args]


def _storable(returned: object) -> Any:
    try:
        return normalize_json(returned)
    except (TypeError, ValueError) as error:  # a retry would only do the work again
        message = f"{type(error).__name__}: {error}; return what JSON can hold"
        raise Fail("outcome.invalid", message=message) from error
