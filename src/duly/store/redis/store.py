"""The Redis store: the port's calls that move operations, its documents, and its hints."""

import contextlib
import heapq
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, msgpack

from duly.model.errors import StoreError, StoreUnavailable
from duly.store.capacity import UNLIMITED, Capacity, Lack
from duly.store.controls import BUCKETS, Control
from duly.store.hints import HintChannel
from duly.store.inbox import (
    MAX_WAITING,
    PAGE_OF_ENDS,
    PAGE_OF_SIGNALS,
    SHORT_OUTCOME,
    Arrival,
    SignalFate,
    StoredSignal,
)
from duly.store.port import (
    Admission,
    Claim,
    Claims,
    Demand,
    Document,
    Exchange,
    Hint,
    Refusal,
    Served,
    Settlement,
    Upcoming,
    Verdict,
)
from duly.store.redis.address import Address
from duly.store.redis.damage import mend
from duly.store.redis.depths import RedisDepths
from duly.store.redis.errors import DRIVER_ERRORS
from duly.store.redis.heads import Head
from duly.store.redis.parts import RedisParts
from duly.store.redis.retention import RedisRetention
from duly.store.redis.runner import MOST_ITEMS, ScriptRunner
from duly.store.redis.schedules import RedisSchedules
from duly.store.unchecked import Placement

_Passed = dict[str, int]  # by index, how many operations a claim has passed over for want of a key


class _Taken(Struct, array_like=True):
    """What claim.lua answers."""

    more: bool
    damaged: bool
    lost: int  # so many of the first are of lapsed leases
    held_for: int
    late: list[int]
    bytes_left: int
    cut: bool
    lack: Lack | None
    further: _Passed | None
    ids: list[str]
    heads: list[Head]
    texts: list[str | None]  # each value, and then its view


_TAKEN = msgpack.Decoder(_Taken).decode


