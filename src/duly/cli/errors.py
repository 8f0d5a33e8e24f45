"""The one table from errors to messages and exit codes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from duly.cli.terminal import say
from duly.model.errors import DulyError, Misuse

DONE, REFUSED, MISUSED = 0, 1, 2

# The first row that fits wins. Anything else is a bug, and keeps its traceback.
_EXIT_CODES: dict[type[Exception], int] = {
    Misuse: MISUSED,
    DulyError: REFUSED,
}


@contextmanager
def explained() -> Iterator[None]:
    """Turn an expected error into its message and its exit code."""
    try:
        yield
    except tuple(_EXIT_CODES) as error:
        say("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
