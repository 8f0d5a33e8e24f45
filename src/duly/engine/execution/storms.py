"""Keeps many failures that are alike from flooding the log: a few are shown, and the rest counted."""

import asyncio
import contextlib
import logging
import re
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from duly.engine.runtime.session import Session

log = logging.getLogger("duly.attempt")

SHOWN = 3
WORDINGS = 10  # of one failure, each of which is shown once
MOST_KINDS = 1000
COUNT_SECONDS = 10
QUIET_SECONDS = 60  # without a failure of a kind, after which it is news again
_WITH_DIGITS = re.compile(r"\b[^\W\d]*\d\w*")
_FRAME = re.compile(r'^[ |]*File ".*', re.MULTILINE)
_CLASS = re.compile(r"^[\w.<>]+(?=:|$)", re.MULTILINE)


class Likeness(NamedTuple):
    """What failures that are alike share."""

    type: str
    state: str
    code: str
    level: int
    place: int  # from `place_of`


def place_of(traceback: str) -> int:
    """Tell tracebacks apart by their frames and the class that was raised, and not by its message."""
    frames = _FRAME.findall(traceback)
    raised = _CLASS.search(traceback, traceback.rfind(frames[-1])) if frames else None
    return hash((*frames, raised and raised[0]))


@dataclass(slots=True)
class _Storm:
    seen_at: float = 0
    shown: int = 0
    wordings: set[int] = field(default_factory=set)
    hidden: int = 0  # since the last count was logged
    latest: str = ""


class Storms:
    """The recent kinds of failure on one session, the least recent first."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._storms: dict[Likeness, _Storm] = {}
        self._counting = False

    def shows(self, kind: Likeness, message: str, line: str) -> bool:
        """Say whether a failure is to be logged, or else count it. `line` tells it in brief."""
        now, storm = time.monotonic(), self._storms.pop(kind, None)
        if storm is None or (now - storm.seen_at > QUIET_SECONDS and not storm.hidden):
            storm = _Storm()
        if len(self._storms) >= MOST_KINDS:
            oldest = next(iter(self._storms))
            _log_count(oldest, self._storms.pop(oldest))
        self._storms[kind], storm.seen_at = storm, now
        known = len(storm.wordings)
        if known < WORDINGS:
            storm.wordings.add(hash(_WITH_DIGITS.sub("", message)))
        if storm.shown < SHOWN or len(storm.wordings) > known:
            storm.shown += 1
            return True
        storm.hidden, storm.latest = storm.hidden + 1, line
        if not self._counting:
            self._counting = True
            self._session.spawn(self._count_later())
        return False

    async def _count_later(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(COUNT_SECONDS):
                    await self._session.closing.wait()
        finally:
            self._counting = False
            for kind, storm in self._storms.items():
                _log_count(kind, storm)


def _log_count(kind: Likeness, storm: _Storm) -> None:
    if storm.hidden:
        extra = {"operation_type": kind.type, "count": storm.hidden}
        text = "%s more attempts ended alike, and are not logged; the latest: %s"
        log.log(kind.level, text, f"{storm.hidden:,}", storm.latest, extra=extra)
        storm.hidden, storm.latest = 0, ""
