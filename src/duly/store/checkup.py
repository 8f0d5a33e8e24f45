"""What a check of a store finds. Each store's `checkup.py` has the checks that only it can make."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

_FEWEST_FREE = 5  # connections: a worker, and one more process


class CheckResult(NamedTuple):
    """A problem loses or stops work. A warning may be the operator's choice."""

    status: Literal["ok", "warning", "problem"]
    found: str
    remedy: str | None = None


def ok(found: str) -> CheckResult:
    """Nothing is to be done."""
    return CheckResult("ok", found)


def warning(found: str, remedy: str) -> CheckResult:
    """Something is worth knowing."""
    return CheckResult("warning", found, remedy)


def problem(found: str, remedy: str) -> CheckResult:
    """Something must be mended."""
    return CheckResult("problem", found, remedy)


Check: TypeAlias = Callable[[], Awaitable[CheckResult]]


class ServerPath(NamedTuple):
    """How a server is reached. `remedy` says how to have it encrypted and verified."""

    hosts: tuple[str, ...]  # names, addresses, or the paths of sockets
    encrypted: bool
    verified: bool
    remedy: str


@dataclass(frozen=True, slots=True)
class Checkup:
    """What a store tells of itself, and its own checks by name. None of them writes."""

    software: str
    link: ServerPath | None  # None for a file
    room: int | None  # free bytes, where a client can tell
    checks: Mapping[str, Check]


def headroom(used: int, most: int, setting: str) -> CheckResult:
    """Judge how many connections are left."""
    found, free = f"{used:,} of the {most:,} that {setting} allows are in use", most - used
    remedy = f"raise {setting}, or run fewer processes"
    if free < _FEWEST_FREE:
        return problem(found, remedy)
    return warning(found, remedy) if free < most / 5 else ok(found)


def spell_bytes(count: float) -> str:
    """As `1.2 GB`."""
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB")):
        if count >= 10**power:
            return f"{count / 10**power:,.1f} {unit}"
    return f"{count / 1000:.1f} kB"
