"""The `_sync` twins: their coroutines run on one background loop, shared by all threads."""

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` costs twenty times as much
import asyncio
import atexit
import contextlib
import functools
import os
import queue
import signal
import sys
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from duly.engine.support.exits import own_loops
from duly.model.errors import Misuse
from duly.store.drivers import BlockingRunner
from duly.store.own_write import own_write

P = ParamSpec("P")
T = TypeVar("T")

_EXIT_SECONDS = 5
_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGALRM, signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2),
)
# A `def` handler's calls go to the loop of its attempt, which is where `ctx.resources` belong.
home_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("duly.loop", default=None)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    own_loops.add(loop)
    while True:
        # asyncio lets these escape from any task, such as one that an inline handler started.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


class _Background:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None

    def start(self) -> asyncio.AbstractEventLoop:
        with self.lock:
            if self.loop is None:
                self.loop = asyncio.new_event_loop()
                self.thread = threading.Thread(
                    target=_serve, args=[self.loop], name="duly-sync", daemon=True
                )
                self.thread.start()
            return self.loop


# A child of `fork` gets a loop of its own. The parent's stays referenced, so that collecting it
# does not close what the two processes share.
_backgrounds = [_Background()]
os.register_at_fork(after_in_child=lambda: _backgrounds.append(_Background()))
os.register_at_fork(after_in_child=lambda: home_loop.set(None))


@atexit.register
def _close_sessions() -> None:
    if loop := _backgrounds[-1].loop:
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(_wind_up(), loop).result(_EXIT_SECONDS)


async def _wind_up() -> None:
    """As `asyncio.run` ends: no generator can be closed while a task is inside it."""
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_EXIT_SECONDS / 2)
    await asyncio.get_running_loop().shutdown_asyncgens()


class _Mailbox:
    """Lets a coroutine use what is bound to the thread that waits for it, such as a connection."""

    def __init__(self) -> None:
        self.closed = False
        self.task: asyncio.Task[Any] | None = None
        self.thread = threading.current_thread()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )

    def begin(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.task = asyncio.create_task(coroutine)
        _mailboxes[self.task] = self
        self.task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[Any]) -> None:
        del _mailboxes[task]
        self._jobs.put(None)

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()

    async def call(self, job: Callable[[], T]) -> T:
        if self.closed:
            raise asyncio.CancelledError
        answer: Future[T] = Future()
        self._jobs.put((job, answer))
        return await asyncio.wrap_future(answer)

    def serve(self) -> Any:
        """Run jobs until the task has ended, and return its result."""
        while item := self._jobs.get():
            job, answer = item
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(job())
                except Exception as error:
                    answer.set_exception(error)
        assert self.task is not None
        if self.task.cancelled():
            raise CancelledError
        return self.task.result()


# By task and not by context, which the handler of an inline operation would inherit.
_mailboxes: dict[asyncio.Task[Any] | None, _Mailbox] = {}


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Block this thread until the coroutine has run. It sees this thread's context variables."""
    if own_write.under_way:
        coroutine.close()
        own_write.refuse_amid()
    if sys.is_finalizing():  # the background loop's thread will never run again
        coroutine.close()
        raise Misuse(
            "a _sync method was called while Python exits, as from __del__; call it sooner"
        )
    loop = home_loop.get()
    if loop is None or not loop.is_running():
        loop = _backgrounds[-1].start()
    if asyncio._get_running_loop() is loop:
        coroutine.close()
        raise Misuse("a _sync method was called from async code; await the plain method instead")
    mailbox = _Mailbox()
    try:
        loop.call_soon_threadsafe(mailbox.begin, coroutine)
        result: T = mailbox.serve()
    except BaseException:  # such as Ctrl-C
        mailbox.closed = True
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(mailbox.cancel)
        raise
    mailbox.closed = True
    return result


def begin_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """As `run_sync`, but the coroutine runs on this thread until it awaits `to_loop`, if ever."""
    if asyncio._get_running_loop() is None and home_loop.get() is None and not _has_handlers():
        try:
            coroutine.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
    return run_sync(coroutine)


@types.coroutine
def to_loop() -> Generator[None, None, None]:
    """Under `begin_sync`, go on in a task of the background loop. On a loop, do nothing."""
    if asyncio._get_running_loop() is None:
        yield


def background_loop() -> asyncio.AbstractEventLoop | None:
    """The loop that `to_loop` leads to, once it has started."""
    return _backgrounds[-1].loop


def _has_handlers() -> bool:
    """Whether a signal's handler could run amid this thread's write, and then wait for it."""
    return threading.current_thread() is threading.main_thread() and any(
        callable(handler) and handler is not signal.default_int_handler
        for handler in map(_signal.getsignal, _SIGNALS)
    )


def calling_thread() -> BlockingRunner | None:
    """If a thread waits in `run_sync` for the running task, the way to run jobs on that thread."""
    mailbox = _mailboxes.get(asyncio.current_task())
    return None if mailbox is None else mailbox.call


def waiting_thread() -> threading.Thread | None:
    """The thread that waits in `run_sync` for the running task, if one does."""
    mailbox = _mailboxes.get(asyncio.current_task())
    return None if mailbox is None else mailbox.thread


def twin(
    method: Callable[P, Coroutine[Any, Any, T]],
    run: Callable[[Coroutine[Any, Any, Any]], Any] = run_sync,
) -> Callable[P, T]:
    """Make the blocking twin of a coroutine method."""

    @functools.wraps(method)
    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        result: T = run(method(*args, **kwargs))
        return result

    blocking.__name__ += "_sync"
    blocking.__qualname__ += "_sync"
    return blocking
