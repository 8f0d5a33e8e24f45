"""The causal context: which writes a state has seen, whether or not they still stand."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TypeAlias

Dot: TypeAlias = tuple[str, int]
"""The name of one write: its writer, and its number among that writer's."""

_FIRST, _LAST = itemgetter(0), itemgetter(1)


@dataclass(slots=True)
class Context:
    """A set of dots: runs of numbers by writer, and every dot of the writers that sort below `floor`."""

    runs: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    floor: str = ""

    def __bool__(self) -> bool:
        return bool(self.runs or self.floor)

    def __contains__(self, dot: Dot) -> bool:
        writer, number = dot
        runs = self.runs.get(writer, ())
        at = bisect_right(runs, number, key=_FIRST)
        return writer < self.floor or (at > 0 and number <= runs[at - 1][1])

    def add(self, writer: str, first: int, last: int) -> bool:
        """Take in a run, and say whether any of it is new."""
        if writer < self.floor:
            return False
        runs = self.runs.setdefault(writer, [])
        start, end = (
            bisect_left(runs, first - 1, key=_LAST),
            bisect_right(runs, last + 1, key=_FIRST),
        )
        joined = runs[start:end]
        if joined:
            first, last = min(first, joined[0][0]), max(last, joined[-1][1])
        runs[start:end] = [(first, last)]
        return joined != [(first, last)]

    def raise_floor(self, floor: str) -> bool:
        if floor <= self.floor:
            return False
        self.floor = floor
        self.runs = {writer: runs for writer, runs in self.runs.items() if writer >= floor}
        return True

    def merge(self, other: "Context") -> bool:
        changed = self.raise_floor(other.floor)
        for writer, runs in other.runs.items():
            for run in runs:
                changed |= self.add(writer, *run)
        return changed

    def copy(self) -> "Context":
        return Context({writer: runs.copy() for writer, runs in self.runs.items()}, self.floor)
