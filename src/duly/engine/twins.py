"""The `_sync` twins: each runs its coroutine on one background loop, shared by all threads."""

import asyncio
import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from duly.model.errors import Misuse

P = ParamSpec("P")
T = TypeVar("T")

_EXIT_SECONDS = 5
# A `def` handler's calls go to the loop of its attempt, which is where `ctx.resources` belong.
home_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("duly.loop", default=None)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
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
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(_EXIT_SECONDS)


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Block this thread until the coroutine has run. It sees this thread's context variables."""
    loop = home_loop.get()
    if loop is None or not loop.is_running():
        loop = _backgrounds[-1].start()
    if asyncio._get_running_loop() is loop:
        coroutine.close()
        raise Misuse("a _sync method was called from async code; await the plain method instead")
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def twin(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Make the blocking twin of a coroutine method."""

    @functools.wraps(method)
    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_sync(method(*args, **kwargs))

    blocking.__name__ += "_sync"
    blocking.__qualname__ += "_sync"
    return blocking
