"""Spares the store under a steady stream of work: claims are spaced out, and nodes take turns.

A claim costs the store about as much for five operations as for one or none. Only timers and other
processes' hints are paced. The poll's claim, a backlog and this process's own hints are not.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from duly.store.port import Hint
from duly.timing.rate import Rate

# In seconds. Beats and turns are counted on the store's clock, so that nodes agree on them.
BEAT = 0.01
TURN = 5 * BEAT
_LASTS = 0.5  # how long a sign of a stream, or of a busy node, counts for
_MANY, _WITHIN = 16, 0.05  # so many reasons to claim in so long are worth a wait for the beat
_NOTHING = Hint(0)

# Whether the turn with this number is this worker's.
Rota: TypeAlias = Callable[[int], bool]


class Pacing:
    """Passes reasons to look at the store on to `look`: at once, at the next beat, or in its turn.

    Nothing is dropped. So if a node misses its turn, the next one makes up for it.
    """

    def __init__(
        self,
        look: Callable[[Hint], None],
        is_busy: Callable[[], bool],
        announce: Callable[[Hint], None],
    ) -> None:
        self.rota: Rota | None = None  # of a worker that shares its queues with other nodes
        self.offset = 0.0  # the store's clock less the loop's
        self._look = look
        self._is_busy = is_busy
        self._announce = announce
        self._loop = asyncio.get_running_loop()
        self._reasons = Rate(_MANY, _WITHIN)
        self._hints = Rate(8, 0.25)  # from here on, nodes take turns
        self._owed = _NOTHING
        self._stream_until = self._busy_until = self._dense_until = -math.inf
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def in_stream(self) -> bool:
        """Whether there are nodes to take turns with, and enough work for that to pay."""
        return self.rota is not None and self._loop.time() < self._stream_until

    def note_stream(self) -> None:
        """Take turns for a while."""
        began = not self.in_stream
        self._stream_until = self._loop.time() + _LASTS
        if began and self.in_stream:
            self._look(Hint.SOON)  # in its turn, a node wakes for every timer
            self._await_beat()

    def note_timers(self, waits: Sequence[float]) -> None:
        """Take in how long it is until each of the next timers rings, in ascending order.

        For as long as they are dense, claim at every beat. That also finds the timers that are set
        meanwhile, so until then there is no need to ask the store for those.
        """
        dense = (
            wait
            for count, wait in enumerate(waits, 1)
            if count >= _MANY and wait / count <= _WITHIN / _MANY
        )
        if lasts := max(dense, default=0):
            self._dense_until = self._loop.time() + lasts
            self._await_beat()

    def puts_off_refills(self) -> bool:
        """Whether `Hint.SOON` would have to wait now."""
        now = self._loop.time()
        return now < self._dense_until or self._waits_for_turn(now)

    def note_hint(self) -> None:
        """Count a hint from any process, so that all nodes see a stream begin together."""
        self._hints.note(now := self._loop.time())
        if self._hints.reached(now):
            self.note_stream()

    def ask(self, hint: Hint, operations: int = 1) -> None:
        """Have the worker act on a hint."""
        now = self._loop.time()
        if Hint.BUSY in hint:
            self._busy_until = now + _LASTS
        if self.puts_off_refills():
            later = hint & (Hint.DUE | Hint.SOON)
        else:
            later = hint & Hint.DUE if self._reasons.reached(now) else _NOTHING
        if Hint.DUE in hint:
            self._reasons.note(now, operations)
        if later:
            self._owed |= later
            self._await_beat()
        if hint != later:
            self._look(hint & ~later)

    def close(self) -> None:
        """Stop the beat."""
        if self._alarm is not None:
            self._alarm.cancel()

    def _waits_for_turn(self, now: float) -> bool:
        if self.rota is None or not self._busy_until <= now < self._stream_until:
            return False
        return not self.rota(int((now + self.offset) / TURN))

    def _await_beat(self) -> None:
        if self._alarm is None:
            now = self._loop.time()
            at = now + BEAT - (now + self.offset) % BEAT
            self._alarm = self._loop.call_at(at, self._beat, at)

    def _beat(self, at: float) -> None:
        # The middle of the beat, since a loop's timer may ring a little before a turn begins.
        self._alarm, now = None, max(self._loop.time(), at + BEAT / 2)
        if self.in_stream and self._busy_until < now + _LASTS / 2 and self._is_busy():
            self._busy_until = now + _LASTS
            self._announce(Hint.BUSY)
        dense = now + BEAT < self._dense_until  # a refill has the last beat in which to answer
        if not self._waits_for_turn(now):
            if dense:
                self._owed &= Hint.SOON
                self._look(Hint.DUE)
            elif self._owed:
                owed, self._owed = self._owed, _NOTHING
                self._look(owed)
        if self._owed or dense or self.in_stream:
            self._await_beat()
