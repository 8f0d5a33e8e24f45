"""Wakes the claimer at due times, from a wheel that is refilled from the store."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from duly.engine.runtime.session import HORIZON
from duly.engine.worker.pacing import Pacing, Rota
from duly.model.errors import StoreError
from duly.store.port import Hint, Store, Upcoming
from duly.timing.wheel import Wheel

# The wheel holds at most about this many timers; the last of them triggers the next refill.
_MOST = 1000
_REFILL = ""  # the key of that trigger
# Refills are spaced by this many times what the last one took, however many hints arrive.
_REST = 8
_LONGEST_REST = 0.05
# Timers are a stream if they fall in so many of the next so many milliseconds.
_STREAM, _STREAM_SPAN = 32, 250

# For an operation's ID and type: how many milliseconds after its due time to wake, if at all.
Share: TypeAlias = Callable[[str, str], int | None]


def everything(operation_id: str, name: str) -> int:
    """The share of a worker that knows of no other."""
    return 0


class Timers:
    """One tick is a millisecond of the store's clock, which is followed by the monotonic one."""

    def __init__(
        self, store: Store, types: Sequence[str], wake: Callable[[], None], pacing: Pacing
    ) -> None:
        self.wheel: Wheel[str] = Wheel(0)
        self._store = store
        self._types = types
        self._wake = wake
        self._pacing = pacing
        self._polling = False
        self._share: Share = everything
        self._wanted = asyncio.Event()
        self._offset = -math.inf  # the store's clock less the monotonic one, never overestimated
        self._alarm: asyncio.TimerHandle | None = None

    def refill(self) -> None:
        """Load the near future again, soon."""
        self._wanted.set()

    def poll(self) -> None:
        """Refill unless that can wait, and then claim, whoever's turn it is."""
        if self._pacing.puts_off_refills():
            self._pacing.ask(Hint.SOON)
            self._wake()
        else:
            self._polling = True
            self.refill()

    def share(self, share: Share, rota: Rota | None = None) -> None:
        """Rebuild the wheel with only some timers. What the worker may claim stays the same."""
        self._share, self._pacing.rota = share, rota
        self.refill()

    async def run(self) -> None:
        """Refill on request, until cancelled."""
        try:
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                began = time.monotonic()
                try:
                    await self._load(began)
                except StoreError:
                    self._wake()  # the claimer reports it, and does not depend on the wheel
                await asyncio.sleep(min(_REST * (time.monotonic() - began), _LONGEST_REST))
        finally:
            if self._alarm is not None:
                self._alarm.cancel()

    async def _load(self, asked_at: float) -> None:
        upcoming = await self._store.upcoming(self._types, HORIZON, _MOST)
        now = upcoming.now / 1e6
        least, most = now - time.monotonic(), now - asked_at + 0.001
        if not least <= self._offset <= most:
            self._offset = least
        self._pacing.offset = self._offset + time.monotonic() - asyncio.get_running_loop().time()
        if len(waits := _near_waits(upcoming, everything)) >= _STREAM:
            self._pacing.note_stream()
        share = everything if self._pacing.in_stream else self._share
        self._pacing.note_timers(waits if share is everything else _near_waits(upcoming, share))
        # What fell due before the store looked is in no list, and may never have been loaded.
        if self._polling:
            self._polling = False
            self._wake()
        else:
            self._pacing.ask(Hint.DUE, 0)
        self.wheel = Wheel(upcoming.now // 1000)
        for operation_id, due, name in upcoming.timers:
            if (lag := share(operation_id, name)) is not None:
                self.wheel.add(operation_id, -(-due // 1000) + lag)
        if len(upcoming.timers) == _MOST:
            self.wheel.add(_REFILL, upcoming.timers[_MOST // 2][1] // 1000)
        self._ring()

    def _ring(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        now = (time.monotonic() + self._offset) * 1000
        if fired := self.wheel.advance(math.floor(now)):
            self._pacing.ask(Hint.DUE, len(fired))
            if _REFILL in fired:
                self.refill()
        if (tick := self.wheel.next_tick()) is not None:
            self._alarm = asyncio.get_running_loop().call_later((tick - now) / 1000, self._ring)


def _near_waits(upcoming: Upcoming, share: Share) -> list[float]:
    """In seconds, how long it is until each of the next milliseconds that has a timer of `share`."""
    end = upcoming.now + _STREAM_SPAN * 1000
    ticks = {
        (due - upcoming.now) // 1000
        for operation_id, due, name in upcoming.timers
        if due < end and share(operation_id, name) is not None
    }
    return [tick / 1000 for tick in sorted(ticks)]
