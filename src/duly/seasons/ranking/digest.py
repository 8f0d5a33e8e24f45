"""A cutoff's digest, which depends on what counted and not on when or how often it came."""

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2s, sha256
from typing import Any

from duly.seasons.ranking.ranks import Line

_PRINT = struct.Struct("16s")


class EventSet:
    """The events that count, as 16 bytes each. Their first byte sorts them into piles."""

    def __init__(self) -> None:
        self._piles = [bytearray() for _ in range(256)]

    def __len__(self) -> int:
        return sum(map(len, self._piles)) // _PRINT.size

    def add(self, events: Iterable[Sequence[Any]]) -> None:
        """Take rows that begin `event_id, account, score, occurred_at`. No name holds a tab."""
        piles, size = self._piles, _PRINT.size
        for e in events:
            found = blake2s(f"{e[0]}\t{e[1]}\t{e[2]}\t{e[3]}".encode()).digest()
            piles[found[0]] += found[:size]

    def digest(self) -> str:
        """The same for the same events, in whatever order they were added."""
        whole = sha256()
        for pile in self._piles:
            whole.update(b"".join(sorted([each for (each,) in _PRINT.iter_unpack(pile)])))
        return whole.hexdigest()


def of_lines(lines: Iterable[Line]) -> str:
    """The digest of standings."""
    whole = sha256()
    for _, rank, account, score in lines:
        whole.update(f"{rank}\t{account}\t{score}\n".encode())
    return whole.hexdigest()


def of_json(value: Mapping[str, Any]) -> str:
    """The digest of a JSON object, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
