"""The add-wins set."""

import json
from collections.abc import Iterator
from typing import Any

from duly.crdt.base import Crdt
from duly.crdt.dots import Path
from duly.crdt.text import is_text, to_text


class ORSet(Crdt):
    """A set of JSON data. A removal takes only the adds that it has seen, so a concurrent add wins."""

    kind = "ORSet"

    def add(self, element: object) -> None:
        """Add an element. Adding one that is present makes it outlive removals made elsewhere."""
        path = (*self._path, to_text(element))
        self._dots.write(path, "", self._dots.under(path))

    def remove(self, element: object) -> None:
        """Remove an element, if it is present."""
        self._dots.clear((*self._path, to_text(element)))

    def clear(self) -> None:
        """Remove every element that this copy has seen."""
        self._dots.clear(self._path)

    def __contains__(self, element: object) -> bool:
        return to_text(element) in self._dots.at(self._path)

    def __iter__(self) -> Iterator[Any]:
        return map(json.loads, sorted(self._dots.at(self._path)))

    def __len__(self) -> int:
        return len(self._dots.at(self._path))

    def __repr__(self) -> str:
        return f"<ORSet {list(self)}>"

    @classmethod
    def _accepts(cls, path: Path, text: str) -> bool:
        return len(path) == 1 and not text and is_text(path[0])
