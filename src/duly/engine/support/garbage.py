"""Keeps Python's collector from taking a fifth of the time of imports, or of work on many rows."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_thresholds: list[int] = []  # the process's own, and then that of each open block


@contextmanager
def in_bulk(objects: int = 500_000) -> Iterator[None]:
    """Look for cycles only after so many new objects: ours make none, and each look walks them all."""
    with _lock:
        if not _thresholds:
            _thresholds.append(gc.get_threshold()[0])
        _thresholds.append(objects)
        _apply()
    try:
        yield
    finally:
        with _lock:
            del _thresholds[_thresholds.index(objects, 1)]
            _apply()
            if len(_thresholds) == 1:
                _thresholds.clear()


@contextmanager
def lasting() -> Iterator[None]:
    """Keep all that exists after the block out of every collection, even those of the exit.

    It is for the command line's imports. Users' code comes after it, so that their files still close.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _apply() -> None:
    gc.set_threshold(_thresholds[0] and max(_thresholds))  # 0 has turned the collector off
