"""Purges, holds, tombstones and the audit log on Redis."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, TypedDict

from msgspec import convert
from redis import exceptions

from duly.model.ids import new_id
from duly.model.options import Options
from duly.model.retention import Part
from duly.model.time import to_datetime
from duly.store.audit_log import AuditEntry, Tombstone
from duly.store.port import REPLAY_KEY
from duly.store.redis.errors import DRIVER_ERRORS, explain
from duly.store.redis.heads import Head
from duly.store.redis.reading import RedisReading
from duly.store.redis.runner import MOST_ITEMS, ScriptRunner
from duly.store.retention import (
    Cutoffs,
    EndedOperation,
    Hold,
    Lineage,
    PurgeEntry,
    Remnant,
    Swept,
    Tally,
    due_parts,
    tally,
    without_message,
)

# A purge reads each record that it removes, and Redis does nothing else meanwhile.
MOST_RECORDS = 10_000
_REWRITE_SECONDS = 60
_REWRITE_POLL = 0.05


class _Bared(TypedDict):
    """The options that stay when a value goes, and the terms under which it was listed."""

    options: str
    terms: list[str]


class _Order(TypedDict):
    """Tells `purge.lua` to take `parts` of the endings still at `mask`, and count `kinds`."""

    ids: list[str]
    mask: int
    parts: int
    kinds: list[str]
    bare_error: str
    bared: dict[str, _Bared]  # by ID


class RedisRetention(RedisReading):
    """The methods of `RetentionStore` and `AuditLog`."""

    async def endings(self, mask: int, since: int, until: int, limit: int) -> list[EndedOperation]:
        rows = await self._runner.run("endings", mask, since, until, limit)
        return [EndedOperation(*row) for row in rows]

    async def count_expired_keys(self) -> int:
        total, start = await self._runner.run("count", "expiry", None, None, MOST_ITEMS)
        while start:
            more, start = await self._runner.run("count", "expiry", start, None, MOST_ITEMS)
            total += more
        return int(total)

    async def keys_overdue(self) -> int:
        return int(await self._runner.run("purge_keys_overdue"))

    async def purge(
        self, ids: Sequence[str], cutoffs: Cutoffs, actor: str, above: Sequence[str] = ()
    ) -> Swept:
        swept = Swept(len(ids))
        # With no IDs too, for the records that an interrupted purge has left.
        for at in range(0, len(ids) or 1, MOST_ITEMS):
            orders, more = await self._orders(ids[at : at + MOST_ITEMS], cutoffs), True
            while more:
                given = orders, actor, new_id(), REPLAY_KEY, MOST_RECORDS, above if orders else ()
                if (answer := await self._runner.run("purge", *given)) is None:
                    return swept._replace(barred=True)
                taken, counts, more = answer
                swept, orders = _sum(swept, Swept(0, taken, Tally(**json.loads(counts)))), []
        return swept

    async def replays(self, ids: Sequence[str]) -> dict[str, str]:
        return {name: key[1] async for name, key, _ in self._get(f"key:{REPLAY_KEY}", ids)}

    async def purge_keys(self, limit: int, actor: str) -> Swept:
        count = 0
        while count < limit and await self._runner.run("earliest", "expiry", None, 1):
            room = min(limit - count, MOST_ITEMS)
            count += await self._runner.run("purge_keys", room, actor, new_id())
        return Swept(count, count, Tally(idempotency=count))

    async def lineages(self, ids: Sequence[str]) -> dict[str, Lineage]:
        return {
            name: Lineage(*(field or None for field in fields[5:]))
            async for name, fields, _ in self._get("tombstone:", ids)
        }

    async def remnants(self, since: int, until: int, limit: int) -> list[Remnant]:
        rows = await self._purged("tombstones", since, until, limit)
        return [Remnant._make(field or None for field in row) for row in rows]

    async def live_chains(self, roots: Sequence[str]) -> set[str]:
        answers = await self._runner.run_each("purge_chains", list(roots))
        return {root for root, live in zip(roots, answers, strict=True) if live}

    async def delete_remnants(self, remnants: Sequence[Remnant]) -> int:
        return sum(await self._runner.run_each("purge_tombstones", [it[:2] for it in remnants]))

    async def purge_entries(self, since: int, until: int, limit: int) -> list[PurgeEntry]:
        return [PurgeEntry(*row) for row in await self._purged("entries", since, until, limit)]

    async def delete_purge_entries(self, entries: Sequence[PurgeEntry]) -> int:
        return sum(await self._runner.run_each("purge_entries", entries))

    async def scrub(self) -> str | None:
        return await rewrite_log(self._runner)

    async def place_hold(self, operation_id: str, reason: str, actor: str) -> Hold | None:
        made = await self._runner.run("hold", operation_id, new_id(), reason, actor, new_id())
        return Hold(operation_id, reason, actor, to_datetime(made[0]), made[1]) if made else None

    async def release_hold(self, operation_id: str, hold_id: str, actor: str) -> bool:
        return bool(await self._runner.run("hold", operation_id, hold_id, None, actor, new_id()))

    async def holds(self, ids: Sequence[str] | None = None) -> list[Hold]:
        if ids is None:
            ids = [name async for page in self._walk("holds", None, MOST_ITEMS) for name in page]
        found = []
        async for name, stored, _ in self._get("hold:", sorted(set(ids))):
            fields: Any = iter([*stored, name])  # a hold of format 1 lacks its ID
            for reason, actor, at, hold_id in zip(fields, fields, fields, fields, strict=False):
                found.append(Hold(name, reason, actor, to_datetime(at), hold_id))
        return sorted(found, key=lambda hold: (hold.operation_id, hold.id))

    async def audit(self, entries: Sequence[AuditEntry]) -> None:
        await self._runner.run_each("audit", _rows(entries))

    async def dismiss(self, entries: Sequence[AuditEntry]) -> int:
        return sum(await self._runner.run_each("dismiss", _rows(entries)))

    async def audit_log(
        self,
        after: str | None = None,
        limit: int = 100,
        operation_id: str | None = None,
        *,
        backward: bool = False,
    ) -> list[AuditEntry]:
        index = "audit" if operation_id is None else f"audit:{operation_id}"
        async for name, entry, _ in self._get("audit:", [after] if after else []):
            after = entry[5] if entry[5:] else name  # its place, which ends with its ID
        ids = [place[-36:] for place in await self._first(index, after, limit, backward=backward)]
        return [
            AuditEntry(action, actor, subject, json.loads(data), name, to_datetime(at))
            async for name, (action, actor, subject, data, at, *_), _ in self._get("audit:", ids)
        ]

    async def tombstones(self, ids: Sequence[str]) -> dict[str, Tombstone]:
        return {
            name: Tombstone(name, owner, kind, Part(parts), at, audit_id)
            async for name, (owner, kind, parts, at, audit_id, *_), _ in self._get(
                "tombstone:", ids
            )
        }

    async def _orders(self, ids: Sequence[str], cutoffs: Cutoffs) -> list[_Order]:
        """Say what is due of these operations, held or not."""
        alike: dict[tuple[int, Part, str], list[str]] = defaultdict(list)
        bared: dict[str, _Bared] = {}
        due = cache(lambda mask, ended_at: due_parts(mask, ended_at, cutoffs))
        async for name, fields, _ in self._get("op:", list(dict.fromkeys(ids))):
            head = convert(fields, Head)
            if head.ended_at and (parts := due(head.purged, head.ended_at)):
                alike[head.purged, parts, head.error and without_message(head.error)].append(name)
                if head.options:
                    options = Options.load(head.options)
                    if (bare := options.without_value()) != options:
                        bared[name] = _Bared(
                            options=bare.dump() or "", terms=list(options.index_terms)
                        )
        return [
            _Order(
                ids=group,
                mask=mask,
                parts=int(parts),
                kinds=_kinds(parts),
                bare_error=error,
                bared={name: bared[name] for name in group if name in bared},
            )
            for (mask, parts, error), group in alike.items()
        ]

    async def _purged(self, kind: str, since: int, until: int, limit: int) -> Any:
        """List what purges have left, once that of format 1 is in the indexes too."""
        while (rows := await self._runner.run("purged", kind, since, until, limit)) is None:
            await self._runner.run("purge_index", MOST_ITEMS)
        return rows


@cache
def _kinds(parts: Part) -> list[str]:
    return list(tally(parts).counts())


def _rows(entries: Sequence[AuditEntry]) -> list[tuple[str | None, ...]]:
    return [(e.id, e.action, e.actor, e.operation_id, json.dumps(dict(e.data))) for e in entries]


def _sum(a: Swept, b: Swept) -> Swept:
    return Swept(a.found + b.found, a.taken + b.taken, a.tally + b.tally)


async def rewrite_log(runner: ScriptRunner) -> str | None:
    """Have Redis rewrite its append-only file, which holds every value since the last rewrite.

    Waits for a rewrite that starts after this call, and returns a warning if Redis will not do one.
    """
    try:
        problem = await _rewrite(runner)
    except exceptions.ResponseError as error:  # a hosted Redis may keep the command to itself
        problem = str(error)
    except DRIVER_ERRORS as error:
        raise explain(error, runner.address.label) from None
    return problem and (
        f"the old data is still in the append-only file of {runner.address.label} ({problem}); "
        "it goes with the next BGREWRITEAOF"
    )


async def _rewrite(runner: ScriptRunner) -> str | None:
    deadline, asked = asyncio.get_running_loop().time() + _REWRITE_SECONDS, False
    while asyncio.get_running_loop().time() < deadline:
        info: bytes = await runner.pool.send("INFO", "persistence", repeat=True)
        if b"aof_enabled:0" in info:
            return None
        # One that was under way already has copied the data from before the deletion.
        if b"aof_rewrite_in_progress:1" in info or b"aof_rewrite_scheduled:1" in info:
            await asyncio.sleep(_REWRITE_POLL)
        elif asked:
            return None if b"aof_last_bgrewrite_status:ok" in info else "its rewrite failed"
        else:
            try:
                await runner.pool.send("BGREWRITEAOF")
            except exceptions.ResponseError as error:
                if "already in progress" not in str(error):  # that one began after the deletion
                    raise
            asked = True
    return f"its rewrite has not ended in {_REWRITE_SECONDS} s"
