"""What a pool and its children say to each other, and how that is framed on their socket.

No exception crosses: a child sends the settlement, which is already projected and scrubbed.
"""

import pickle
import struct
from typing import Any, BinaryIO, NamedTuple

from duly.model.progress import Progress
from duly.store.port import Claim, Settlement

_LENGTH = struct.Struct("!I")


class Ready(NamedTuple):
    """A child has entered the app's `lifespan`."""

    pid: int


class Request(NamedTuple):
    """An attempt for a child to run."""

    claim: Claim
    times_out_at: float
    traceparent: str | None
    keyed: bool
    began_in_format_1: bool
    saved: Any


class News(NamedTuple):
    """What a handler last gave to `ctx.progress` and to `ctx.spend`."""

    progress: Progress | None
    cost: int | None


class AttemptReply(NamedTuple):
    """How an attempt ended. `outcome` is for an inline caller, and `spent` asks for a new child."""

    settlement: Settlement
    outcome: str | None
    spent: bool


def frame(message: Ready | Request | News | AttemptReply) -> bytes:
    """The bytes to send."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def read(stream: BinaryIO) -> Any:
    """Wait for the next message, or return `None` at the end of the stream."""
    try:
        [length] = _LENGTH.unpack(stream.read(_LENGTH.size))
        return pickle.loads(stream.read(length))
    except (OSError, EOFError, struct.error, pickle.UnpicklingError):
        return None


def take(received: bytearray) -> Any:
    """Remove and return the first message, or return `None` if it is not whole yet."""
    if len(received) < _LENGTH.size:
        return None
    end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
    if len(received) < end:
        return None
    body = received[_LENGTH.size : end]
    del received[:end]
    return pickle.loads(body)
