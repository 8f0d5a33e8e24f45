"""What every replicated type can do: merge, give deltas, be copied and be compared."""

import time
from abc import ABC, abstractmethod
from typing import ClassVar, Self

from duly.crdt.dots import Clock, Dots, Path
from duly.crdt.text import is_name
from duly.model.errors import Misuse


class Crdt(ABC):
    """One node's copy of a replicated value. `node` names that node; `clock` gives Unix seconds."""

    kind: ClassVar[str]

    def __init__(self, node: str, *, clock: Clock = time.time) -> None:
        if not node or not is_name(node, 256):
            raise Misuse("a node's name must be a string of 1 to 256 characters")
        self._dots = Dots(node, clock)
        self._path: Path = ()

    def merge(self, other: Self) -> bool:
        """Take in a state or a delta, and say whether anything was new."""
        if not isinstance(other, Crdt) or other.kind != self.kind:
            raise Misuse(f"{self.kind} merges only with {self.kind}, not {type(other).__name__}")
        return self._whole().merge(other._whole())

    def take_delta(self) -> Self | None:
        """What this copy's own changes did since the last call, to be merged elsewhere; or None."""
        delta = self._whole().take_delta()
        return None if delta is None else self._view(delta)

    def copy(self) -> Self:
        """An equal state that changes independently. It has no delta yet."""
        return self._view(self._dots.copy(self._path))

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def digest(self) -> str:
        """A short text that is equal for copies that have seen the same changes."""
        return self._whole().digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Crdt) and (self.kind, self.digest()) == (
            other.kind,
            other.digest(),
        )

    def _whole(self) -> Dots:
        if self._path or self._dots.busy:
            raise Misuse(
                "inside an update, use the value's own methods; merge or send it afterwards"
            )
        return self._dots

    @classmethod
    def _view(cls, dots: Dots, path: Path = ()) -> Self:
        view = cls.__new__(cls)
        view._dots, view._path = dots, path
        return view

    @classmethod
    @abstractmethod
    def _accepts(cls, path: Path, text: str) -> bool:
        """Whether this type could have made such a write."""
