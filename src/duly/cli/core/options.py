"""The options that commands share, and the reading of their durations and instants."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from duly.model.errors import Misuse
from duly.model.time import to_seconds

CallerOption = Annotated[
    str | None, typer.Option("--caller", metavar="ID", help="Who asks. Default: local.")
]
KeyOption = Annotated[
    str | None,
    typer.Option("--key", metavar="KEY", help="A repeat with this key gets the first answer."),
]
SinceOption = Annotated[
    str | None,
    typer.Option("--since", metavar="TIME", help="Created since a time, or an age such as 2h."),
]
UntilOption = Annotated[
    str | None, typer.Option("--until", metavar="TIME", help="Created before a time, or an age.")
]
AfterOption = Annotated[
    str | None, typer.Option("--after", metavar="ID", help="The last ID of the page before.")
]


_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER = r"\d{1,15}(?:\.\d+)?"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_WITH_UNITS = re.compile(rf"(?:{_PART.pattern})+")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_EXAMPLE = "2030-01-31T09:00:00Z"


def read_duration(text: str, flag: str) -> float:
    """Read `90`, `250ms` or `1h30m` as seconds."""
    if re.fullmatch(_NUMBER, text):
        return to_seconds(float(text), flag)
    if not _WITH_UNITS.fullmatch(text):
        units = ", ".join(_UNITS)
        raise Misuse(f"{flag} must be seconds, or have units ({units}) as 1h30m has; not {text!r}")
    return to_seconds(sum(float(n) * _UNITS[unit] for n, unit in _PART.findall(text)), flag)


def read_period(text: str, flag: str) -> float:
    """Read a retention period. A bare 30 might mean days, and is too costly to take for seconds."""
    if re.fullmatch(_NUMBER, text) and float(text):
        raise Misuse(f"{flag} needs a unit, such as {text}d for days or {text}h for hours")
    return read_duration(text, flag)


def read_instant(text: str, flag: str, or_else: str = "") -> datetime:
    """Read an RFC 3339 time, or a date, which begins at midnight UTC."""
    try:
        instant = datetime.fromisoformat(text.upper())
    except ValueError:
        raise Misuse(f"{flag} must be a time such as {_EXAMPLE}{or_else}, not {text!r}") from None
    if _DATE.fullmatch(text):
        return instant.replace(tzinfo=UTC)
    if instant.tzinfo is None:
        raise Misuse(f"{flag} has no time zone; end it with Z for UTC, or an offset such as +02:00")
    return instant


def read_past(text: str, flag: str) -> datetime:
    """Read an instant, or an age such as `2h`."""
    if _WITH_UNITS.fullmatch(text):
        return datetime.now(UTC) - timedelta(seconds=read_duration(text, flag))
    return read_instant(text, flag, " or an age such as 2h")


def spell(instant: datetime, precision: str = "seconds") -> str:
    """Spell an instant in RFC 3339, no finer than a reader needs."""
    return instant.astimezone(UTC).isoformat(timespec=precision).replace("+00:00", "Z")
