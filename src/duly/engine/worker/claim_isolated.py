"""Claims no more isolated attempts than the child processes can soon start."""

import time
from collections import deque
from typing import Any

from duly.engine.execution.attempt import Attempt
from duly.engine.execution.isolation.pool import ChildPool
from duly.engine.worker.claim import Claimer

# Short attempts are claimed ahead, as many as ended in this time, so that no child waits for a claim.
_AHEAD_SECONDS = 0.05
_AHEAD_PER_CHILD = 32


class IsolatingClaimer(Claimer):
    """The claimer of a worker that serves an isolated type.

    Attempts that waited for a child would hold the slots of other types, and keep their operations
    from other workers.
    """

    pool: ChildPool
    exchanges = False

    def __init__(self, pool: ChildPool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.pool = pool
        self._all = self._served
        self._plain = [each for each in self._all if not self._operations[each.type].isolate]
        most_ahead = min(self._slots.count // 2, _AHEAD_PER_CHILD * self.pool.size)
        self._ends: deque[float] = deque(maxlen=most_ahead)

    async def _claim(self, room: int) -> None:
        """Claim of every type what the children have room for, and then the rest without theirs."""
        if share := min(room, self._room_in_pool()):
            self._served = self._all
            await super()._claim(share)
            if share == room or not (self._behind or self._cut) or self._failing or self._stopping:
                return
        if self._plain and (room := self._room()):
            self._served = self._plain
            await super()._claim(room)

    def _room_in_pool(self) -> int:
        while self._ends and self._ends[0] < time.monotonic() - _AHEAD_SECONDS:
            self._ends.popleft()
        held = sum(a.spec.isolate and not (a.concluding or a.cancelled) for a in self.attempts)
        ahead = len(self._ends)
        # While half of those claimed ahead still wait, a later claim is a larger one.
        return self.pool.size + ahead - held if held <= self.pool.size + ahead // 2 else 0

    def freed(self, attempt: Attempt) -> None:
        super().freed(attempt)
        if attempt.spec.isolate:
            if attempt.seconds_run < _AHEAD_SECONDS:
                self._ends.append(time.monotonic())
            self.wake()
