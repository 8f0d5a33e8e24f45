"""Keeps Python's collector from taking a fifth of the time of imports, or of work on many rows."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()  # a collection may end the block of a coroutine that was dropped
_asked: list[int] = []  # by each open block
_own = _applied = -1  # the program's threshold, and the one that was last set here


@contextmanager
def in_bulk(objects: int = 500_000) -> Iterator[None]:
    """Look for cycles only after so many new objects: ours make none, and each look walks them all."""
    _asked.append(objects)
    try:
        _apply()
        yield
    finally:
        _asked.remove(objects)
        _apply()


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
    global _own, _applied
    with _lock:
        if (found := gc.get_threshold()[0]) != _applied:
            _own = found
        _applied = _own and max([_own, *_asked])  # 0 has turned the collector off
        gc.set_threshold(_applied)
