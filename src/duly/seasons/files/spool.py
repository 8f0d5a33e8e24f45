"""Holds an import's rows in a temporary file, and gives them back in the order of their IDs.

With IDs in random order, such as UUIDs, each batch would rewrite most of the index on them: a
million events take six times as long to store, and the time grows faster than their number.
"""

import os
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import msgspec

from duly.seasons.events.event import EventRow
from duly.seasons.events.ingest import MAX_EVIDENCE, MAX_ROWS

# About two chunks for each sorted run are in memory at once.
_CHUNK_ROWS = 128
_CHUNK_EVIDENCE = 32 * 1024
_BY_ID, _EVIDENCE = attrgetter("event_id"), attrgetter("evidence")
_decode = msgspec.msgpack.Decoder(list[EventRow]).decode


class _Chunk(NamedTuple):
    first_id: str
    run: int
    offset: int
    size: int

    def preceded_by(self, rows: list[EventRow], run: int) -> int:
        """How many of a run's rows come before this chunk."""
        return (bisect_right if run <= self.run else bisect_left)(rows, self.first_id, key=_BY_ID)


class Spool:
    """A merge sort that keeps rows with one ID in the order in which they were added."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - see close
        self._runs = 0
        self._chunks: list[_Chunk] = []

    def add(self, rows: Sequence[EventRow]) -> None:
        """Write rows as one sorted run."""
        run = sorted(rows, key=_BY_ID)
        evidence = sum(map(len, filter(None, map(_EVIDENCE, run))))
        step = max(1, min(_CHUNK_ROWS, _CHUNK_EVIDENCE * len(run) // (evidence or 1)))
        for at in range(0, len(run), step):
            offset = self._file.tell()
            size = self._file.write(msgspec.msgpack.encode(run[at : at + step]))
            self._chunks.append(_Chunk(run[at].event_id, self._runs, offset, size))
        self._runs += 1

    def batches(self) -> Generator[list[EventRow], None, None]:
        """Yield every row, in batches that each fit one transaction."""
        self._file.flush()
        batch, evidence = [], 0
        for row in chain.from_iterable(self._merged()):
            batch.append(row)
            if row.evidence:
                evidence += len(row.evidence)
            if len(batch) == MAX_ROWS or evidence > MAX_EVIDENCE:
                yield batch
                batch, evidence = [], 0
        if batch:
            yield batch

    def close(self) -> None:
        """Remove the file."""
        self._file.close()

    def _merged(self) -> Iterator[list[EventRow]]:
        """Read chunks in the order of their first IDs, and give out what no later one precedes.

        One `sort` then merges thousands of rows, at a third of the cost of `heapq.merge`.
        """
        chunks, step = sorted(self._chunks), self._runs or 1
        heads: list[list[EventRow]] = [[] for _ in range(self._runs)]
        for at in range(0, len(chunks), step):
            for chunk in chunks[at : at + step]:
                heads[chunk.run] += _decode(os.pread(self._file.fileno(), chunk.size, chunk.offset))
            unread = chunks[at + step] if at + step < len(chunks) else None
            rows: list[EventRow] = []
            for run, head in enumerate(heads):
                cut = unread.preceded_by(head, run) if unread else len(head)
                rows += head[:cut]
                del head[:cut]
            rows.sort(key=_BY_ID)
            yield rows
