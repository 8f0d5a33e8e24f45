"""The names of types, queues and schedules."""

import re

from duly.model.errors import DeclarationError

_NAME = re.compile(r"\w[\w.:/-]{0,199}", re.ASCII)


def check_name(name: object, what: str) -> str:
    """Return the name of a type or a queue."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DeclarationError(
            f"{what} must be 1 to 200 letters, digits and . _ - : /, such as "
            f'"invoice.issue"; got {repr(name)[:60]}'
        )
    return name
