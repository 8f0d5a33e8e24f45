"""Purges, holds, tombstones and the audit log, on every SQL store."""

import json
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from duly.model.errors import StoreError
from duly.model.ids import new_id
from duly.model.options import Options
from duly.model.retention import EVERYTHING, Part
from duly.model.time import to_datetime
from duly.store.audit_log import AuditEntry, Tombstone
from duly.store.port import REPLAY_KEY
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
from duly.store.sql.reading import SQL
from duly.store.sql.script import Database, Rows, Script, Statement, load


def auditing(entries: Sequence[AuditEntry]) -> Script[None]:
    """Append entries, within a larger transaction."""
    for e in entries:
        data = json.dumps(dict(e.data), separators=(",", ":"))
        yield Statement(SQL["insert audit"], (e.id, e.action, e.actor, e.operation_id, data))


_SQL = load("duly.store.sql", "retention.sql")
_NUMBERED = 2000  # audit entries by one read
# IDs by their mask, the parts to take, and the error that stays if it changes.
_Groups: TypeAlias = dict[tuple[int, Part, str | None], list[str]]


class SqlRetention(Database):
    """The methods of `RetentionStore` and `AuditLog`."""

    async def audit(self, entries: Sequence[AuditEntry]) -> None:
        await self.transact(auditing(entries))

    async def audit_log(
        self,
        after: str | None = None,
        limit: int = 100,
        operation_id: str | None = None,
        *,
        backward: bool = False,
    ) -> list[AuditEntry]:
        caught_up = await self._number_entries(max(limit, _NUMBERED))
        beyond, order = ("<", "DESC") if backward else (">", "ASC")
        numbered, rest, given = "a.number IS NOT NULL", "a.number IS NULL", []
        if after is not None:
            [(number, last)] = await self.select(_SQL["place of entry"], after, int(not backward))
            given, rest = [after], f"{rest} AND a.id {beyond} $1"
            if number is not None:
                numbered = f"a.number {beyond} {int(number)}"
                rest = f"a.number IS NULL AND a.id <> $1 AND {str(not backward).lower()}"
            elif backward:  # it is unnumbered, and another reader may be numbering meanwhile
                numbered += f" AND (a.number <= {int(last)} OR a.id < $1)"
            else:
                numbered = f"a.number > {int(last)} AND a.id > $1"
        about = ""
        if operation_id is not None:
            given.append(operation_id)
            about = f"AND a.operation_id = ${len(given)}"
        sql = _SQL["page of entries"].format(
            numbered=f"{numbered} {about}",
            rest=f"{rest} {about} AND {str(not caught_up).lower()}",
            order=order,
            limit=int(limit),
        )
        return [
            AuditEntry(action, actor, subject, json.loads(data), entry_id, to_datetime(at))
            for action, actor, subject, data, entry_id, at in await self.select(sql, *given)
        ]

    async def _number_entries(self, most: int) -> bool:
        """Number the oldest of the new audit entries, and say whether that was all of them."""
        ids = [row[0] for row in await self.select(_SQL["unnumbered entries"], most)]
        try:
            if ids:
                await self.transact(_numbering(ids))
        except StoreError:  # a connection that cannot write may still read
            return False
        return len(ids) < most

    async def tombstones(self, ids: Sequence[str]) -> dict[str, Tombstone]:
        rows = await self.select(SQL["tombstones"], list(ids))
        return {r[0]: Tombstone(r[0], r[1], r[2], Part(r[3]), r[4], r[5]) for r in rows}

    async def endings(self, mask: int, since: int, until: int, limit: int) -> list[EndedOperation]:
        rows = await self._by_time("earliest endings", 4, mask, since, until, limit)
        return [EndedOperation(*row) for row in rows]

    async def count_expired_keys(self) -> int:
        return int((await self.select(_SQL["count expired keys"]))[0][0])

    async def keys_overdue(self) -> int:
        return sum(max(overdue, 0) for *_, overdue in await self.select(_SQL["expired keys"], 1))

    async def purge(
        self, ids: Sequence[str], cutoffs: Cutoffs, actor: str, above: Sequence[str] = ()
    ) -> Swept:
        if not ids:
            return Swept()
        return await self.transact(_purging(list(ids), cutoffs, actor, list(above)))

    async def replays(self, ids: Sequence[str]) -> dict[str, str]:
        rows = await self.select(_SQL["replays"], [REPLAY_KEY + each for each in ids])
        return {digest.removeprefix(REPLAY_KEY): replay for digest, replay in rows}

    async def purge_keys(self, limit: int, actor: str) -> Swept:
        expired = await self.select_many(_SQL["expired keys"], 3, limit)
        return await self.transact(_purging_keys(expired, actor)) if expired else Swept()

    async def lineages(self, ids: Sequence[str]) -> dict[str, Lineage]:
        return {row[0]: Lineage(*row[1:]) for row in await self.select(_SQL["lineages"], list(ids))}

    async def remnants(self, since: int, until: int, limit: int) -> list[Remnant]:
        return [Remnant(*row) for row in await self._by_time("remnants", 7, since, until, limit)]

    async def live_chains(self, roots: Sequence[str]) -> set[str]:
        return {row[0] for row in await self.select_many(_SQL["live chains"], 1, list(roots))}

    async def delete_remnants(self, remnants: Sequence[Remnant]) -> int:
        return await self.transact(_deleting("tombstones", [it.id for it in remnants]))

    async def purge_entries(self, since: int, until: int, limit: int) -> list[PurgeEntry]:
        rows = await self._by_time("purge entries", 2, since, until, limit)
        return [PurgeEntry(*row) for row in rows]

    async def delete_purge_entries(self, entries: Sequence[PurgeEntry]) -> int:
        return await self.transact(_deleting("entries", [it.id for it in entries]))

    async def scrub(self) -> str | None:
        """A server decides by itself when it overwrites dead rows and its log."""
        return None

    async def place_hold(self, operation_id: str, reason: str, actor: str) -> Hold | None:
        return await self.transact(_holding(operation_id, reason, actor))

    async def release_hold(self, operation_id: str, hold_id: str, actor: str) -> bool:
        return await self.transact(_releasing(operation_id, hold_id, actor))

    async def holds(self, ids: Sequence[str] | None = None) -> list[Hold]:
        where, given = ("", []) if ids is None else ("WHERE operation_id = ANY($1)", [list(ids)])
        rows = await self.select(f"{_SQL['holds']} {where} ORDER BY h.operation_id, h.id", *given)
        return [_to_hold(row) for row in rows]

    async def _by_time(self, name: str, width: int, *parameters: Any) -> Rows:
        return sorted(await self.select_many(_SQL[name], width, *parameters), key=itemgetter(1))


