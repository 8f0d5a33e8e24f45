"""A dry run: stores each batch as an import would, and rolls its transaction back."""

import heapq
from collections.abc import Mapping, Sequence

from duly.seasons.context import Opened, locking
from duly.seasons.events import SQL, ingest, tally
from duly.seasons.events.event import EventRow
from duly.seasons.events.storing import Receipt, storing
from duly.seasons.ranking.scoring import Tally, fold, ranking, sort_key
from duly.seasons.ranking.standings import Standing
from duly.store.sql.script import Rows, Script, Statement

TOP = 10


class _RolledBack(Exception):
    def __init__(self, receipt: Receipt, events: Rows) -> None:
        self.receipt, self.events = receipt, events


class Rehearsal:
    """The scores that a season would have after some batches, which come in the order of their IDs."""

    def __init__(self, opened: Opened, ruled: tally.Rulings, scores: dict[str, Tally]) -> None:
        self._opened, self._ruled, self._scores = opened, ruled, scores
        self._last: list[EventRow] = []

    @classmethod
    async def begin(cls, opened: Opened) -> "Rehearsal":
        """Start from the events that the season has."""
        store, season = opened.store, opened.season
        ruled = await tally.rulings(store, season.id, season.last_number)
        return cls(
            opened,
            ruled,
            await tally.tally(store, season.id, opened.rules, ruled, season.last_number),
        )

    async def store(self, rows: Sequence[EventRow]) -> Receipt:
        """Say what would become of a batch."""
        try:
            await self._opened.store.transact(
                self._trying(rows, await ingest.objections(self._opened, rows))
            )
        except _RolledBack as tried:
            rules = self._opened.rules
            fold(rules, self._scores, tally.counting(rules, self._ruled, tried.events))
            self._last = [
                next(row for row in [*self._last, *rows] if row.event_id == rows[-1].event_id)
            ]
            return tried.receipt
        raise AssertionError("a rehearsal was committed")

    def top(self) -> list[Standing]:
        """The first lines of the standings."""
        rules, unranked = self._opened.rules, self._ruled.confirmed
        scores = (
            (*sort_key(rules, own), account, own[0])
            for account, own in self._scores.items()
            if account not in unranked
        )
        lines = ranking(rules, heapq.nsmallest(TOP, scores))
        return [Standing(rank=it.rank, account=it.account, score=it.score) for it in lines]

    def _trying(self, rows: Sequence[EventRow], objections: Mapping[int, str]) -> Script[None]:
        if self._last:  # the batch before may have ended on the ID that this one begins with
            yield from storing(self._opened, self._last, {})
        season = yield from locking(self._opened.season)
        receipt = yield from storing(self._opened, rows, objections)
        span = season.id, season.last_number, season.last_number + len(rows)
        raise _RolledBack(receipt, (yield Statement(SQL["events"], span)))
