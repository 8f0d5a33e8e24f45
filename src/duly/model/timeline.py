"""A workflow's timeline, as readers are shown it. Its size is bounded, however long the run."""

from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias

from duly.model.errors import Error
from duly.model.time import rfc3339

Kind: TypeAlias = Literal["run", "defer", "undo", "result", "sleep", "receive"]


@dataclass(frozen=True)
class TimelinePart:
    """A step or a wait. `name` is a step's type or a signal's name, and is empty for a sleep.

    A step's `state` is its operation's, or "purged". A wait is "waiting", "received", "timed_out",
    "elapsed" or "abandoned". A step that is `kept` ran in the workflow that this one replays.
    """

    kind: Kind
    name: str
    state: str
    started_at: datetime
    ended_at: datetime | None
    id: str | None = None
    attempts: int = 0
    error: Error | None = None
    until: datetime | None = None
    kept: bool = False


@dataclass(frozen=True)
class TimelineRow(TimelinePart):
    """One part or, with `states`, a count of many by state.

    Its `state` is then the one that matters most, and `parts` has a few: failures first, and then
    those that have not ended.
    """

    states: dict[str, int] = field(default_factory=dict)
    parts: list[TimelinePart] = field(default_factory=list)


@dataclass(frozen=True)
class Awaited:
    """What a waiting workflow waits for. At `until`, its next sleep or timeout ends."""

    steps: int
    signals: list[str]
    until: datetime | None


@dataclass(frozen=True)
class SentSignal:
    """A signal, with its value as it is safe to show."""

    name: str
    sender: str
    sent_at: datetime
    received: bool
    value: Any


@dataclass(frozen=True)
class Timeline:
    """What a workflow did from `started_at` to `as_of`. `signals` has the latest of `signal_count`."""

    started_at: datetime
    as_of: datetime
    waits_for: Awaited | None
    rows: list[TimelineRow]
    step_count: int
    signals: list[SentSignal]
    signal_count: int

    def bar(self, part: TimelinePart) -> tuple[float, float]:
        """Return where a part's bar starts and ends, from 0 to 1."""
        whole = (self.as_of - self.started_at).total_seconds() or 1
        start, end = (
            min(max((at - self.started_at).total_seconds() / whole, 0), 1)
            for at in (part.started_at, part.ended_at or self.as_of)
        )
        return start, end

    def seconds(self, part: TimelinePart) -> float:
        """Return how long a part took, or has taken so far."""
        return max(((part.ended_at or self.as_of) - part.started_at).total_seconds(), 0)

    def to_dict(self) -> dict[str, Any]:
        """Return the timeline in its JSON form."""
        return asdict(self, dict_factory=_with_times_spelled)


def _with_times_spelled(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: rfc3339(it) if isinstance(it, datetime) else it for name, it in pairs}
