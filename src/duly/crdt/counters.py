"""Counters. Each writer keeps one write with its own total; those of pruned writers fold into one."""

import re

from duly.crdt.base import Crdt
from duly.crdt.context import Dot
from duly.crdt.dots import Path
from duly.model.errors import Misuse

# A total. If a floor follows, it is the total of all the writers below that floor.
_TOTAL = re.compile(r"-?[0-9]{1,40}( .{1,300})?", re.DOTALL)


class _Counter(Crdt):
    @property
    def value(self) -> int:
        """The count, over every change that this copy has seen."""
        return sum(self._totals().values())

    def increment(self, amount: int = 1) -> None:
        """Add a whole number from 0 to 2**63."""
        self._add(_checked(amount))

    def __repr__(self) -> str:
        return f"<{self.kind} {self.value}>"

    def _add(self, amount: int) -> None:
        dots, path = self._dots, (*self._path, "n")
        writer, floor = dots.writer(), dots.seen.floor
        totals = self._totals()
        if any("" < other < floor for other in totals):
            folded = sum(total for other, total in totals.items() if other < floor)
            old = [dot for dot, text in self._writes() if dot[0] < floor or " " in text]
            dots.write(path, f"{folded} {floor}", old)
        own = [dot for dot, text in self._writes() if dot[0] == writer and " " not in text]
        dots.write(path, str(totals.get(writer, 0) + amount), own)

    def _writes(self) -> list[tuple[Dot, str]]:
        return sorted(self._dots.at((*self._path, "n")).items())

    def _totals(self) -> dict[str, int]:
        """Each writer's latest total. Concurrent folds overlap, so only the widest counts, under ""."""
        totals, folds = {}, [("", 0)]
        for (writer, _), text in self._writes():
            total, _, floor = text.partition(" ")
            if floor:
                folds.append((floor, int(total)))
            else:
                totals[writer] = int(total)
        floor, folded = max(folds)
        return {"": folded} | {writer: n for writer, n in totals.items() if writer >= floor}

    @classmethod
    def _accepts(cls, path: Path, text: str) -> bool:
        return path == ("n",) and _TOTAL.fullmatch(text) is not None


class GCounter(_Counter):
    """A count that only grows."""

    kind = "GCounter"

    @classmethod
    def _accepts(cls, path: Path, text: str) -> bool:
        return super()._accepts(path, text) and not text.startswith("-")


class PNCounter(_Counter):
    """A count that goes up and down."""

    kind = "PNCounter"

    def decrement(self, amount: int = 1) -> None:
        """Subtract a whole number from 0 to 2**63."""
        self._add(-_checked(amount))


def _checked(amount: int) -> int:
    if type(amount) is not int or not 0 <= amount <= 2**63:
        raise Misuse("an amount is an int from 0 to 2**63; to subtract, use PNCounter.decrement")
    return amount