def _purging(ids: list[str], cutoffs: Cutoffs, actor: str, above: list[str]) -> Script[Swept]:
    """Operations that fare alike share their statements. Only one with options has an inbox or tags."""
    [(_, with_options)] = yield _run("lock", ids + above)
    if above and (yield _run("count holds", above))[0][0]:
        return Swept(len(ids), barred=True)
    alike, held = yield from _grouping(ids, cutoffs)
    total = sum(
        (tally(parts, len(group)) for (_, parts, _), group in alike.items()), Tally(held=held)
    )
    if alike:
        audit_id = yield from _recording(total, actor)
        for (mask, parts, error), group in alike.items():
            yield from _removing(group, mask, parts, error, audit_id, with_options > 0)
    return Swept(len(ids), sum(map(len, alike.values())), total)


def _grouping(ids: list[str], cutoffs: Cutoffs) -> Script[tuple[_Groups, int]]:
    """Return what is due, and how many are held.

    Most batches are one group, which one row shows. On SQLite, each row read waits for the GIL.
    """
    [(count, mask, highest, first, last, errors, holds)] = yield _run("endings in sum", ids)
    if count == len(ids) and mask == highest and not holds:
        parts = due_parts(mask, last, cutoffs)
        same = parts == due_parts(mask, first, cutoffs)
        if parts and same and not (errors and _bares_error(mask, parts)):
            return {(mask, parts, None): ids}, 0
    alike: _Groups = defaultdict(list)
    held = 0
    for operation_id, mask, ended_at, error, hold in (yield _run("endings", ids)):
        parts = due_parts(mask, ended_at, cutoffs)
        if parts and hold:
            held += 1
        elif parts:
            bare = without_message(error) if error and _bares_error(mask, parts) else None
            alike[mask, parts, bare].append(operation_id)
    return alike, held


