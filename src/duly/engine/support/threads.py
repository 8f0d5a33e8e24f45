"""Threads for `def` handlers.

The standard executor joins its threads at exit, so one handler that never returns would keep the
process alive for ever. These are daemons, and there are as many as there are handlers running.
"""

import asyncio
import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from duly.engine.support.current import current_attempt

T = TypeVar("T")

_IDLE_SECONDS = 60


class _Pool:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle: list[
            bool
        ] = []  # one for each idle thread: atomic, and cheaper than a semaphore

    def run(self, job: Callable[[], None]) -> None:
        """Start a job that raises nothing on an idle thread, or a new one."""
        if not self._take_idle():
            threading.Thread(target=self._serve, name="duly-handler", daemon=True).start()
        self.jobs.put(job)

    def _take_idle(self) -> bool:
        try:
            return self._idle.pop()
        except IndexError:
            return False

    def _serve(self) -> None:
        while True:
            try:
                job = self.jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._take_idle():
                    return
                continue
            job()
            del job
            self._idle.append(True)


_pools = [_Pool()]
os.register_at_fork(after_in_child=lambda: _pools.append(_Pool()))


def run_in_thread(job: Callable[[], T]) -> "Future[T]":
    """Start a job on an idle thread, or a new one."""
    future: Future[T] = Future()
    _pools[-1].run(partial(_fulfil, future, job))
    return future


def _fulfil(future: "Future[T]", job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


class ThreadCall:
    """A handler's stay on a thread. Cancelling `returned` only stops the waiting for it."""

    __slots__ = ("_callback", "_done", "returned")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.returned: asyncio.Future[None] = loop.create_future()
        self._done = False
        self._callback: Callable[[ThreadCall], object] | None = None

    def done(self) -> bool:
        """Whether the handler has returned. From any thread."""
        return self._done

    def add_done_callback(self, callback: Callable[["ThreadCall"], object]) -> None:
        """Set the one function to call when it has. On the loop."""
        if self._done:
            callback(self)
        else:
            self._callback = callback


class Calls:
    """Runs a loop's `def` handlers, and wakes the loop once for all that return meanwhile."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._returned: deque[ThreadCall] = deque()
        self._woken = False

    def start(self, handler: Callable[[T], None], value: T) -> ThreadCall:
        """Call a function that raises nothing, in a copy of the current context."""
        call = ThreadCall(self._loop)
        _pools[-1].run(partial(self._run, call, copy_context(), handler, value))
        return call

    def _run(
        self, call: ThreadCall, context: Context, handler: Callable[[T], None], value: T
    ) -> None:
        try:
            context.run(handler, value)
        finally:
            call._done = True
            self._returned.append(call)
            if not self._woken:
                self._woken = True
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._tell)

    def _tell(self) -> None:
        self._woken = False  # first, so that a call that the loop below misses wakes it again
        while self._returned:
            call = self._returned.popleft()
            if not call.returned.done():
                call.returned.set_result(None)
            if call._callback:
                call._callback(call)
                call._callback = None


class LoopExecutor(ThreadPoolExecutor):
    """A loop's default executor that tells each attempt which threads work for it.

    So `asyncio.to_thread` keeps an attempt's lease as a `def` handler does, and what
    `run_in_executor` defers has the attempt's caller.
    """

    def submit(self, job: Callable[..., T], /, *arguments: Any, **options: Any) -> "Future[T]":
        """Start a job in the context of whoever asks."""
        if (attempt := current_attempt.get()) is None:
            return super().submit(job, *arguments, **options)
        future = super().submit(copy_context().run, partial(job, *arguments, **options))
        attempt.borrow(future)
        return future
