"""Counts unfinished operations on Redis."""

from collections.abc import Sequence

from msgspec import convert

from duly.store.depths import LANES, SAMPLED, Depth, LaneDepth, SerialLane, depth_of
from duly.store.port import share
from duly.store.redis.heads import Head
from duly.store.redis.reading import RedisReading

_RANKS = 5
_LEAST_LANES = 10


class RedisDepths(RedisReading):
    """The methods of `Stats` that count."""

    async def depths(self) -> list[Depth]:
        now, rows = await self._runner.run("depths")
        rows = sorted(row for row in rows if any(row[1:]))
        indexes = {
            name: [f"waiting:{rank}:{name}" for rank, count in enumerate(ranks[:_RANKS]) if count]
            for name, _, _, _, *ranks in rows
        }
        every = [index for some in indexes.values() for index in some]
        answers = await self._runner.run_each("due", every, now, share(len(every)))
        found = dict(zip(every, answers, strict=True))
        lines = sum(map(bool, (count for row in rows for count in row[-_RANKS:])))
        most = max(LANES // 2 // max(lines, 1), _LEAST_LANES)
        depths = []
        for name, running, workflows, parked, *ranks in rows:
            parts = [LaneDepth("", *found[index][:2]) for index in indexes[name]]
            capped = any(found[index][2] for index in indexes[name])
            for rank in (rank for rank, count in enumerate(ranks[_RANKS:]) if count):
                more, lanes = await self._lanes(name, rank, now, most)
                parts, capped = parts + lanes, capped or more
            # No count tells which of the workflows are due. That matters only beside delayed ones.
            asleep = max(min(workflows, sum(ranks) - sum(part.due for part in parts)), 0)
            waiting = parked + sum(ranks) - asleep
            depths.append(depth_of(name, waiting, running, capped, asleep, parts))
        return depths

    async def lines(self, lanes: Sequence[str]) -> dict[str, SerialLane]:
        found = await self._runner.run_each("lines", list(lanes))
        return {lane: SerialLane(*row) for lane, row in zip(lanes, found, strict=True) if row[0]}

    async def _lanes(
        self, name: str, rank: int, now: int, most: int
    ) -> tuple[bool, list[LaneDepth]]:
        more, rows = await self._runner.run("lane_depths", name, rank, now, most, [])
        if more:  # a key that floods its type has many of the newest
            newest = self._get("op:", await self.newest(name, None, SAMPLED))
            named = {convert(head, Head).fair_lane async for _, head, _ in newest} - {None, ""}
            more, rows = await self._runner.run("lane_depths", name, rank, now, most, list(named))
        return more, [LaneDepth(*row) for row in rows]
