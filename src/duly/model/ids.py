"""Operation IDs (UUIDv7, as canonical text) and the attempt IDs derived from them."""

import os
import threading
import time
import uuid

from duly.model.errors import NotFound

_COUNTER = [f"{count:03x}-" for count in range(4096)]
_VARIANT = bytes(0x80 | byte & 0x3F for byte in range(256))
_TAILS = 256


class _Source:
    """48 bits of milliseconds, a 12-bit counter and 62 random bits.

    IDs ascend within one process, so that ID order is admission order. The random parts are drawn
    many at a time, since a system call for each would be a tenth of a `defer`.
    """

    def __init__(self) -> None:
        self._millis = self._count = 0
        self._head = ""
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._tails: list[str] = []

    def take(self) -> str:
        with self._lock:
            millis = time.time_ns() // 1_000_000
            self._count += 1
            if millis > self._millis or self._count == len(_COUNTER):
                self._millis, self._count = max(millis, self._millis + 1), 0
                digits = f"{self._millis:012x}"
                self._head = f"{digits[:8]}-{digits[8:]}-7"
            if not self._tails:
                self._tails = _random_tails()
            return f"{self._head}{_COUNTER[self._count]}{self._tails.pop()}"


def _random_tails() -> list[str]:
    """Return many of an ID's last two groups."""
    short, long = bytearray(os.urandom(2 * _TAILS)), os.urandom(6 * _TAILS)
    short[::2] = short[::2].translate(_VARIANT)
    groups = zip(short.hex(" ", 2).split(), long.hex(" ", 6).split(), strict=True)
    return list(map("-".join, groups))


_source = _Source()
os.register_at_fork(after_in_child=_source.reset)
new_id = _source.take


def new_ids(count: int) -> list[str]:
    """Return so many ascending IDs."""
    return [new_id() for _ in range(count)]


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
