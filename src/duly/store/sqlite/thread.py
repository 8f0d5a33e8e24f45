"""Runs a connection's work on a thread of its own, so that no commit blocks the event loop."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from duly.model.errors import StoreUnavailable
from duly.store.own_write import own_write
from duly.store.sqlite.connection import Connection

T = TypeVar("T")
_Call = tuple[Callable[[], Any], "asyncio.Future[Any]"]


class ConnectionThread:
    """Runs functions in order."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._queue: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopped = False

    def submit(self, function: Callable[[], T]) -> "asyncio.Future[T]":
        """Queue a function. It is dropped if its future is cancelled before it starts."""
        if self._stopped:
            raise StoreUnavailable("the store is closed; use the app inside `async with app`")
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="duly-sqlite", daemon=True)
            self._thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.put((function, future))
        return future

    async def close(self) -> None:
        """Finish the queued functions and close the connection."""
        if self._thread is not None and not self._stopped:
            closed = self.submit(self.connection.close)
            self.stop()
            await closed
        self._stopped = True

    def stop(self) -> None:
        """Let the thread end, without waiting."""
        self._stopped = True
        self._queue.put(None)

    def _serve(self) -> None:
        own_write.under_way = True
        while item := self._queue.get():
            _perform(*item)
            del item  # it refers to the store, which stops this thread when it is collected
        self.connection.close()


def _perform(function: Callable[[], Any], future: "asyncio.Future[Any]") -> None:
    if future.cancelled():
        return
    try:
        result, error = function(), None
    except Exception as raised:
        result, error = None, raised
    with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
        future.get_loop().call_soon_threadsafe(_resolve, future, result, error)


def _resolve(future: "asyncio.Future[Any]", result: object, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
