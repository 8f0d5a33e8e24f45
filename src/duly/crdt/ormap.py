"""The add-wins map. Its nested values share its context, so a removed key leaves nothing behind."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from duly.crdt.base import Crdt
from duly.crdt.counters import GCounter, PNCounter
from duly.crdt.dots import Path
from duly.crdt.orset import ORSet
from duly.crdt.register import LWWRegister
from duly.crdt.text import check_key, is_name
from duly.model.errors import Misuse

C = TypeVar("C", bound=Crdt)

MAX_NESTING = 16
# A key's writes are at (key, kind, _INSIDE, ...). One at (key, kind, _PRESENT) keeps an empty value.
_INSIDE, _PRESENT, _PLAIN = "in", "is", "plain"


class ORMap(Crdt):
    """String keys with JSON values or nested replicated types. A write beats a concurrent removal."""

    kind = "ORMap"

    def set(self, key: str, value: object) -> None:
        """Put JSON data in place of whatever the key holds. Concurrent values settle as in a register."""
        path = self._at(key)
        LWWRegister._view(self._dots, (*path, _PLAIN, _INSIDE))._replace(value, path)

    __setitem__ = set

    def update(self, key: str, kind: type[C], change: Callable[[C], object]) -> None:
        """Call `change` on the key's nested value, which starts empty. If it raises, nothing changes."""
        if kind not in KINDS.values():
            raise Misuse(f"the type must be one of {', '.join(KINDS)}")
        held = self._kind(key)
        if held not in (None, kind.kind):
            raise Misuse(f"the key holds a value of type {held}, not {kind.kind}; delete it first")
        if len(self._path) >= 3 * MAX_NESTING:
            raise Misuse(f"maps nest at most {MAX_NESTING} deep; flatten the keys")
        dots, path = self._dots, (*self._at(key), kind.kind)
        with dots.atomically():
            nested = kind._view(dots, (*path, _INSIDE))
            try:
                change(nested)
            finally:
                # A reference that `change` kept must not write behind the map's back.
                nested._dots = type(dots)(dots.node, dots.clock)
            if held is None or dots.touched:
                dots.write((*path, _PRESENT), "", dots.under((*path, _PRESENT)))

    def remove(self, key: str) -> None:
        """Remove what this copy has seen of a key, if anything."""
        self._dots.clear(self._at(key))

    def clear(self) -> None:
        """Remove everything that this copy has seen."""
        self._dots.clear(self._path)

    def get(self, key: str, default: Any = None) -> Any:
        """A copy of the key's value, or `default`."""
        kind = self._kind(key)
        if kind is None:
            return default
        path = (*self._at(key), kind, _INSIDE)
        if kind == _PLAIN:
            return LWWRegister._view(self._dots, path).value
        return KINDS[kind]._view(self._dots, path).copy()

    def items(self) -> list[tuple[str, Any]]:
        """Each key, in order, with a copy of its value."""
        return [(key, self.get(key)) for key in self]

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self.get(key)

    def __contains__(self, key: object) -> bool:
        return key in self._dots.at(self._path)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._dots.at(self._path)))

    def __len__(self) -> int:
        return len(self._dots.at(self._path))

    def __repr__(self) -> str:
        return f"<ORMap {dict(self.items())}>"

    def _at(self, key: str) -> Path:
        return (*self._path, check_key(key))

    def _nests_only(self, key: str) -> bool:
        return all(held == key for held in self) and _PLAIN not in self._dots.at(self._at(key))

    def _kind(self, key: str) -> str | None:
        """Of the types that a key was given concurrently, every copy shows the first by name."""
        return min(self._dots.at(self._at(key)), default=None)

    @classmethod
    def _accepts(cls, path: Path, text: str) -> bool:
        if not 3 <= len(path) <= 3 * MAX_NESTING + 4 or not is_name(path[0], 1024):
            return False
        kind, part, rest = path[1], path[2], path[3:]
        if kind == _PLAIN:
            return part == _INSIDE and LWWRegister._accepts(rest, text)
        if part == _PRESENT:
            return kind in KINDS and not rest and not text
        return kind in KINDS and part == _INSIDE and KINDS[kind]._accepts(rest, text)


_TYPES: tuple[type[Crdt], ...] = (GCounter, LWWRegister, ORMap, ORSet, PNCounter)
KINDS = {kind.kind: kind for kind in _TYPES}
