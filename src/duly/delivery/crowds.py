"""Ranks messages as they are stored, so that one receiver's crowd keeps no other waiting."""

import time
from functools import lru_cache
from itertools import count

from duly.delivery.messages import Envelope

# So many of a receiver's messages that fall due in one second are claimed before any crowd.
FEW = 100
_AHEAD, _BEHIND = 1, 0


class Crowds:
    """Counts what this process stores. A miscount costs time: `Turns` still puts a crowd aside."""

    def __init__(self) -> None:
        self._counter = lru_cache(maxsize=4096)(lambda receiver, second: count())

    def priority(self, receiver: str, envelope: Envelope) -> int:
        """Count one more message, and return the priority of its operation."""
        at, delay = envelope.deliver_at, envelope.delay_seconds or 0
        due = max(at.timestamp() if at else 0, time.time() + delay)
        return _AHEAD if next(self._counter(receiver, int(due))) < FEW else _BEHIND
