"""Keeps one slow receiver from filling a worker's slots."""

import asyncio
import random
import time

from duly.model.signals import Postponed

AT_ONCE = 32
# A message waits this long in its slot for a turn, and then goes back to the store.
_PATIENCE = 0.25
_LONGEST_WAIT = 60


class Turns:
    """The deliveries that one process has under way to one receiver."""

    def __init__(self) -> None:
        self.users = 0
        self._room = asyncio.Semaphore(AT_ONCE)
        self._congested = False
        self._moved_at = time.monotonic()
        self._duration = _PATIENCE
        self._booked_until = 0.0

    async def take(self) -> float:
        """Wait for a turn and return when it began, or raise `Postponed`."""
        if not self._room.locked():
            self._congested = False
            await self._room.acquire()
        elif self._congested:
            raise self._postponed()
        else:
            try:
                async with asyncio.timeout(_PATIENCE):
                    await self._room.acquire()
            except TimeoutError:
                self._congested = True
                raise self._postponed() from None
        self._moved_at = time.monotonic()
        return self._moved_at

    def give_back(self, began: float) -> None:
        """End a turn."""
        self._duration += (time.monotonic() - began - self._duration) / 8
        self._room.release()

    def _postponed(self) -> Postponed:
        """Those sent back return at the pace that the receiver has kept."""
        now = time.monotonic()
        spacing = max(self._duration, now - self._moved_at) / AT_ONCE
        self._booked_until = min(max(self._booked_until, now) + spacing, now + _LONGEST_WAIT)
        wait = self._booked_until - now
        return Postponed(wait * random.uniform(0.5, 1) if wait > _LONGEST_WAIT - 1 else wait)
