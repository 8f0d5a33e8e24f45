"""Reads the files and the JSON that a command is given."""

import json
import sys
from pathlib import Path
from typing import Any

from duly.model.codec import MAX_BYTES
from duly.model.errors import MalformedValue, Misuse, ValueTooLarge, Violation


def read_json(given: str, flag: str) -> Any:
    """Return the JSON data that a flag holds, or names as `-` or `@FILE`."""
    named = given == "-" or given.startswith("@")
    raw = read_file(given.removeprefix("@"), flag) if named else given
    try:
        return json.loads(raw)
    except (ValueError, RecursionError) as error:
        detail = f" at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else ""
        problem = f"it cannot be read as JSON{detail}; check its quoting, encoding and depth"
        raise MalformedValue(flag, [Violation("", "malformed", problem)]) from None


def read_file(name: str, flag: str) -> bytes:
    """Read a file, or stdin for `-`, but no more of it than could be of use."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Misuse(f"the file of {flag} cannot be read: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        problem = "it is too large; a payload may be 256 KiB, and any other file 1 MiB"
        raise ValueTooLarge(flag, [Violation("", "too_large", problem)])
    return raw
