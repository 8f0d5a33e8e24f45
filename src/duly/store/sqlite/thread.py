"""Runs a connection's work on a thread of its own, so that no commit blocks the event loop."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from duly.model.errors import StoreError, StoreUnavailable
from duly.store.sql.script import fetch
from duly.store.sqlite.connection import Connection

T = TypeVar("T")
_Job = tuple[Callable[[], Any], "asyncio.Future[Any]"]

# SQLite has no notifications, so a watched connection asks whether anyone else has committed:
# often while that keeps happening, and otherwise seldom enough for an idle worker to cost nothing.
_WATCH_LIVELY = 0.004
_WATCH_IDLE = 0.025
_LIVELY_FOR = 2.0


class ConnectionThread:
    """Runs jobs in order. While `on_change` is set, it reports other connections' commits."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.on_change: Callable[[], object] | None = None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._version: int | None = None
        self._changed_at = self._look_at = 0.0

    def submit(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """Queue a job. It is dropped if its future is cancelled before it starts."""
        if self._stopped:
            raise StoreUnavailable("the store is closed; use the app inside `async with app`")
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="duly-sqlite", daemon=True)
            self._thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, future))
        return future

    async def close(self) -> None:
        """Finish the queued jobs and close the connection."""
        if self._thread is not None and not self._stopped:
            self.on_change = None
            closed = self.submit(self.connection.close)
            self.stop()
            await closed
        self._stopped = True

    def stop(self) -> None:
        """Let the thread end, without waiting."""
        self._stopped = True
        self._jobs.put(None)

    def _serve(self) -> None:
        while True:
            try:
                item = self._jobs.get(timeout=self._watch())
            except queue.Empty:
                continue
            if item is None:
                self.connection.close()
                return
            _perform(*item)
            del item

    def _watch(self) -> float | None:
        """Look for a commit if it is time to, and return the seconds until the next look."""
        on_change = self.on_change
        if on_change is None:
            return None
        now = time.monotonic()
        if now >= self._look_at:
            # The poll behind this hint reports a broken store, and a closed loop needs no hint.
            with contextlib.suppress(StoreError, RuntimeError):
                [(version,)] = self.connection.run(fetch("PRAGMA data_version"), write=False)
                if version != self._version:
                    self._version, self._changed_at = version, now
                    on_change()
            lively = now - self._changed_at < _LIVELY_FOR
            self._look_at = now + (_WATCH_LIVELY if lively else _WATCH_IDLE)
        return self._look_at - now


def _perform(job: Callable[[], Any], future: "asyncio.Future[Any]") -> None:
    if future.cancelled():
        return
    try:
        result, error = job(), None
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
