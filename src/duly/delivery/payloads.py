"""JSON payloads that come as text, which are kept as their client wrote them."""

from typing import Any

import msgspec
from msgspec import Raw
from pydantic_core import from_json

_MEMBERS = msgspec.json.Decoder(dict[str, Raw])
_MEMBERS_OF_EACH = msgspec.json.Decoder(list[dict[str, Raw]])
_EXACT = msgspec.json.Decoder(float_hook=Raw)


def read(text: bytes) -> Any:
    """The data in strict JSON. Raises ValueError, which does not quote the text."""
    return from_json(text, allow_inf_nan=False)


def as_written(text: bytes) -> Raw:
    """A `payload` that is delivered as this very text. Raises as `read` does."""
    read(text)
    return Raw(text)


def restore(message: dict[str, Any], text: bytes) -> None:
    """Give a message that was read from `text` its payload as it stands there."""
    _restore(message, _MEMBERS.decode(text))


def restore_each(messages: list[dict[str, Any]], text: bytes) -> None:
    """Do as `restore` does for the messages that were read from a batch."""
    written = _MEMBERS_OF_EACH.decode(_MEMBERS.decode(text)["messages"])
    for message, members in zip(messages, written, strict=True):
        _restore(message, members)


def _restore(message: dict[str, Any], members: dict[str, Raw]) -> None:
    # A null has one spelling, and beside `payload_base64` it means that there is no `payload`.
    if message.get("payload") is not None:
        message["payload"] = members["payload"]


def canonical(text: str) -> str:
    """One spelling for all that differ in key order, spacing or escapes. No digit is lost."""
    return msgspec.json.encode(_EXACT.decode(text), order="sorted").decode()
