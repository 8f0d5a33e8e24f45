"""Passes items from other threads to a loop, without waking the loop for each."""

import asyncio
import contextlib
import contextvars
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")

_FIRST_GAP = 0.002
_LONGEST_GAP = 0.016


class Funnel(Generic[Item]):
    """The first item reaches `take` at once, and the rest after gaps that widen while more come."""

    def __init__(self, take: Callable[[list[Item]], None]) -> None:
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._items: deque[Item] = deque()
        self._watching = self._closed = False

    def add(self, item: Item) -> None:
        """Pass an item on, from any thread."""
        self._items.append(item)
        if not self._watching:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wake, context=contextvars.Context())

    def close(self) -> None:
        """Pass on what is left, and nothing after that."""
        self._look()
        self._closed = True

    def _wake(self) -> None:
        if not self._watching:
            self._look()

    def _look(self, gap: float = _FIRST_GAP) -> None:
        self._watching = False  # first, so that an item added from now on wakes the loop
        if self._items and not self._closed:
            self._watching = True
            self._loop.call_later(gap, self._look, min(gap * 2, _LONGEST_GAP))
            self._take([self._items.popleft() for _ in range(len(self._items))])
