"""Settling on SQLite."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pydantic_core import from_json

from duly.model.states import FAILURES, TERMINAL, State
from duly.store.feed import stored_name
from duly.store.port import Settlement
from duly.store.sql.script import Script
from duly.store.sqlite.admit import RECORD, admitting
from duly.store.sqlite.dialect import clock, due_at, gather, let_clock_step, run, run_batch
from duly.store.sqlite.fair_lanes import lining_up, rechecking

_ENDING = ("id", "state", "error", "outcome", "outcome_view")
_WAITING = (
    "id", "state", "due", "rank", "sequence", "failures", "losses", "error", "ends", "listens",
)  # fmt: skip


def settling(settlements: Sequence[Settlement]) -> Script[list[bool]]:
    """Apply the settlements whose fence stands, and recognise repeats among the others."""
    [(fences_json, attached_json)] = yield run("fences", [s.id for s in settlements])
    fences = from_json(fences_json)
    applied, current = [], []
    for s in settlements:
        stands = fences.get(s.id) == s.fence
        applied.append(stands)
        if stands:
            current.append(s)
            del fences[s.id]
    if current:
        yield from _apply(current, from_json(attached_json))
    if len(current) < len(settlements):
        for index, s in enumerate(settlements):
            if not applied[index]:
                causes = [(s.cause, s.attempt, s.cause_data)] if s.cause else []
                own = [*causes, (stored_name(s.event), s.attempt, s.data)]
                applied[index] = own == (yield run("recorded", s.id, s.sequence, len(own)))
    return applied


def _apply(current: list[Settlement], attached: list[list[str]]) -> Script[None]:
    """`attached` has the ID, lane, key and fair lane of each operation that has any of those."""
    if any(s.state is State.DEAD_LETTERED for s in current):
        let_clock_step()
    now = yield from clock()
    records: list[tuple[object, ...]] = []
    endings, waiting = [], []
    for s in current:
        sequence, due = s.sequence + 1, None
        if s.cause:
            records.append((s.id, sequence, s.cause, s.attempt, None, s.cause_data))
            sequence += 1
        if s.state in TERMINAL:
            endings.append((s.id, s.state, s.error, s.outcome, s.outcome_view))
        else:
            due = due_at(now, s.delay, s.at)
            budgets = s.failures, s.losses
            waiting.append(
                (s.id, s.state, due, s.rank, sequence, *budgets, s.error, s.ends, s.listens)
            )
        records.append((s.id, sequence, stored_name(s.event), s.attempt, due, s.data))
    yield run("skip ahead", now)
    yield run_batch("insert records", RECORD, records, now)
    if waiting:
        yield run_batch("put back", _WAITING, waiting)
        if parked := [s for s in current if s.state is State.WAITING]:
            yield from _park(parked, now)
    if endings:
        ids = [ending[0] for ending in endings]
        yield run_batch("insert endings", _ENDING, endings, now)
        if failed := [ending[0] for ending in endings if ending[1] in FAILURES]:
            yield run("ask for attention", failed)
        yield run("delete pending", ids)
        if attached:
            yield from _release(
                {s.id: s.answer for s in current if s.state in TERMINAL}, attached, now
            )
    if fair := {operation_id: lane for operation_id, *_, lane in attached if lane}:
        yield from rechecking(list(set(fair.values())), now)
        if waiting:
            yield from lining_up([row[0] for row in waiting if row[0] in fair], now)
    if ends := [(s.id, s.parent) for s in current if s.parent]:
        yield run_batch("post ends", ("id", "parent"), ends, now)
        yield from waking(Counter(parent for _, parent in ends), now)
    if admissions := [each for s in current for each in s.admissions]:
        yield from admitting(admissions)


def waking(arrived: Mapping[str, int], now: int) -> Script[None]:
    """Make those workflows due that can go on, now that so many more of their steps have ended."""
    yield run_batch("wake", ("id", "arrived"), list(arrived.items()), now)
    yield from lining_up(list(arrived), now)


def _park(parked: list[Settlement], now: int) -> Script[None]:
    if read := [(s.id, *entry) for s in parked for entry in s.read]:
        yield run_batch("take entries", ("workflow", "name", "at", "id"), read)
    unread = yield from gather("unread ends", [s.id for s in parked if s.ends])
    if arrived := {s.id: 0 for s in parked if s.listens} | unread:
        yield from waking(arrived, now)


def _release(ended: dict[str, str | None], attached: list[list[str]], now: int) -> Script[None]:
    """`ended` has the answer, if any, of each operation that has ended."""
    lanes = [lane for operation_id, lane, *_ in attached if lane and operation_id in ended]
    if lanes and (fair := [each for (each,) in (yield run("promote", lanes)) if each]):
        yield from lining_up(fair, now)
    if keys := [key for operation_id, _, key, _ in attached if key and operation_id in ended]:
        yield run("expire keys", keys, now)
    for operation_id, _, key, _ in attached:
        if key and (answer := ended.get(operation_id)):
            yield run("answer", key, answer)
