"""Admission on SQLite, and the placing of operations that were admitted unchecked."""

from collections.abc import Sequence

from duly.model.sealed import key_id_of
from duly.model.states import MESSAGE_TYPE, Event
from duly.store.capacity import LARGE, large_size
from duly.store.feed import stored_name
from duly.store.port import Admission, Key, Refusal, refusal_of
from duly.store.sql.script import Script
from duly.store.sqlite.dialect import Batch, clock, due_at, gather, let_clock_step, run, run_batch
from duly.store.sqlite.fair_lanes import lining_up
from duly.store.unchecked import UNCHECKED, Placement

# The fields of the rows that are built here. Plain tuples cost less than named ones.
_STARTED = stored_name(Event.ATTEMPT_STARTED)
RECORD = ("id", "sequence", "event", "attempt", "due", "data")
_NEW = (*Admission._fields, "due", "expires", "turn", "parked", "digest", "bytes", "key_id")
_KEY = (*Key._fields, "operation_id")


def admitting(admissions: Sequence[Admission]) -> Script[list[Refusal | None]]:
    """Store the admissions that no earlier operation, key or reference stands in the way of."""
    now, existing = yield from gather("clock and existing", [a.id for a in admissions])
    refusals: list[Refusal | None] = [None] * len(admissions)
    if existing or [a for a in admissions if a.key or a.reference]:
        admissions = yield from _sifting(admissions, set(existing), now, refusals)
    if admissions:
        yield from _insert(admissions, now)
    return refusals


def _sifting(
    admissions: Sequence[Admission], stored: set[str], now: int, refusals: list[Refusal | None]
) -> Script[list[Admission]]:
    """Fill in `refusals`, and return the admissions that are new."""
    digests = [a.key.digest for a in admissions if a.key]
    keys = (yield from gather("live keys", digests, now)) if digests else {}
    names = [a.reference for a in admissions if a.reference]
    references = (yield from gather("live references", names)) if names else {}
    new = []
    for index, a in enumerate(admissions):
        if a.id in stored:
            continue
        refusals[index] = refusal_of(a, keys, references)
        if refusals[index] is None:
            new.append(a)
            if a.key:
                keys[a.key.digest] = a.key.fingerprint, a.id
            if a.reference:
                references[a.reference] = a.id
    return new


def _insert(new: Sequence[Admission], now: int) -> Script[None]:
    batch, nothing = Batch(new), (None,) * len(new)
    given = dict(zip(Admission._fields, batch.columns, strict=True))
    used = {field for field, column in given.items() if column != nothing}
    if any(given["delay"]) or used & {"at", "expires_in", "expires_at"}:
        due, expires = zip(*[_times(a, now) for a in new], strict=True)
    else:
        due, expires = (now,) * len(new), nothing
    if "lane" in used:
        turn, parked = zip(*(yield from _turns(new, now)), strict=True)
    else:
        turn, parked = nothing, (False,) * len(new)
    digest = [key and key.digest for key in given["key"]] if "key" in used else nothing
    size = list(map(large_size, given["value"], given["value_view"]))
    key_id = list(map(key_id_of, given["value"]))
    batch.widen(due, expires, turn, parked, digest, size, key_id)  # to the fields of `_NEW`
    yield run_batch("insert operations", _NEW, batch, now)
    yield run_batch("insert pending", _NEW, batch)
    if "tags" in used:
        tags = [(term, a.id) for a in new if a.tags for term in a.tags.split()]
        yield run_batch("insert tags", ("term", "id"), tags)
    if "origin_id" in used:
        replays = [(a.causation_id, a.id) for a in new if a.origin_id]
        yield run_batch("resolve", ("id", "replay"), replays)
    if "fair_lane" in used:
        yield from lining_up([a.id for a in new if a.fair_lane], now)
    yield run("skip ahead", now)
    yield run_batch("record accepted", _NEW, batch, now)
    if any(given["inline"]):
        started = [(a.id, 2, _STARTED, 1, None, None) for a in new if a.inline]
        yield run_batch("insert records", RECORD, started, now)
    if "key" in used:
        yield run("set held keys aside", [a.key.digest for a in new if a.key])
        yield run_batch("insert keys", _KEY, [(*a.key, a.id) for a in new if a.key])
    if "causation_id" in used:
        causes = list({a.causation_id for a in new})
        if (yield run("any unfinished", causes, MESSAGE_TYPE)):  # here, so that no delivery waits
            let_clock_step()


def _times(a: Admission, now: int) -> tuple[int, int | None]:
    """When an operation is due, and when it expires."""
    due = due_at(now, a.delay, a.at)
    expires = a.expires_at if a.expires_in is None else now + a.expires_in
    return due if expires is None else max(min(due, expires), now), expires


def _turns(new: Sequence[Admission], now: int) -> Script[list[tuple[int | None, bool]]]:
    """Each operation's turn in its lane, and whether it is parked behind another."""
    last, latest = yield from gather("last turns", list({a.lane for a in new if a.lane}), now)
    turns: list[tuple[int | None, bool]] = []
    for a in new:
        turn, parked = None, False
        if a.lane:
            latest += 1
            parked = last[a.lane] is not None or a.lane.startswith(UNCHECKED)
            turn = last[a.lane] = max((last[a.lane] or 0) + 1, latest)
        turns.append((turn, parked))
    return turns


def placing(placements: Sequence[Placement]) -> Script[None]:
    """Rewrite those that are still unchecked, and let the first of each lane go."""
    now = yield from clock()
    waiting = set((yield from gather("still unchecked", [each.id for each in placements])))
    if not (new := [each for each in placements if each.id in waiting]):
        return
    yield run_batch("place operations", Placement._fields, new)
    yield run_batch("place pending", Placement._fields, new, LARGE)
    if tags := [(term, each.id) for each in new if each.tags for term in each.tags.split()]:
        yield run_batch("insert tags", ("term", "id"), tags)
    fair = [each.id for each in new if each.fair_lane]
    if lanes := list({each.lane for each in new if each.lane}):
        yield run("give way", lanes)
        fair += [each for (each,) in (yield run("promote", lanes)) if each]
    if fair:
        yield from lining_up(fair, now)
