"""`--where`: keeps the rows of a file whose cells have certain values."""

import re
from collections.abc import Sequence
from itertools import compress

from duly.model.errors import Misuse
from duly.seasons.files.tables import TablePage

_CONDITION = re.compile(r"(.+?)(!=|==?)(.*)")
_MAX_SEEN = 10


class RowFilter:
    """A row must have one of the values that `=` gives for a column, and none that `!=` gives."""

    def __init__(self, conditions: Sequence[str]) -> None:
        self.columns: dict[str, str] = {}
        self.left_out = 0
        self._values: dict[tuple[str, bool], set[str]] = {}
        self._seen: dict[str, set[str]] = {}
        for condition in conditions:
            parts = _CONDITION.fullmatch(condition)
            if parts is None or parts[1].endswith(("<", ">")):
                raise Misuse("give each --where as NAME=VALUE or NAME!=VALUE, such as mode=ranked")
            name, value = parts[1].strip(), parts[3].strip()
            self.columns[f"where {name}"] = name
            self._values.setdefault((f"where {name}", parts[2] != "!="), set()).add(value)

    def apply(self, page: TablePage, *, count: bool) -> TablePage:
        """Return the rows that pass. Only one reading of the file should `count` the others."""
        if not self._values:
            return page
        keep = [True] * len(page.lines)
        for (field, equal), values in self._values.items():
            cells = list(map(str.strip, page.cells.get(field) or [""] * len(keep)))
            keep = [kept and (it in values) == equal for kept, it in zip(keep, cells, strict=True)]
            if len(seen := self._seen.setdefault(field, set())) < _MAX_SEEN:
                seen.update(cells)
        if count:
            self.left_out += keep.count(False)
        kept: dict[str, Sequence[str]] = {
            field: list(compress(cells, keep)) for field, cells in page.cells.items()
        }
        return page._replace(lines=list(compress(page.lines, keep)), cells=kept)

    def examples(self) -> str:
        """Some of the values that the columns had."""
        return "; ".join(
            f"{self.columns[field]} has {', '.join(repr(it[:40]) for it in sorted(seen)[:_MAX_SEEN])}"
            for field, seen in self._seen.items()
        )
