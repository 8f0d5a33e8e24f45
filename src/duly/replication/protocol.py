"""What nodes say to each other, and the encrypted frames that carry it.

Every request has one reply, and is safe to repeat. Every frame proves that its sender has the key.

Each end sends a fresh nonce. The connection's own key is made of the cluster's, both nonces and the
ID of the node that listens. Each frame is sealed with AES-256-GCM under its direction and its number.
So a recorded frame is worthless on any other connection, in any other place, or from any other node.
A frame's length is sealed apart, so that no stranger makes a node wait for a large body.
"""

import asyncio
import hashlib
import hmac
import itertools
import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar

import msgspec

from duly.model.errors import Misuse, install_line

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

MAX_FRAME = 64 * 2**20
_GREETING = b"duly-gossip/2\n"
_NONCE = _TAG = 16
_LENGTH = 4
_FRAME_NUMBER = 11  # with the byte for the part, the 12 of a GCM nonce


class Unacceptable(Exception):
    """What arrived cannot be accepted. The message never quotes it."""


def gossip_key(hash_key: bytes) -> bytes:
    """The key of the nodes that share a store. It tells nothing of the store's own."""
    return hmac.digest(hash_key, b"gossip", hashlib.sha256)


def cipher() -> "type[AESGCM]":
    """Return the cipher, or refuse. Only a node needs it: elsewhere replicated values are local."""
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    except ModuleNotFoundError:
        raise Misuse(
            "a node with a Replicator or a Registry encrypts what it sends, which needs "
            f"cryptography; run {install_line('encryption')}"
        ) from None
    return AESGCM


class Channel:
    """Frames in both directions."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, key: bytes, dialled: bool
    ) -> None:
        self._reader, self._writer, self._cipher = reader, writer, cipher()(key)
        self._outward = itertools.count(int(dialled), 2)
        self._inward = itertools.count(int(not dialled), 2)

    @classmethod
    async def open(
        cls,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        key: bytes,
        listener_id: str,
        *,
        dialled: bool,
    ) -> Self:
        """Return once the other end has proved itself, with an empty frame."""
        ours = secrets.token_bytes(_NONCE)
        writer.write(_GREETING + ours)
        if await reader.readexactly(len(_GREETING)) != _GREETING:
            raise Unacceptable("it does not speak this version of Duly's gossip")
        theirs = await reader.readexactly(_NONCE)
        nonces = ours + theirs if dialled else theirs + ours
        own_key = hmac.digest(key, nonces + listener_id.encode(), hashlib.sha256)
        channel = cls(reader, writer, own_key, dialled)
        if dialled:
            channel.send(b"")
        await channel.receive()
        if not dialled:
            channel.send(b"")
        return channel

    def send(self, body: bytes) -> int:
        """Hand a frame to the transport without waiting, and return its size."""
        number, length = next(self._outward), len(body).to_bytes(_LENGTH)
        frame = self._seal(number, b"L", length) + self._seal(number, b"B", body)
        self._writer.write(frame)
        return len(frame)

    async def receive(self) -> bytes:
        """Return the body of the next frame."""
        number = next(self._inward)
        length = await self._unseal(number, b"L", _LENGTH)
        if int.from_bytes(length) > MAX_FRAME:
            raise Unacceptable(f"its message is over {MAX_FRAME >> 20} MiB")
        return await self._unseal(number, b"B", int.from_bytes(length))

    def _seal(self, number: int, part: bytes, content: bytes) -> bytes:
        return self._cipher.encrypt(number.to_bytes(_FRAME_NUMBER) + part, content, None)

    async def _unseal(self, number: int, part: bytes, size: int) -> bytes:
        from cryptography.exceptions import InvalidTag

        data = await self._reader.readexactly(size + _TAG)
        try:
            return self._cipher.decrypt(number.to_bytes(_FRAME_NUMBER) + part, data, None)
        except InvalidTag:
            raise Unacceptable(
                "its message is not sealed for this node with this store's key"
            ) from None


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
        raise Unacceptable("its message is malformed") from None


@dataclass(slots=True)
class Traffic:
    """What a node has counted. `sent` is the bytes of its requests and replies."""

    sent: int = 0
    refused: int = 0
    dropped: int = 0
    repaired: int = 0
