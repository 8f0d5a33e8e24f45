"""Writes results to stdout, and everything else to stderr. Users' text stays text."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Sequence

from duly.model.errors import Misuse

# Controls but the newline, what breaks or reorders a line, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LEVELS = ("debug", "info", "warning", "error")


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


def start_logging() -> None:
    """Log to stderr: Duly from `DULY_LOG` up, and others as the app sets them, or from warnings."""
    level = os.environ.get("DULY_LOG", "").lower() or "info"
    if level not in _LEVELS:
        raise Misuse(f"DULY_LOG must be one of {', '.join(_LEVELS)}, not {level!r}")
    logging.getLogger("duly").setLevel(level.upper())
    # As the last resort, it gives way to any logging that the app sets up, and doubles no line.
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(_Lines("%(asctime)s %(levelname)-7s [%(process)d] %(message)s"))


class _Lines(logging.Formatter):
    """Indents a record's later lines, so that none can pass for a record."""

    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))

    def format(self, record: logging.LogRecord) -> str:
        return re.sub(r"\n(?! {4})", "\n    ", printable(super().format(record)))
