"""Elements and values as canonical JSON text, which tells 1, 1.0 and True apart and cannot be mutated."""

import json

from duly.model.errors import Misuse

MAX_TEXT = 256 * 1024
MAX_DEPTH = 32
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode


def to_text(value: object) -> str:
    _check(value, MAX_DEPTH)
    try:
        text = _encode(value)
    except ValueError:
        raise Misuse("JSON cannot hold this number; use a finite one, or a string") from None
    if len(text) > MAX_TEXT:
        raise Misuse(
            "an element or a value is at most 256 KiB of JSON; replicate a reference to it"
        )
    return text


def is_text(text: str) -> bool:
    try:
        return len(text) <= MAX_TEXT and to_text(json.loads(text)) == text
    except (ValueError, RecursionError):
        return False


def is_name(name: object, limit: int) -> bool:
    """Whether `name` is a string of at most `limit` characters that UTF-8 can hold."""
    return (
        isinstance(name, str)
        and len(name) <= limit
        and name.encode(errors="replace").decode() == name
    )


def check_key(key: str) -> str:
    if not is_name(key, 1024):
        raise Misuse("a key must be a Unicode string of at most 1,024 characters")
    return str.__str__(key)


def _check(value: object, depth: int) -> None:
    if value is None or isinstance(value, str | int | float):
        return
    if depth == 0:
        raise Misuse(f"an element or a value nests at most {MAX_DEPTH} deep; flatten it")
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = list(value.values())
    if not isinstance(value, list):
        raise Misuse(
            f"this {type(value).__name__} is not JSON data; "
            "use None, bool, int, float, str, lists, and dicts with string keys"
        )
    for item in value:
        _check(item, depth - 1)
