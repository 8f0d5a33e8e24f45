"""Notices that a file would count events a second time, under new IDs.

It judges by a sample of the file's rows, so that it costs one search of the season.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

from duly.model.time import SECOND, rfc3339, to_datetime, to_micros
from duly.seasons.context import Opened, SeasonRefused
from duly.seasons.events import SQL, imports, tally
from duly.seasons.events.event import EventRow
from duly.seasons.events.imports import Import
from duly.seasons.files.reading import EventFile
from duly.seasons.files.spool import Spool

_SAMPLE = 1000
_ENOUGH = 3  # twins, or a tenth of a small sample: fewer may be chance
_MINUTE, _DAY = 60 * SECOND, 86_400 * SECOND


class ImportedBefore(SeasonRefused):
    """The file seems to hold events that the season has under other IDs."""

    code = "season.imported_before"


class Sample:
    """Rows at even steps through a file."""

    def __init__(self) -> None:
        self.rows: list[EventRow] = []
        self._step, self._seen = 1, 0

    def add(self, rows: Sequence[EventRow]) -> None:
        """Take the next rows."""
        self.rows += rows[-self._seen % self._step :: self._step]
        self._seen += len(rows)
        while len(self.rows) > _SAMPLE:
            self.rows, self._step = self.rows[::2], self._step * 2


async def refuse_doubles(opened: Opened, file: EventFile, sample: Sample, spool: Spool) -> None:
    """Raise `ImportedBefore` if the file, or its like, has been imported in another way."""
    ids = [row.event_id for row in sample.rows]
    known = {row[1] for row in await opened.store.select(SQL["by id"], opened.season.id, ids)}
    new = [row for row in sample.rows if row.event_id not in known]
    earlier = [each for each in await imports.of_season(opened) if each.stands]
    same = [each for each in earlier if each.digest == file.digest]
    options, name = file.options.given(), opened.season.name
    if not new or any(each.options == options for each in same):
        return
    remedy = "withdraw the earlier import first, or if these are other events, give --insist"
    for each in same:
        if changed := _changed(each, options):
            raise ImportedBefore(
                f"this file is import {each.number} of season {name!r}, read with another {changed}, "
                f"so its rows would count twice; {remedy}"
            )
    # Two events with IDs of their own are two, and rows without times have too little to compare.
    if file.timeless or (not file.made_ids and file.options.occurred_at is not None):
        return
    if not file.made_ids and not any(each.made_ids for each in earlier):
        return
    twins = await _twins(opened, new, spool)
    if len(twins) >= min(_ENOUGH, len(new) / 10):
        row, at = twins[0]
        raise ImportedBefore(
            f"{len(twins):,} of the {len(new):,} rows that were compared look like events that season "
            f"{name!r} has, and would count twice: {row.account!r} with {row.score:,} at "
            f"{rfc3339(to_datetime(row.occurred_at))} is there at {rfc3339(to_datetime(at))}; "
            f"see `duly season imports {name}`, and {remedy}"
        )


def _changed(earlier: Import, options: Mapping[str, Any]) -> str:
    """The options that differ, of those that change what a row is taken for."""
    if earlier.options.get("table") != options.get("table"):
        return ""
    names = [
        it
        for it in ("columns", "dates", "epoch", "encoding")
        if earlier.options.get(it) != options.get(it)
    ]
    return " and ".join(f"--{name}".replace("columns", "column") for name in names)


async def _twins(opened: Opened, rows: list[EventRow], spool: Spool) -> list[tuple[EventRow, int]]:
    """The rows that are like an event which the file does not hold, each with that event's time."""
    season, alike = opened.season, defaultdict(list)
    for row in rows:
        alike[row.account, row.score].append(row)
    found: dict[str, list[tuple[EventRow, int]]] = defaultdict(list)
    accounts = {row.account for row in rows}
    async for events in tally.pages(opened.store, season.id, season.last_number, accounts):
        for event_id, account, score, at, *_ in events:
            for row in alike.get((account, score), ()):
                if _one_time(row.occurred_at, at):
                    found[event_id].append((row, at))
    if found:
        for event_id in await asyncio.to_thread(_held_by, spool, set(found)):
            del found[event_id]
    times = dict(chain.from_iterable(found.values()))
    return [(row, times[row]) for row in rows if row in times]


def _held_by(spool: Spool, ids: set[str]) -> set[str]:
    with closing(spool.batches()) as batches:
        return {row.event_id for rows in batches for row in rows if row.event_id in ids}


def _one_time(one: int, other: int) -> bool:
    """Whether two times may be one, saved less exactly, in another zone, or with day and month swapped."""
    if (
        one % _MINUTE
        and abs(one - other) <= 14 * 60 * _MINUTE
        and not (one - other) % (30 * _MINUTE)
    ):
        return True
    return any(_cut(at, other) or _cut(other, at) for at in _readings(one))


def _cut(coarse: int, fine: int) -> bool:
    """Whether a time is another one, less its fraction, its seconds or its time of day."""
    return abs(fine - coarse) < 1000 or any(
        coarse % unit == 0 and -SECOND // 2 <= fine - coarse < unit
        for unit in (SECOND, _MINUTE, _DAY)
    )


def _readings(at: int) -> Iterable[int]:
    yield at
    if (time := to_datetime(at)).day <= 12:
        yield to_micros(time.replace(month=time.day, day=time.month), "a time")
