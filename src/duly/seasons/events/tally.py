"""Which events count, and what they come to, through any number of a season's counter.

Events and rulings never change, so all of this is read in pages, outside any transaction.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from duly.model.time import SECOND, to_micros
from duly.seasons.events import SQL
from duly.seasons.ranking.scoring import Tally, fold
from duly.seasons.rules import Rules
from duly.store.sql.base import SqlStore
from duly.store.sql.script import Rows

EventVerdict: TypeAlias = Literal["counted", "outside", "late", "held"]

_PAGE = 4000
_SPAN = 200_000  # of a query in which the store picks a few events out, or counts them


class Window(NamedTuple):
    """The times that a season's rules accept."""

    opens: int
    closes: int
    deadline: int
    holds_late: bool

    @classmethod
    def of(cls, rules: Rules) -> Self:
        """Read it from the rules."""
        opens, closes = to_micros(rules.opens_at, "time"), to_micros(rules.closes_at, "time")
        return cls(opens, closes, closes + rules.grace_seconds * SECOND, rules.late == "hold")


def verdict(window: Window, occurred_at: int, received_at: int, hold: str | None) -> EventVerdict:
    """How an event falls, before any ruling. A `late` one is discarded; a `held` one may be admitted."""
    opens, closes, deadline, holds_late = window
    if not opens <= occurred_at < closes:
        return "outside"
    if received_at > deadline:
        return "held" if holds_late else "late"
    return "held" if hold else "counted"


@dataclass(frozen=True, slots=True)
class Rulings:
    """Each flagged account's state, and the ID and account of events, by their numbers."""

    flags: dict[str, str] = field(default_factory=dict)
    voided: dict[int, tuple[str, str]] = field(default_factory=dict)
    admitted: dict[int, tuple[str, str]] = field(default_factory=dict)

    @property
    def confirmed(self) -> set[str]:
        """The accounts that are not ranked."""
        return {account for account, state in self.flags.items() if state == "confirmed"}


async def rulings(
    store: SqlStore, season: int, through: int, accounts: Collection[str] | None = None
) -> Rulings:
    """What operators have ruled, on all accounts or on some."""
    if accounts is None:
        rows = await store.select(f"{SQL['rulings']} ORDER BY number", season, through)
    else:
        rows = await store.select(SQL["rulings of"], season, through, list(accounts))
    found = Rulings()
    for _, kind, account, event_id, event_number in sorted(map(tuple, rows)):
        if event_id is None:
            found.flags[account] = kind
        else:
            (found.voided if kind == "void" else found.admitted)[event_number] = event_id, account
    return found


def counting(rules: Rules, ruled: Rulings, events: Rows) -> Rows:
    """Keep those of `pages` that count."""
    window, voided, admitted = Window.of(rules), ruled.voided, ruled.admitted
    return [
        event
        for event in events
        if event[6] not in voided
        and (
            (falls := verdict(window, event[3], event[4], event[5])) == "counted"
            or (falls != "outside" and event[6] in admitted)
        )
    ]


def spans(season: int, through: int) -> Iterator[tuple[int, int, int]]:
    """The season, and the numbers to search after and through, for each of several short queries."""
    return ((season, after, min(after + _SPAN, through)) for after in range(0, through, _SPAN))


def pages(
    store: SqlStore, season: int, through: int, accounts: Collection[str] | None = None
) -> AsyncIterator[Rows]:
    """Yield rows of ID, account, score, both times, hold and number, of all accounts or of some."""
    if accounts is None:
        return _of_all(store, season, through)
    return _of_some(store, SQL["events"], season, through, accounts)


async def _of_some(
    store: SqlStore, sql: str, season: int, through: int, accounts: Collection[str]
) -> AsyncIterator[Rows]:
    for span in spans(season, through):
        yield await store.select(f"{sql} AND account = ANY($4)", *span, list(accounts))


async def _of_all(store: SqlStore, season: int, through: int) -> AsyncIterator[Rows]:
    def read(after: int) -> "asyncio.Task[Rows]":
        span = season, after, min(after + _PAGE, through)
        return asyncio.create_task(store.select_many(SQL["events"], 7, *span))

    ahead = read(0)
    try:
        for after in range(_PAGE, through, _PAGE):
            page, ahead = await ahead, read(after)
            await asyncio.sleep(0)  # so that the store reads on while this page is worked on
            yield page
        yield await ahead
    finally:
        ahead.cancel()  # only if the caller stops early, since it costs a connection


async def tally(
    store: SqlStore,
    season: int,
    rules: Rules,
    ruled: Rulings,
    through: int,
    accounts: Collection[str] | None = None,
) -> dict[str, Tally]:
    """The score of each ranked account, or of some of them."""
    tallies: dict[str, Tally] = {}
    async for events in pages(store, season, through, accounts):
        fold(rules, tallies, counting(rules, ruled, events))
    for account in ruled.confirmed:
        tallies.pop(account, None)
    return tallies


async def events_of(
    store: SqlStore, season: int, account: str, through: int
) -> list[tuple[Any, ...]]:
    """An account's events in order: number, ID, score, both times, shard, position, hold, note."""
    found = _of_some(store, SQL["events in full"], season, through, [account])
    return sorted([tuple(event) async for events in found for event in events])
