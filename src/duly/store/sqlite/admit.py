"""Admission on SQLite."""

from collections.abc import Sequence

from duly.model.sealed import key_id_of
from duly.model.states import Event
from duly.store.capacity import large_size
from duly.store.feed import stored_name
from duly.store.port import Admission, Key, Refusal, refusal_of
from duly.store.sql.script import Script
from duly.store.sqlite.dialect import due_at, gather, run, run_batch
from duly.store.sqlite.fair_lanes import lining_up
from duly.store.unchecked import UNCHECKED

# The fields of the rows that are built here. Plain tuples cost less than named ones.
_STARTED = stored_name(Event.ATTEMPT_STARTED)
RECORD = ("id", "sequence", "event", "attempt", "due", "data")
_PENDING = (
    "id", "type", "priority", "inline", "due", "lane", "turn", "reference", "digest", "expires",
    "fair_lane", "cost", "parked", "bytes", "key_id",
)  # fmt: skip
_KEY = (*Key._fields, "operation_id")


def admitting(admissions: Sequence[Admission]) -> Script[list[Refusal | None]]:
    """Store the admissions that no earlier operation, key or reference stands in the way of."""
    now, existing = yield from gather("clock and existing", [a.id for a in admissions])
    stored = set(existing)
    digests = [a.key.digest for a in admissions if a.key]
    keys = (yield from gather("live keys", digests, now)) if digests else {}
    names = [a.reference for a in admissions if a.reference]
    references = (yield from gather("live references", names)) if names else {}

    refusals: list[Refusal | None] = []
    new = []
    for a in admissions:
        refusal = None
        if a.id not in stored and (a.key or a.reference):
            refusal = refusal_of(a, keys, references)
        if a.id not in stored and refusal is None:
            new.append(a)
            if a.key:
                keys[a.key.digest] = a.key.fingerprint, a.id
            if a.reference:
                references[a.reference] = a.id
        refusals.append(refusal)
    if new:
        yield from _insert(new, now)
    return refusals


def _insert(new: list[Admission], now: int) -> Script[None]:
    lanes = list({a.lane for a in new if a.lane})
    turns: dict[str, int | None] = {}
    latest = 0
    if lanes:
        turns, latest = yield from gather("last turns", lanes, now)
    pending = []
    for a in new:
        turn, parked = None, False
        if a.lane:
            latest += 1
            parked = turns[a.lane] is not None or a.lane.startswith(UNCHECKED)
            turn = turns[a.lane] = max((turns[a.lane] or 0) + 1, latest)
        due = due_at(now, a.delay, a.at)
        expires = a.expires_at if a.expires_in is None else now + a.expires_in
        if expires is not None:
            due = max(min(due, expires), now)
        digest = a.key.digest if a.key else None
        pending.append((
            a.id, a.type, a.priority, a.inline, due, a.lane, turn, a.reference, digest, expires,
            a.fair_lane, a.cost, parked, large_size(a.value, a.value_view), key_id_of(a.value),
        ))  # fmt: skip
    yield run_batch("insert operations", Admission._fields, new, now)
    yield run_batch("insert pending", _PENDING, pending)
    if tags := [(term, a.id) for a in new if a.tags for term in a.tags.split()]:
        yield run_batch("insert tags", ("term", "id"), tags)
    if replays := [(a.causation_id, a.id) for a in new if a.origin_id]:
        yield run_batch("resolve", ("id", "replay"), replays)
    if fair := [a.id for a in new if a.fair_lane]:
        yield from lining_up(fair, now)
    yield run("skip ahead", now)
    yield run_batch("record accepted", _PENDING, pending, now)
    if started := [(a.id, 2, _STARTED, 1, None, None) for a in new if a.inline]:
        yield run_batch("insert records", RECORD, started, now)
    if keys := [(*a.key, a.id) for a in new if a.key]:
        yield run("set held keys aside", [a.key.digest for a in new if a.key])
        yield run_batch("insert keys", _KEY, keys)
