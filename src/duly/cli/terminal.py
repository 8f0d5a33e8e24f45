"""Writes results to stdout, and everything else to stderr. Users' text stays text."""

import json
import re
import sys
from collections.abc import Sequence

# Controls but the newline, what breaks or reorders a line, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out, as JSON would, each character that a terminal might obey."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def one_line(text: str) -> str:
    """As `printable`, for a place where a new line would pass for another row."""
    return printable(text).replace("\n", "\\n")


def say(text: str) -> None:
    """Tell the person something that is not the command's result."""
    print(printable(text), file=sys.stderr, flush=True)


def show_json(data: object) -> None:
    """Print a result as JSON."""
    print(printable(json.dumps(data, ensure_ascii=False, indent=2)), flush=True)


def show_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in columns, one line each."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
