"""Reads operations: by ID, by search, as the feed, and as counts."""

import struct
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec import convert, msgpack

from duly.model.journal import Record
from duly.model.options import Options
from duly.model.states import Event, State
from duly.store.failures import MESSAGE_READ, Failure, FailureKind, kind_of
from duly.store.feed import Fed, seal, unseal
from duly.store.port import Payloads, Query, Stored
from duly.store.redis.heads import Entry, Head, record_of
from duly.store.redis.history import Era, era_of
from duly.store.redis.runner import MOST_ITEMS, ScriptRunner

# A position and an offset, and in all cursors but those from before the first era, its name.
_PLACE, _ERA_BYTES = struct.Struct(">QI"), 9
_JOURNAL = msgpack.Decoder(tuple[Head | None, list[Entry]]).decode
_FEED = msgpack.Decoder(
    tuple[
        bool, list[Era], tuple[int, int] | None, list[tuple[int, int, str, int, Head | None, Entry]]
    ]
).decode


class RedisReading:
    """The port's methods that read operations."""

    hash_key: bytes
    _runner: ScriptRunner

    async def now(self) -> int:
        return int((await self._runner.run("get", [], ""))[0])

    async def read(self, ids: Sequence[str]) -> dict[str, Stored]:
        return {
            name: convert(head, Head).stored(name, now)
            async for name, head, now in self._get("op:", ids)
        }

    async def payloads(self, ids: Sequence[str]) -> dict[str, Payloads]:
        found = await self._runner.run_each("payloads", list(ids))
        return {name: Payloads(*texts) for name, texts in zip(ids, found, strict=True) if texts}

    async def journal(self, operation_id: str, after: int = 0) -> list[Record]:
        records: list[Record] = []
        sequence = after
        while True:
            head, entries = await self._runner.run(
                "journal", operation_id, sequence, MOST_ITEMS, decode=_JOURNAL
            )
            for entry in entries:
                sequence += 1
                if entry.event:  # or it only keeps the place of a record that is gone
                    records.append(record_of(head, operation_id, sequence, entry))
            if len(entries) < MOST_ITEMS:
                return records

    async def referenced(self, reference: str) -> str | None:
        found: str | None = await self._runner.run("referenced", reference)
        return found

    async def search(self, query: Query) -> list[Stored]:
        """Walk the narrowest index that has the page, and test the rest here, outside Redis."""
        found: list[Stored] = []
        if query.among is not None:
            ids = [each for each in query.among if query.after is None or each < query.after]
            return (await self._matching(sorted(ids, reverse=True), query))[: query.limit]
        root = query.correlation_id
        index = index_of(query.state, query.type) if root is None else f"chain:{root}"
        async for ids in self._walk(index, query.after, query.limit, backward=True):
            found += await self._matching(ids, query)
            if len(found) >= query.limit:
                break
        if root is not None and (query.after is None or root < query.after):
            found = [each for each in found if each.id != root]
            found += await self._matching([root], query)
            found.sort(key=lambda each: each.id, reverse=True)
        return found[: query.limit]

    async def feed(self, after: str | None, limit: int) -> list[Fed]:
        place: tuple[int, ...] | None = self._place(after)
        fed: list[Fed] = []
        while place and len(fed) < limit:
            # More than is wanted, so that a run of purged records is not crossed one by one.
            size = min(max(limit - len(fed), 100), MOST_ITEMS)
            lost, eras, last, rows = await self._runner.run("feed", *place, size, decode=_FEED)
            if lost:
                self._runner.pool.history.resume(fed[-1].cursor if fed else after)
            for position, offset, name, sequence, head, entry in rows[: limit - len(fed)]:
                sizes = head and {
                    Event.ACCEPTED: head.value_size,
                    Event.COMPLETED: head.outcome_size,
                }
                cursor = self._cursor(position, offset, era_of(position, eras))
                record = record_of(head, name, sequence, entry)
                fed.append(Fed(cursor, record, sizes.get(record.event, 0) if sizes else 0))
            place = last and (*last, era_of(last[0], eras))
        return fed

    async def unread(self, after: str | None, ids: Sequence[str]) -> set[str]:
        answers = await self._runner.run_each("unread", list(ids), *self._place(after))
        return {name for name, unread in zip(ids, answers, strict=True) if unread}

    async def views(self, records: Sequence[Record]) -> list[str | None]:
        ids = {r.operation.id for r in records if r.event in (Event.ACCEPTED, Event.COMPLETED)}
        views: dict[tuple[str, Event], str | None] = {}
        for name, found in (await self.payloads(list(ids))).items():
            views[name, Event.ACCEPTED] = found.value_view or found.value
            views[name, Event.COMPLETED] = found.outcome_view or found.outcome
        return [views.get((record.operation.id, record.event)) for record in records]

    async def failure_counts(self) -> dict[FailureKind, int]:
        flat = await self._runner.run("failure_counts")
        return {kind_of(name): int(n) for name, n in zip(flat[::2], flat[1::2], strict=True)}

    async def failures(self, kind: FailureKind, after: str | None, limit: int) -> list[Failure]:
        found: list[Failure] = []
        index = f"attention:{kind.name}"
        while ids := await self._first(index, after, limit - len(found), backward=True):
            rows = await self._runner.run_each("failures", ids, MESSAGE_READ)
            found += (Failure(*row) for row in rows if row)
            after = ids[-1]
        return found

    async def newest(self, by: State | str | None, after: str | None, limit: int) -> Sequence[str]:
        index = index_of(by, None) if isinstance(by, State) else index_of(None, by)
        return await self._first(index, after, limit, backward=True)

    async def listed(self, by: str, name: str, after: str | None, limit: int) -> Sequence[str]:
        ids: list[str] = []
        while (size := min(limit - len(ids), MOST_ITEMS)) > 0:
            ids += (page := await self._runner.run("listed", by, name, after, size))
            if len(page) < size:
                break
            after = page[-1]
        return ids

    def _cursor(self, position: int, offset: int, era: int) -> str:
        name = era.to_bytes(_ERA_BYTES if era else 0)
        return seal(_PLACE.pack(position, offset) + name, self.hash_key)

    def _place(self, cursor: str | None) -> tuple[int, ...]:
        if cursor is None:
            return 0, 0, 0
        place = unseal(cursor, self.hash_key)
        return *_PLACE.unpack_from(place), int.from_bytes(place[_PLACE.size :])

    async def _matching(self, ids: Sequence[str], query: Query) -> list[Stored]:
        found = [each for each in (await self.read(ids)).values() if _matches(each, query)]
        if not query.shows:
            return found
        payloads = await self.payloads([each.id for each in found])
        views = {name: each.value_view for name, each in payloads.items()}
        return [
            each
            for each in found
            if (view := views.get(each.id)) and all(text in view for text in query.shows)
        ]

    async def _get(self, kind: str, names: Sequence[str]) -> AsyncIterator[tuple[str, Any, int]]:
        """Yield the name and content of each key of a kind that exists, and when it was read."""
        for at in range(0, len(names), MOST_ITEMS):
            some = names[at : at + MOST_ITEMS]
            now, *found = await self._runner.run("get", some, kind)
            for name, content in zip(some, found, strict=True):
                if content is not None:
                    yield name, content, now

    async def _first(
        self, index: str, after: str | None, limit: int, *, backward: bool = False
    ) -> list[str]:
        """Return up to `limit` of the IDs in an index."""
        ids: list[str] = []
        async for page in self._walk(index, after, limit, backward=backward):
            ids += page
            if len(ids) >= limit:
                break
        return ids[:limit]

    async def _walk(
        self, index: str, after: str | None, size: int, *, backward: bool = False
    ) -> AsyncIterator[list[str]]:
        """Yield the IDs in an index in pages, which begin at `size` and grow."""
        while True:
            size = min(max(size, 1), MOST_ITEMS)
            ids = await self._runner.run("walk", index, after, size, backward)
            yield ids
            if len(ids) < size:
                return
            after, size = ids[-1], size * 4


def index_of(state: State | None, name: str | None) -> str:
    """The narrowest index that has the operations of a state and a type."""
    if state not in (None, State.COMPLETED):
        return f"state:{state}"
    return "all" if name is None else f"type:{name}"


def _matches(found: Stored, query: Query) -> bool:
    return (
        query.state in (None, found.state)
        and query.type in (None, found.type)
        and query.correlation_id in (None, found.correlation_id, found.id)
        and query.owner in (None, found.owner)
        and query.queue in (None, found.queue)
        and (not query.tags or {*query.tags} <= {*Options.load(found.options).index_terms})
        and (query.lanes is None or found.lane in query.lanes)
        and (query.since is None or found.created_at >= query.since)
        and (query.until is None or found.created_at < query.until)
        and found.owner.endswith(query.owner_suffix or "")
    )
