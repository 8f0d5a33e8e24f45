"""Starts a worker's attempts as its slots come free, and says how many more are worth claiming."""

import asyncio
import contextlib
import contextvars
import time
from collections import deque
from collections.abc import Iterable

from duly.engine.execution.attempt import Attempt
from duly.engine.support import moves
from duly.engine.support.garbage import in_bulk

STARTS_PER_PASS = 50
QUICK = 0.05  # seconds
QUICK_IN_A_ROW = 200  # attempts, before any is claimed ahead
MOST_AHEAD = 1000
_AHEAD_PER_SLOT = 10
_OBJECTS = 20_000  # between two collections of garbage, under a backlog of quick attempts
_INSTANT = 1e-6  # seconds
# An attempt waits for a slot for so many looks. A process that stalls for long misses only one.
_LOOKS, _LOOK_SECONDS = 10, 0.05


class Slots:
    """Attempts start in the order of their claims, and keep their leases while they wait.

    A commit for each slotful would cost more than quick handlers do. So while all are quick, a worker
    claims ahead as many as have just ended. If they turn slow, it hands those back for other workers.
    """

    def __init__(self, count: int, *, claims_ahead: bool, store_is_here: bool) -> None:
        self.count = count
        self.free = count  # below 0 by as many as were claimed ahead
        self.ahead = 0  # how many may be
        self._store_is_here = store_is_here
        self._running = 0
        self._waiting: deque[Attempt] = deque()
        self._in_a_row = 0
        most_ahead = min(_AHEAD_PER_SLOT * (count - 1), MOST_AHEAD) if claims_ahead else 0
        self._ends: deque[float] = deque(maxlen=most_ahead)
        self._looks: deque[float] = deque(maxlen=_LOOKS)
        self._starting = False
        self._in_bulk: contextlib.ExitStack | None = None
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()  # so that no attempt inherits from another

    def plan(self, backlog: bool) -> None:
        """Set `ahead`, when it has turned out whether there is a backlog."""
        since = time.monotonic() - QUICK
        while self._ends and self._ends[0] < since:
            self._ends.popleft()
        rush = backlog and self._in_a_row >= QUICK_IN_A_ROW
        self.ahead = len(self._ends) if rush else 0
        if rush and not self._in_bulk:
            self._in_bulk = contextlib.ExitStack()
            self._in_bulk.enter_context(in_bulk(_OBJECTS))
        elif self._in_bulk and not rush:
            self._in_bulk.close()
            self._in_bulk = None

    def add(self, attempts: Iterable[Attempt]) -> None:
        """Start these, each as soon as it has a slot."""
        for attempt in attempts:
            self.free -= 1
            if attempt.claim.lost:  # it runs no handler, and cannot be handed back
                self._running += attempt.start()
            else:
                self._waiting.append(attempt)
        if not self._starting:
            self._start_some()
        if self.free < 0 and not self._looks:
            self._look()

    def release(self, attempt: Attempt) -> None:
        """An attempt needs its slot no more, or has ended before it had one."""
        self.free += 1
        if not attempt.started:
            return
        self._running -= 1
        if attempt.seconds_run < QUICK:
            self._in_a_row += 1
            self._ends.append(time.monotonic())
        elif self._in_a_row:
            self._slow_down()
        if not self._starting:
            self._start_soon()

    def hand_back_ahead(self) -> None:
        """Give up the attempts that have no slot."""
        self._slow_down()
        spare = max(self.count - self._running, 0)
        waiting = list(self._waiting)
        self._waiting = deque(waiting[:spare])
        for attempt in waiting[spare:]:
            attempt.interrupt(moves.handed_back(attempt.claim, "busy"))

    def _slow_down(self) -> None:
        self._in_a_row = 0
        self.plan(backlog=False)

    def _start_soon(self) -> None:
        self._starting = bool(self._waiting) and self._running < self.count
        if self._starting:
            self._loop.call_soon(self._start_waiting, context=self._context)

    def _start_waiting(self) -> None:
        """After a freeze, another worker may hold those whose leases ran out while they waited."""
        if self._store_is_here and self._in_bulk:
            # SQLite's thread needs the GIL between statements, and would wait 5 ms for it each time.
            time.sleep(_INSTANT)
        now, waiting = time.monotonic(), self._waiting
        while waiting and now - waiting[0].renewed_at >= waiting[0].session.lease:
            attempt = waiting.popleft()
            attempt.interrupt(moves.handed_back(attempt.claim, "busy"))
        self._start_some()

    def _start_some(self) -> None:
        """Start a few in each pass of the loop, so that the next claim is under way meanwhile."""
        for _ in range(min(len(self._waiting), self.count - self._running, STARTS_PER_PASS)):
            self._running += self._waiting.popleft().start()
        self._start_soon()

    def _look(self) -> None:
        looks, waiting = self._looks, self._waiting
        if waiting and len(looks) >= _LOOKS and waiting[0].asked_at < looks[-_LOOKS]:
            self.hand_back_ahead()
        if self._waiting:
            looks.append(time.monotonic())
            self._loop.call_later(_LOOK_SECONDS, self._look, context=self._context)
        else:
            looks.clear()
