"""What nodes say to each other. Every request has one reply, and is safe to repeat."""

from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import msgspec

from duly.replication.channel import Refused


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


class Push(_Message, frozen=True):
    """Merge this entry, a delta or a whole state. The reply, which is empty, acknowledges it."""

    key: str
    entry: bytes


class Fetch(_Message, frozen=True):
    """Reply with the key's entry, or with nothing if there is none or it has this digest."""

    key: str
    digest: str | None


class Compare(_Message, frozen=True):
    """Reply with the digest of every key, or with nothing if they come to this summary."""

    summary: bytes


Request: TypeAlias = Push | Fetch | Compare
T = TypeVar("T")

encode = msgspec.msgpack.encode
REQUEST: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
DIGESTS = msgspec.msgpack.Decoder(dict[str, str])


def decode(decoder: msgspec.msgpack.Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Refused("its message is malformed") from None


@dataclass(slots=True)
class Traffic:
    """What a node has counted. `sent` is the bytes of its requests and replies."""

    sent: int = 0
    refused: int = 0
    dropped: int = 0
    repaired: int = 0
