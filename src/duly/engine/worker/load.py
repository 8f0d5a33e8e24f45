"""Counts the bytes of the large values that a worker holds, and says how many it may claim."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from sys import getsizeof

from duly.store.capacity import LARGE
from duly.store.port import Claim

MOST_BYTES = 64 * 2**20
# On its way from the store, a claim's answer is in memory several times.
_PER_CLAIM = 16 * 2**20
_SURELY_SMALL = LARGE // 8  # characters, each of which takes four bytes at most
STALL = 1.0  # seconds


class Load:
    """A value counts from its claim until its attempt is settled.

    Handlers that hold all the bytes may be waiting for an operation that needs some. So a type that
    holds none may always take one value, and a worker on which nothing ends goes over its bound.
    """

    def __init__(self) -> None:
        self.held: dict[tuple[str, int], int] = {}  # by ID and fence
        self.types = Counter[str]()  # how many of those each has
        self._bytes = 0
        self._moved_at = 0.0
        self._stalls = 0

    def add(self, claims: Sequence[Claim]) -> None:
        """Count what a claim has taken."""
        for claim in claims:
            if not claim.value or (len(claim.value) < _SURELY_SMALL and not claim.value_view):
                continue
            if (size := getsizeof(claim.value) + getsizeof(claim.value_view)) > LARGE:
                self.held[claim.id, claim.fence] = size
                self.types[claim.type] += 1
                self._bytes += size
                self._moved_at = time.monotonic()

    def remove(self, claim: Claim) -> None:
        """An attempt has ended."""
        if size := self.held.pop((claim.id, claim.fence), 0):
            self.types[claim.type] -= 1
            self._bytes -= size
            self._moved_at, self._stalls = time.monotonic(), 0

    @property
    def room(self) -> int:
        """The bytes that the next claim may take."""
        return min(MOST_BYTES - self._bytes, _PER_CLAIM)

    def room_in_stall(self, waiting: Collection[Claim]) -> int:
        """The bytes that a full worker may take all the same, if nothing has ended for a while.

        The attempts that are `waiting` for a result then count for nothing. What others wait for is
        unknown, and they may just be slow, so one more value is taken, after ever longer pauses.
        """
        stalled = time.monotonic() - self._moved_at
        if stalled < STALL:
            return 0
        idle = sum(self.held.get((claim.id, claim.fence), 0) for claim in waiting)
        if idle and (room := MOST_BYTES - self._bytes + idle) > 0:
            return min(room, _PER_CLAIM)
        if stalled < STALL * (1 + self._stalls):
            return 0
        self._stalls += 1
        return 1