def _bares_error(mask: int, parts: Part) -> bool:
    return Part.JOURNAL in parts and mask | parts != EVERYTHING


def _removing(
    ids: list[str], mask: int, parts: Part, error: str | None, audit_id: str, options: bool
) -> Script[None]:
    if Part.DEAD_LETTER in parts:
        parts |= EVERYTHING
    gone = Part(mask) | parts
    if Part.DEAD_LETTER in parts or (options and EVERYTHING in gone):
        yield _run("delete keys", [REPLAY_KEY + operation_id for operation_id in ids])
    if options and Part.PAYLOAD in parts:
        yield _run("delete inboxes", ids)
        yield _run("delete signals", ids)
        yield _run("delete tags", ids)
    yield _run("leave tombstones", ids, int(gone), audit_id)
    if Part.OUTCOME in parts:
        yield _run("clear answers", ids)
    if Part.JOURNAL in parts:
        yield _run("delete records", ids)
    if EVERYTHING in gone:
        yield _run("delete endings", ids)
        yield _run("delete operations", ids)
        return
    if Part.PAYLOAD in parts:
        yield _run("clear values", ids)
        if options:
            yield from _baring_options(ids)
    yield _run("mark endings", ids, int(gone), Part.OUTCOME not in gone, error)


def _baring_options(ids: list[str]) -> Script[None]:
    alike: dict[str | None, list[str]] = defaultdict(list)
    for operation_id, options in (yield _run("options", ids)):
        if (bare := Options.load(options).without_value().dump()) != options:
            alike[bare].append(operation_id)
    for bare, group in alike.items():
        yield _run("set options", group, bare)


def _purging_keys(expired: Rows, actor: str) -> Script[Swept]:
    yield _run("lock", [operation_id for _, operation_id, _ in expired])
    count = len((yield _run("delete expired keys", [digest for digest, *_ in expired])))
    if count:
        yield from _recording(Tally(idempotency=count), actor)
    return Swept(len(expired), count, Tally(idempotency=count))


def _deleting(kind: str, ids: list[str]) -> Script[int]:
    [(count,)] = yield _run(f"count {kind}", ids)
    yield _run(f"delete {kind}", ids)
    return int(count)


def _recording(total: Tally, actor: str) -> Script[str]:
    entry = AuditEntry("purge", actor, None, total.counts())
    yield from auditing([entry])
    return entry.id


def _holding(operation_id: str, reason: str, actor: str) -> Script[Hold | None]:
    [(exists, _)] = yield _run("lock", [operation_id])
    if not exists:
        return None
    same = f"{_SQL['holds']} WHERE operation_id = $1 AND reason = $2 AND actor = $3"
    for row in (yield Statement(same, (operation_id, reason, actor))):
        return _to_hold(row)
    [row] = yield _run("place hold", operation_id, reason, actor, hold_id := new_id())
    data = {"reason": reason, "hold_id": hold_id}
    yield from auditing([AuditEntry("hold.placed", actor, operation_id, data)])
    return _to_hold(row)


def _releasing(operation_id: str, hold_id: str, actor: str) -> Script[bool]:
    released = yield _run("release hold", operation_id, hold_id)
    for reason, placed_by in released:
        data = {"reason": reason, "hold_id": hold_id, "placed_by": placed_by}
        yield from auditing([AuditEntry("hold.released", actor, operation_id, data)])
    return bool(released)


def _to_hold(row: Sequence[Any]) -> Hold:
    return Hold(row[0], row[1], row[2], to_datetime(row[3]), row[4])


def _numbering(ids: list[str]) -> Script[None]:
    """Give committed audit entries their places in the log.

    An ID is made before its commit, so a reader that went by IDs would pass a late entry. Readers
    number entries in turn, under the counter's lock, and writers never wait for each other.
    """
    [(taken,)] = yield _run("take numbers", len(ids))
    yield _run("lock entries to number", ids)
    yield _run("number entries", ids, taken - len(ids))


def _run(name: str, *parameters: Any) -> Statement:
    return Statement(_SQL[name], parameters)
