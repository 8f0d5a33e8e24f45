"""Keeps Python's collector from taking a fifth of the time of work on millions of rows."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 500_000
_lock = threading.Lock()
_before: list[tuple[int, int, int]] = []  # the process's own thresholds, once for each open block


@contextmanager
def in_bulk() -> Iterator[None]:
    """Look for cycles seldom within the block: rows make none, and each look walks them all."""
    with _lock:
        _before.append(_before[0] if _before else gc.get_threshold())
        gc.set_threshold(_before[0][0] and max(_before[0][0], _THRESHOLD))
    try:
        yield
    finally:
        with _lock:
            thresholds = _before.pop()
            if not _before:
                gc.set_threshold(*thresholds)
