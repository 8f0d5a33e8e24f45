"""What this process has done, as plain numbers that take no lock to add to.

A label is a type's name or one of the words below, so it never holds anything of a user's data.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from duly.model.errors import StoreError
from duly.model.states import TERMINAL, Event, State
from duly.model.time import SECOND
from duly.store.port import Admission, Contended, Refusal, Settlement

# The upper ends of every histogram's buckets, in seconds. One more bucket takes the rest.
BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5),
    *(10, 20, 30, 60, 150, 300, 600, 1200, 2400, 3600),
)
MAX_TYPES = 1000
OTHER = "(other)"  # stands for each type past `MAX_TYPES`, and is no type's name
STORE_CALLS = ("admit", "claim", "settle", "renew")

# An attempt's result, by the cause that was journaled, or else by the state that it led to.
_RESULTS: dict[str, str] = {
    State.COMPLETED: "completed",
    State.REJECTED: "rejected",
    State.CANCELLED: "cancelled",
    State.RETRY_SCHEDULED: "postponed",
    Event.ATTEMPT_FAILED: "failed",
    Event.ATTEMPT_LOST: "lost",
}

# Numbers by a meter's name and its labels' values. Those of several processes add up.
Reading: TypeAlias = dict[tuple[str, ...], float]
# For each type: admitted, completed, attempts failed, and the buckets of lateness.
News: TypeAlias = dict[str, list[int]]


class Histogram:
    """How many durations fell in each bucket of `BOUNDS`, and their sum."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        """Count one duration."""
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds

    def read(self, *key: str) -> Reading:
        """Return each bucket under its index, and the sum under "sum"."""
        buckets: Reading = {(*key, str(index)): count for index, count in enumerate(self.counts)}
        return buckets | {(*key, "sum"): self.total}


class TypeMeter:
    """The counts of one operation type."""

    __slots__ = ("admitted", "duration", "lateness", "results", "stale", "states")

    def __init__(self) -> None:
        self.admitted = self.stale = 0
        self.results = dict.fromkeys(_RESULTS, 0)
        self.states = dict.fromkeys(State, 0)
        self.lateness = Histogram()
        self.duration = Histogram()

    def started(self, late: int) -> None:
        """An attempt was claimed so many microseconds after it fell due."""
        self.lateness.add(late / SECOND)

    def settled(self, settlement: Settlement) -> None:
        """The store has applied a settlement."""
        self.states[settlement.state] += 1
        result = settlement.cause or settlement.state
        if settlement.attempt is not None and result in self.results:  # which a mark is not
            self.results[result] += 1

    def read(self, name: str) -> Reading:
        """Return its numbers, labelled with `name`."""
        return {
            ("admissions", name): self.admitted,
            ("stale_writes", name): self.stale,
            ("lost_leases", name): self.results[Event.ATTEMPT_LOST],
            **{("endings", name, state.value): self.states[state] for state in TERMINAL},
            **{("attempts", name, word): self.results[key] for key, word in _RESULTS.items()},
            **self.lateness.read("lateness", name),
            **self.duration.read("duration", name),
        }


class Meters:
    """One app's counts in this process, from all of its loops and threads."""

    def __init__(self) -> None:
        self.failovers = self.elections = 0
        self.degraded = False
        self._types: dict[str, TypeMeter] = {}
        self._latency = {call: Histogram() for call in STORE_CALLS}
        self._errors = dict.fromkeys(STORE_CALLS, 0)
        self._taken = self._totals()
        self._taking = threading.Lock()

    def of(self, name: str) -> TypeMeter:
        """Return the meter of a type."""
        if name not in self._types:
            name = name if len(self._types) < MAX_TYPES else OTHER
            self._types.setdefault(name, TypeMeter())
        return self._types[name]

    def admitted(self, admissions: Iterable[Admission], refusals: Iterable[Refusal | None]) -> None:
        """Count those of a batch that were stored."""
        for admission, refusal in zip(admissions, refusals, strict=True):
            if not refusal:
                (self._types.get(admission.type) or self.of(admission.type)).admitted += 1

    @contextmanager
    def timing(self, call: str) -> Iterator[None]:
        """Time one of `STORE_CALLS`, and count it if the store fails."""
        began = time.monotonic()
        try:
            yield
        except (StoreError, TimeoutError) as error:
            self._errors[call] += not isinstance(error, Contended)
            raise
        finally:
            self.took(call, time.monotonic() - began)

    def took(self, call: str, seconds: float) -> None:
        """Count the time of one of `STORE_CALLS`."""
        self._latency[call].add(seconds)

    def read(self) -> Reading:
        """Return every number as it stands. Any thread may call this."""
        reading: Reading = {
            ("failovers",): self.failovers,
            ("elections",): self.elections,
            ("degraded",): int(self.degraded),
        }
        for call in STORE_CALLS:
            reading["store_errors", call] = self._errors[call]
            reading |= self._latency[call].read("store_latency", call)
        for name, meter in self._types.copy().items():
            reading |= meter.read(name)
        return reading

    def take_news(self) -> News:
        """Return what was counted since the last call."""
        with self._taking:
            before, self._taken = self._taken, self._totals()
            news = {name: _less(row, before.get(name)) for name, row in self._taken.items()}
            return {name: row for name, row in news.items() if any(row)}

    def put_back(self, news: News) -> None:
        """Undo `take_news`."""
        with self._taking:
            self._taken = {name: _less(row, news.get(name)) for name, row in self._taken.items()}

    def _totals(self) -> News:
        return {
            name: [
                meter.admitted,
                meter.states[State.COMPLETED],
                meter.results[Event.ATTEMPT_FAILED] + meter.results[Event.ATTEMPT_LOST],
                *meter.lateness.counts,
            ]
            for name, meter in self._types.copy().items()
        }


def _less(row: list[int], other: Sequence[int] | None) -> list[int]:
    return row if other is None else [a - b for a, b in zip(row, other, strict=True)]
