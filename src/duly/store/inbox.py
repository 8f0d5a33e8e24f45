"""The part of the store port that tells a workflow of its steps' ends and of signals.

Anyone may add to an inbox, with no fence. Only the workflow's own settlement takes entries out.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

ENDS = ""  # the name under which an inbox has the ends of steps
MAX_WAITING = 10_000  # signals that a workflow has not received
# One read gives at most so many entries of a name, and no outcome that is longer than the third.
PAGE_OF_ENDS = 1000
PAGE_OF_SIGNALS = 100
SHORT_OUTCOME = 4096


class Arrival(NamedTuple):
    """An entry of an inbox. Its first three fields name it, and give the order."""

    name: str
    at: int
    id: str  # of the step, or of the signal
    body: str | None  # a signal's value, or a step's outcome unless that is `long`
    long: bool
    state: str | None  # this field and the next are a step's
    error: str | None
    owner: str | None  # this field and the next are a signal's sender
    roles: str | None


class StoredSignal(NamedTuple):
    """A message to a workflow. One that is named `ENDS` is only kept, and enters no inbox."""

    operation_id: str
    id: str
    name: str
    key: str  # a workflow gets one signal for each
    fingerprint: str
    owner: str
    roles: str | None
    value: str | None
    value_view: str | None
    at: int | None = None  # now, unless it is a copy, which a full inbox takes too


class SignalFate(StrEnum):
    """What became of a signal."""

    STORED = "stored"
    REPLAYED = "replayed"  # its key is taken, with the same fingerprint
    CONFLICT = "conflict"  # its key is taken, with another
    ENDED = "ended"
    FULL = "full"


def page_of(name: str) -> int:
    """How many entries of a name one read gives at most."""
    return PAGE_OF_SIGNALS if name else PAGE_OF_ENDS


class Inboxes(Protocol):
    """An entry that lets a waiting workflow go on makes it due, also one that comes as it parks."""

    async def arrivals(self, asked: Sequence[tuple[str, str]]) -> tuple[int, list[list[Arrival]]]:
        """Return the time, and for each (operation ID, name) the first page of its entries."""

    async def send(self, signals: Sequence[StoredSignal]) -> list[SignalFate]:
        """Store signals, in order."""

    async def signals(
        self, operation_id: str, ids: Sequence[str] | None = None
    ) -> list[StoredSignal]:
        """Return some of an operation's signals, received or not; or all, without their values."""