class RedisStore(RedisDepths, RedisParts, RedisRetention, RedisSchedules):
    """One Redis primary, under a key prefix."""

    def __init__(self, url: str, runner: ScriptRunner) -> None:
        self.url = url
        self.remote = True
        self.hash_key = bytes.fromhex(runner.hash_key)
        self._runner = runner
        self._channel = HintChannel(self._publish, runner.pool.listen, (StoreError, *DRIVER_ERRORS))

    async def admit(self, admissions: Sequence[Admission]) -> list[Refusal | None]:
        return _refusals(await self._runner.run_each(_admitting(admissions), admissions))

    def admit_here(self, admissions: Sequence[Admission]) -> list[Refusal | None] | None:
        answers = self._runner.run_here(_admitting(admissions), admissions)
        return None if answers is None else _refusals(answers)

    async def refusals(self, admissions: Sequence[Admission]) -> list[Refusal | None]:
        bare = [each._replace(value=None, value_view=None) for each in admissions]
        return _refusals(await self._runner.run_each("refusals", bare))

    async def admit_with(
        self, admissions: Sequence[Admission], document: Document
    ) -> list[Refusal | None] | None:
        answers = await self._runner.run("admit_with", admissions, document)
        return None if answers is None else _refusals(answers)

    async def unchecked(self, lanes: Sequence[str], limit: int) -> list[str]:
        return list(await self._runner.run("unchecked", lanes, limit))

    async def place(self, placements: Sequence[Placement]) -> None:
        await self._runner.run_each("place", placements)

    async def claim(
        self,
        served: Sequence[Served],
        count: int,
        lease: int,
        data: str,
        last_try: bool,
        capacity: Capacity = UNLIMITED,
    ) -> Claims:
        claims = Claims()
        passed: _Passed = {}
        while served and (wanted := min(count - len(claims), MOST_ITEMS)) > 0:
            arguments = served, wanted, lease, data, last_try, *capacity, passed
            try:
                taken: _Taken = await self._runner.run("claim", *arguments, decode=_TAKEN)
            except StoreUnavailable:
                if claims:  # these hold leases already
                    break
                raise
            claims += _claims(taken)
            claims.held_for = None if taken.held_for < 0 else taken.held_for
            claims.cut, claims.lack = taken.cut, taken.lack or claims.lack
            capacity = capacity._replace(bytes=taken.bytes_left)
            if taken.damaged:
                await mend(self._runner)
            passed |= taken.further or {}
            if len(taken.ids) < wanted and not taken.more and not taken.further:
                break
            # What is allowed once in a claim is not allowed again in its next part.
            last_try = last_try and len(taken.ids) == taken.lost
            paced = {each.type for each in served if each.burst is not None}
            if paced and any(head.type in paced for head in taken.heads):
                served = [each for each in served if each.type not in paced]
        return claims

    async def renew(self, leases: Sequence[tuple[str, int]], lease: int) -> list[bool]:
        return await self._runner.run_each("renew", leases, lease)

    async def note_progress(self, notes: Sequence[tuple[str, int, str]]) -> set[str]:
        stands = await self._runner.run_each("note", notes, False)
        return {note[0] for note, written in zip(notes, stands, strict=True) if written}

    async def save(self, operation_id: str, attempt: int, value: str) -> bool:
        return bool((await self._runner.run("note", [(operation_id, attempt, value)], True))[0])

    async def saved(self, operation_id: str) -> str | None:
        found: str | None = (await self._runner.run("get", [operation_id], "saved:"))[1]
        return found

    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        return await self._runner.run_each("settle", settlements)

    async def exchange(
        self, settlements: Sequence[Settlement], demand: Demand, workflows: Sequence[str]
    ) -> Exchange:
        return Exchange(await self.settle(settlements), await self.claim(*demand))

    async def upcoming(self, types: Sequence[str], horizon: int, limit: int) -> Upcoming:
        now, timers, left = None, [], list(types)
        while now is None or (left and limit > 0):
            now, done, found = await self._runner.run("upcoming", left, now, horizon, limit)
            timers += found
            del left[:done]
        first = heapq.nsmallest(limit, timers)
        return Upcoming(now, [(operation_id, due, name) for due, operation_id, name in first])

    async def arrivals(self, asked: Sequence[tuple[str, str]]) -> tuple[int, list[list[Arrival]]]:
        bounds = PAGE_OF_ENDS, PAGE_OF_SIGNALS, SHORT_OUTCOME
        answers = await self._runner.run_each("arrivals", asked, *bounds)
        return answers[0][0], [list(map(Arrival._make, page)) for _, page in answers]

    async def send(self, signals: Sequence[StoredSignal]) -> list[SignalFate]:
        return list(map(SignalFate, await self._runner.run_each("send", signals, MAX_WAITING)))

    async def signals(
        self, operation_id: str, ids: Sequence[str] | None = None
    ) -> list[StoredSignal]:
        if ids is not None:
            found = await self._runner.run_each("signals", list(ids), operation_id)
            return [StoredSignal._make(each) for each in found if each]
        signals: list[StoredSignal] = []
        while True:  # by number
            page = list(range(len(signals) + 1, len(signals) + 1 + PAGE_OF_SIGNALS))
            found = await self._runner.run_each("signals", page, operation_id)
            signals += (StoredSignal._make(each) for each in found if each)
            if not found[-1]:
                return signals

    async def controls(self, scopes: Sequence[str]) -> tuple[int, dict[str, Control]]:
        found = {scope: Control._make(row) async for scope, row, _ in self._get("control:", scopes)}
        return await self.now(), found

    async def list_controls(self, lane_type: str, after: str, limit: int) -> list[Control]:
        rows = await self._runner.run("controls", lane_type, after, limit)
        return [Control._make(row) for row in rows if row]

    async def write_controls(self, changes: Sequence[tuple[str | None, Control]]) -> list[bool]:
        return await self._runner.run_each("write_controls", changes)

    async def spend(self, scope: str, period: int, ago: int, cost: int) -> None:
        await self._runner.run("spend", scope, period // BUCKETS, ago, cost)

    async def documents(self, kind: str, name: str | None = None) -> list[Document]:
        found: dict[str, Document] = {}
        cursor = "0"
        while True:
            cursor, rows = await self._runner.run("documents", kind, name, cursor, MOST_ITEMS)
            found |= {row[0]: Document(kind, *row) for row in rows}
            if cursor == "0":
                return [found[each] for each in sorted(found)]

    async def named_documents(self, kind: str, names: Sequence[str]) -> list[Document]:
        found: list[Document] = []
        for at in range(0, len(names), MOST_ITEMS):
            rows = await self._runner.run("named_documents", kind, names[at : at + MOST_ITEMS])
            found += (Document(kind, *row) for row in rows)
        return found

    async def document_range(
        self, kind: str, after: str, before: str, limit: int
    ) -> list[Document]:
        found: list[Document] = []
        while wanted := limit - len(found):  # again, if one was deleted between the two reads
            names = await self._runner.run("document_range", kind, after, before, wanted)
            found += await self.named_documents(kind, names)
            if len(names) < wanted:
                break
            after = names[-1]
        return found

    async def document_stamps(self, kind: str) -> dict[str, str]:
        found: dict[str, str] = {}
        cursor = "0"
        while True:
            cursor, fields = await self._runner.run("document_stamps", kind, cursor, MOST_ITEMS)
            found.update(zip(fields[::2], fields[1::2], strict=True))
            if cursor == "0":
                return found

    async def write_document(self, document: Document) -> bool:
        return bool(await self._runner.run("write_document", document))

    async def delete_document(self, document: Document) -> bool:
        return bool(await self._runner.run("delete_document", document))

    async def require_encryption(self) -> None:
        await self._runner.run("require_encryption", True)

    async def allow_clear_text(self) -> None:
        await self._runner.run("require_encryption", False)

    async def check_writable(self) -> None:
        await self._runner.run("writable")

    async def advance_clock(self, micros: int) -> None:
        """Move this store's clock, for every process that uses it. Only tests do that."""
        await self._runner.pool.send("HINCRBY", self._runner.address.meta, "clock_offset", micros)

    def watch(self, listener: Callable[[Hint], None] | None) -> None:
        self._channel.watch(listener)

    def announce(self, hint: Hint) -> None:
        self._channel.announce(hint)

    async def close(self) -> None:
        try:
            await self._channel.close()
        finally:
            await self._runner.pool.close()

    async def _publish(self, message: str) -> None:
        with contextlib.suppress(StoreError, *DRIVER_ERRORS):
            await self._runner.pool.send("PUBLISH", self._runner.address.channel, message)


def _admitting(admissions: Sequence[Admission]) -> str:
    """Name the script for a batch. A lone admission that involves nothing else has a quicker one."""
    if len(admissions) != 1:
        return "admit"
    it = admissions[0]
    may_be_step = it.causation_id and it.options
    involved = it.key or it.reference or it.lane or it.fair_lane or it.tags or it.origin_id
    return "admit" if involved or may_be_step or it.inline else "admit_one"


def _refusals(answers: list[Any]) -> list[Refusal | None]:
    return [Refusal(Verdict(each[0]), each[1]) if each else None for each in answers]


def _claims(taken: _Taken) -> list[Claim]:
    lost, texts = taken.lost, taken.texts
    rows = zip(taken.ids, taken.heads, taken.late, texts[::2], texts[1::2], strict=True)
    return [
        Claim(
            operation_id,
            head.type,
            head.priority,
            head.fence,
            head.sequence,
            head.attempt,
            head.failures,
            head.losses,
            head.inline,
            index < lost,
            late,
            head.owner,
            head.roles or None,
            head.correlation_id or None,
            head.causation_id or None,
            value,
            view,
            head.trace or None,
            head.origin_id or None,
            (index < lost and head.error) or None,
            head.options or None,
            head.state != "running",
            head.saved,
        )
        for index, (operation_id, head, late, value, view) in enumerate(rows)
    ]


async def open_redis(url: str, *, create: bool) -> RedisStore:
    """Open the store at a `redis://` or `rediss://` URL."""
    runner = ScriptRunner(Address.parse(url), create=create)
    try:
        await runner.open()
    except BaseException:
        await runner.pool.close()
        raise
    return RedisStore(url, runner)
