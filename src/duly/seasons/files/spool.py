"""Holds an import's rows in a temporary file, and gives them back in the order of their IDs.

With IDs in random order, such as UUIDs, each batch would rewrite most of the index on them: a
million events take six times as long to store, and the time grows faster than their number.
"""

import heapq
import marshal
import os
import tempfile
from collections.abc import Generator, Iterator, Sequence
from operator import itemgetter
from typing import Any

from duly.seasons.events.event import Row
from duly.seasons.events.ingest import MAX_EVIDENCE, MAX_ROWS

_CHUNK = 128  # rows of each sorted run that are in memory at once
_BY_ID = itemgetter(0)


class Spool:
    """A merge sort that keeps rows with one ID in the order in which they were added."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - see close
        self._runs: list[list[tuple[int, int]]] = []

    def add(self, rows: Sequence[Row]) -> None:
        """Write rows as one sorted run."""
        run = sorted(map(tuple, rows), key=_BY_ID)
        chunks = (marshal.dumps(run[at : at + _CHUNK]) for at in range(0, len(run), _CHUNK))
        self._runs.append([(self._file.tell(), self._file.write(chunk)) for chunk in chunks])

    def batches(self) -> Generator[list[Row], None, None]:
        """Yield every row, in batches that each fit one transaction."""
        self._file.flush()
        batch, evidence = [], 0
        for row in heapq.merge(*map(self._read, self._runs), key=_BY_ID):
            batch.append(tuple.__new__(Row, row))
            if row[7]:
                evidence += len(row[7])
            if len(batch) == MAX_ROWS or evidence > MAX_EVIDENCE:
                yield batch
                batch, evidence = [], 0
        if batch:
            yield batch

    def close(self) -> None:
        """Remove the file."""
        self._file.close()

    def _read(self, run: list[tuple[int, int]]) -> Iterator[tuple[Any, ...]]:
        for offset, size in run:
            yield from marshal.loads(os.pread(self._file.fileno(), size, offset))
