"""Appends records to a JSON Lines file, durably and in whole lines."""

import fcntl
import mmap
import os
from collections.abc import Sequence
from io import BufferedRandom
from pathlib import Path

from duly.audit.feed import Observed

_OPENING = b'{"schema":'


def append(path: Path, records: Sequence[Observed]) -> None:
    """Return once the records are on disk. The file is opened anew, so it can be rotated."""
    text = "".join(record.to_line() for record in records).encode()
    with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # a worker that has lost the lease may still be writing
        if file.seek(0, os.SEEK_END):
            _end_last_line(file)
        else:
            _sync_folder(path.parent)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _end_last_line(file: BufferedRandom) -> None:
    """Cut off a record that a crash tore, which comes again. Anyone else's text is kept."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.rfind(b"\n") + 1
        opening = content[start : start + len(_OPENING)]
    if not _OPENING.startswith(opening.rstrip(b"\0")):
        file.write(b"\n")
    elif opening:
        file.truncate(start)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
