"""A hierarchical timing wheel: O(1) add and cancel, from one tick to centuries ahead."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

_BITS = 6
_SLOTS = 1 << _BITS
_LEVELS = 11  # 66 bits, more than any tick count


class Wheel(Generic[K]):
    """Timers by key, in whole ticks.

    Read a tick as digits in base 64. A timer sits at the level of the highest digit in which its
    due tick differs from `now`, in the slot of that digit, and drops a level or more when `now`
    reaches the slot. A bit mask of occupied slots lets `advance` skip empty stretches.
    """

    def __init__(self, now: int) -> None:
        self.now = now
        self._slots: list[dict[int, dict[K, int]]] = [{} for _ in range(_LEVELS)]
        self._occupied = [0] * _LEVELS
        self._places: dict[K, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, key: K) -> bool:
        return key in self._places

    def add(self, key: K, due: int) -> None:
        """Set or move a timer. One in the past fires at the next `advance`."""
        self.cancel(key)
        tick = max(due, self.now)
        level = max((tick ^ self.now).bit_length() - 1, 0) // _BITS
        slot = (tick >> level * _BITS) % _SLOTS
        self._slots[level].setdefault(slot, {})[key] = tick
        self._occupied[level] |= 1 << slot
        self._places[key] = level, slot

    def cancel(self, key: K) -> bool:
        """Remove a timer, and say whether it was set."""
        place = self._places.pop(key, None)
        if place is None:
            return False
        level, slot = place
        timers = self._slots[level][slot]
        del timers[key]
        if not timers:
            self._take(level, slot)
        return True

    def next_tick(self) -> int | None:
        """The next tick at which `advance` has work. No timer is due before it."""
        first = self._first_slot()
        return None if first is None else first[0]

    def advance(self, now: int) -> list[K]:
        """Move to `now`, and return the keys that are due, earliest first."""
        fired: list[K] = []
        while (first := self._first_slot()) is not None and first[0] <= now:
            self.now, level, slot = first
            for key, tick in self._take(level, slot).items():
                del self._places[key]
                if tick == self.now:
                    fired.append(key)
                else:
                    self.add(key, tick)
        self.now = max(self.now, now)
        return fired

    def _first_slot(self) -> tuple[int, int, int] | None:
        for level, mask in enumerate(self._occupied):
            if mask:
                slot = (mask & -mask).bit_length() - 1
                above = self.now >> (level + 1) * _BITS
                return (above << _BITS | slot) << level * _BITS, level, slot
        return None

    def _take(self, level: int, slot: int) -> dict[K, int]:
        self._occupied[level] &= ~(1 << slot)
        return self._slots[level].pop(slot)
