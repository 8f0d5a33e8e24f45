"""Tells a process that its store was restored or has failed over, and what that has cost.

The feed stays in order without this; eras.sql sees to that.
"""

import contextlib
import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import asyncpg

from duly.model.time import rfc3339, to_datetime
from duly.store.port import Admission, Refusal
from duly.store.postgres.hosts import Connection

log = logging.getLogger("duly.store")

CHECK_SECONDS = 5  # behind a pooler, a connection outlives its server
RECENT_SECONDS = 3600
REMEMBERED = 1000
_NAMED = 20
_CAUSES = {
    "restore": "was restored from a dump, or moved to another server",
    "failover": "has failed over, or was recovered from a backup",
}
_MISSING = """
SELECT id::text FROM unnest($1::uuid[]) WITH ORDINALITY a (id, n)
WHERE id > (SELECT forgotten FROM duly.server)
  AND NOT EXISTS (SELECT FROM duly.operations o WHERE o.id = a.id OFFSET 0)
  AND NOT EXISTS (SELECT FROM duly.tombstones t WHERE t.operation_id = a.id OFFSET 0)
ORDER BY n DESC
"""
FORGETTING = "UPDATE duly.server SET forgotten = $1 WHERE forgotten < $1"
# A process has a store for each loop, and says each thing once.
_told: set[int] = set()


class EraSurvey(NamedTuple):
    """The present era's offset, and the last restore or failover, if `cause` names one."""

    era: int = 0
    cause: str | None = None
    resumed: int = 0  # the offset of the era that it began
    kept: int = 0  # the last position before that
    kept_at: int | None = None
    age: float = 0  # in seconds


class EraWatch:
    """Looks on each new connection and every few seconds of use, so an idle process asks nothing."""

    def __init__(self, label: str, translate: Callable[[str], str]) -> None:
        self._label = label
        self._translate = translate
        self._last = EraSurvey()
        self._next_check = 0.0
        self._checked: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._acknowledged: deque[str] = deque(maxlen=REMEMBERED)
        self._warned_of = 0

    def admitted(self, admissions: Sequence[Admission], refusals: Sequence[Refusal | None]) -> None:
        """Remember the latest operations that callers were told are stored."""
        pairs = zip(admissions, refusals, strict=True)
        self._acknowledged.extend([each.id for each, refusal in pairs if refusal is None])

    async def check(self, connection: Connection) -> None:
        """Call before other work on a connection, which is left to meet any refusal itself."""
        if connection in self._checked and time.monotonic() < self._next_check:
            return
        self._checked.add(connection)
        self._next_check = time.monotonic() + CHECK_SECONDS
        with contextlib.suppress(asyncpg.PostgresError):
            for row in await connection.fetch(self._translate("SELECT * FROM duly.survey()")):
                await self._compare(EraSurvey(*row), connection)

    def resuming(self, position: int) -> None:
        """Warn a reader that has seen records which the store has lost."""
        last = self._last
        if last.cause and last.kept < position < last.resumed != self._warned_of:
            self._warned_of = last.resumed
            log.warning(
                "a reader's cursor is past the last record that %s kept when it %s: it has read "
                "records that are gone, and goes on with the first that was written since",
                *(self._label, _CAUSES[last.cause]),
            )

    async def _compare(self, found: EraSurvey, connection: Connection) -> None:
        last = self._last
        witnessed = last.era and last.resumed != found.resumed
        if found.cause and (witnessed or found.age < RECENT_SECONDS) and found.resumed not in _told:
            _told.add(found.resumed)
            kept = "It kept no record, so whatever was committed before is lost"
            if found.kept_at is not None:
                at = rfc3339(to_datetime(found.kept_at))
                kept = (
                    f"Its last record from before is of {at}; anything committed later may be lost"
                )
            log.warning(
                "%s %s. %s. Observers and cursors skip nothing; see docs/how-to/failover.md",
                *(self._label, _CAUSES[found.cause], kept),
            )
        if last.era != found.era and self._acknowledged:
            await self._report_missing(connection)
        self._last = found

    async def _report_missing(self, connection: Connection) -> None:
        # An ID begins with its time in milliseconds.
        since = f"{int(time.time() - RECENT_SECONDS) * 1000:012x}"
        ids = [each for each in self._acknowledged if each.replace("-", "") > since]
        rows = await connection.fetch(self._translate(_MISSING), ids)
        if missing := [row[0] for row in rows if row[0] in self._acknowledged]:
            for each in set(missing):
                self._acknowledged.remove(each)
            log.error(
                "%s has lost %d of the last %d operations that this process admitted; "
                "have their callers send them again. The latest: %s",
                *(self._label, len(missing), len(ids), ", ".join(missing[:_NAMED])),
            )
