"""Counts and lists a SQL store's operations, from the indexes that it keeps anyway."""

import json
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from duly.model.states import State
from duly.store.depths import LANES, SAMPLED, Depth, LaneDepth, SerialLane, depth_of
from duly.store.port import COUNTED, share
from duly.store.sql.reading import LAST_ID
from duly.store.sql.script import Database, Rows, Script, fetch, load

SQL = load("duly.store.sql", "stats.sql")
_WAITS = "state <> 'running' AND NOT parked AND rank = place"
_OF_TYPES = SQL["waiting"].format(rows=f"{_WAITS} AND fair_lane IS NULL AND type = name")
_OF_LANES = SQL["waiting"].format(rows=f"{_WAITS} AND fair_lane = name")
_GLANCE = 20


class _Count(NamedTuple):
    """What waits at one rank of a type, or of a lane. It is `full` if there may be more."""

    name: str
    type: str
    sample: str
    earliest: int
    ready: int
    later: int
    asleep: int
    full: bool


def _as_object(names: Collection[str]) -> str:
    return json.dumps(dict.fromkeys(names, 0))


class SqlStats(Database):
    """The methods of `Stats`."""

    @abstractmethod
    async def now(self) -> int:
        """Read the store's clock."""

    async def depths(self) -> list[Depth]:
        return await self.snapshot(_depths(await self.now()))

    async def lines(self, lanes: Sequence[str]) -> dict[str, SerialLane]:
        rows = await self.select(SQL["lines"], _as_object(lanes), share(len(lanes)))
        return {
            lane: SerialLane(first or next_up, behind - (not first))
            for lane, first, next_up, behind in rows
            if first or next_up
        }

    async def newest(self, by: State | str | None, after: str | None, limit: int) -> Sequence[str]:
        given: list[object] = [after or LAST_ID, limit]
        if by is None:
            name = "newest"
        elif not isinstance(by, State):
            name, given = "newest of type", [*given, by]
        elif (name := f"newest {by}") not in SQL:
            name, given = "newest of ending", [*given, by.value]
        rows = await self.select_many(SQL[name], 1, *given)
        return sorted((row[0] for row in rows), reverse=True)


def _depths(now: int) -> Script[list[Depth]]:
    """It must run in one snapshot, or work that moves between two counts would be in neither."""
    running = _by_type((yield from fetch(SQL["running"], COUNTED)))
    waiting = _by_type((yield from fetch(SQL["parked"], COUNTED)))
    capped = {name for each in (running, waiting) if each.total() == COUNTED for name in each}
    sift = bool((yield from fetch(SQL["newest waiting"], LAST_ID, 1)))
    types = [row[0] for row in (yield from fetch(SQL["waiting types"]))]
    plain = yield from _count(_OF_TYPES, types, now, share(len(types)), sift)
    fair, all_seen = yield from _count_lanes(now, sift)
    asleep, parts = Counter[str](), defaultdict(list)
    for it in (*(it._replace(name="") for it in plain), *fair):
        waiting[it.type] += it.ready + it.later - it.asleep
        asleep[it.type] += it.asleep
        parts[it.type].append(LaneDepth(it.name, it.ready, now - it.earliest, it.sample))
        if it.full or (it.name and not all_seen):
            capped.add(it.type)
    return [
        depth_of(name, waiting[name], running[name], name in capped, asleep[name], parts[name])
        for name in sorted(waiting + running + asleep)
    ]


def _count_lanes(now: int, sift: bool) -> Script[tuple[list[_Count], bool]]:
    """Count a little of every lane, and then more of those that have more."""
    lanes = {row[0] for row in (yield from fetch(SQL["fair lanes"], LANES + 1))}
    if not (all_seen := len(lanes) <= LANES):
        lanes |= {row[0] for row in (yield from fetch(SQL["telling lanes"], SAMPLED)) if row[0]}
    counts = yield from _count(_OF_LANES, lanes, now, _GLANCE, sift)
    full = {it.name for it in counts if it.full}
    again = yield from _count(_OF_LANES, full, now, share(len(full)), sift)
    return [it for it in counts if it.name not in full] + again, all_seen


def _count(
    sql: str, names: Collection[str], now: int, most: int, sift: bool
) -> Script[list[_Count]]:
    rows = (yield from fetch(sql, now, most, most * sift, _as_object(names))) if names else ()
    return [_Count._make([*row, most in (row[4], row[5])]) for row in rows]


def _by_type(rows: Rows) -> Counter[str]:
    return Counter({row[0]: row[1] for row in rows})
