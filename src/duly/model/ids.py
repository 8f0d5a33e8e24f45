"""Operation IDs (UUIDv7, as canonical text) and the attempt IDs derived from them."""

import os
import threading
import time
import uuid

from duly.model.errors import NotFound

_COUNTER_BITS = 12


class _Sequence:
    """Makes IDs that ascend within one process, so that ID order is admission order."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last = 0

    def take(self, count: int) -> range:
        with self.lock:
            first = max(time.time_ns() // 1_000_000 << _COUNTER_BITS, self.last + 1)
            self.last = first + count - 1
        return range(first, first + count)


_sequence = _Sequence()
os.register_at_fork(after_in_child=lambda: setattr(_sequence, "lock", threading.Lock()))
_VARIANT = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))


def new_ids(count: int) -> list[str]:
    """Return ascending UUIDv7s: 48 bits of milliseconds, a 12-bit counter, 62 random bits."""
    noise = os.urandom(8 * count).hex()
    ids = []
    for at, stamp in zip(range(0, 16 * count, 16), _sequence.take(count), strict=True):
        head = f"{stamp:015x}"
        ids.append(
            f"{head[:8]}-{head[8:12]}-7{head[12:]}-"
            f"{_VARIANT[noise[at]]}{noise[at + 1 : at + 4]}-{noise[at + 4 : at + 16]}"
        )
    return ids


def new_id() -> str:
    """Return one UUIDv7."""
    return new_ids(1)[0]


def attempt_id(operation_id: str, attempt: int) -> str:
    """Attempt numbers never repeat within an operation, so the ID need not be stored."""
    return str(uuid.uuid5(uuid.UUID(operation_id), str(attempt)))


def parse_id(text: str | uuid.UUID) -> str:
    """Return the canonical spelling of an operation ID."""
    try:
        return str(uuid.UUID(str(text).strip()))
    except ValueError:
        raise NotFound(
            f"{str(text)[:64]!r} is not an operation ID; give the whole UUID, as `duly list` shows it"
        ) from None
