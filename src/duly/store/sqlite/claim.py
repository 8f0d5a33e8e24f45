"""Claiming and renewing leases on SQLite."""

from collections.abc import Callable, Sequence

from duly.model.time import NEVER
from duly.store.capacity import Capacity, Lack
from duly.store.controls import PASSES, RECHECK
from duly.store.port import LAST_TRY, Claim, Claims, Served
from duly.store.sql.script import Script
from duly.store.sqlite.dialect import clock, gather, run
from duly.store.sqlite.fair_lanes import end_of_line, lining_up, passing
from duly.store.sqlite.gates import Candidate, ClaimGates

# Claims are read this many at a time, which keeps the largest values within SQLite's 1 GB text.
_LARGE_PER_READ, _SMALL_PER_READ = 200, 2000


def claiming(
    served: Sequence[Served], count: int, lease: int, data: str, last_try: bool, capacity: Capacity
) -> Script[Claims]:
    """Take lapsed leases, then waiting operations."""
    now = yield from clock()
    types, gates = {s.type: s for s in served}, ClaimGates(now, capacity)
    claims = Claims()
    lapsed, any_expired, any_fair, any_control, any_large, encrypted = yield from gather(
        "lapsed", list(types), now, count, *gates.readable
    )
    if encrypted and capacity.keys is None:
        claims.lack = Lack()
        return claims
    gates.carry(lapsed := gates.fitting([Candidate(*row) for row in lapsed]))
    seized = [each.id for each in lapsed]
    started: list[str] = []

    def take(ids: list[str]) -> Script[None]:
        if any_expired and (expired := set((yield from gather("expired", ids, now)))):
            seized.extend(sorted(expired))
            ids = [each for each in ids if each not in expired]
            yield run("seize", list(expired), now + lease)
        if ids:
            yield run("skip ahead", now)
            yield run("record started", ids, now, data)
            yield run("start", ids, now + lease)
            started.extend(ids)

    if seized:
        yield run("seize", seized, now + lease)
    for rank, name, fair in (yield from _heads(list(types), now, any_fair)):
        it, room = types[name], count - len(seized) - len(started)
        if rank == LAST_TRY:
            room = min(room, int(last_try and not started))
        if room <= 0:
            continue
        if capacity.keys is not None and not fair:
            for (key_id,) in (yield run("key of first", name, rank)):
                gates.lacks(key_id, name)
        if fair or any_control or any_large or it.running or it.burst or it.shared:
            yield from _through_gates(it, rank, room, fair, gates, take, list(types))
        else:
            yield from take((yield from gather("due", name, rank, now, room, *gates.readable)))
    if any_fair:
        if any_expired:
            yield from lining_up(seized, now)
        for *_, due, _ in (yield from gather("first lanes", list(types))):
            gates.hold(due if due > end_of_line(now) else NEVER)
    ids, claims.cut, claims.lack = seized + started, gates.cut, gates.lack
    step = _LARGE_PER_READ if any_large else _SMALL_PER_READ
    for at in range(0, len(ids), step):
        rows = yield from gather("claims", ids[at : at + step], len(seized) - at)
        claims += map(Claim._make, rows)
    if gates.next_at < NEVER:
        claims.held_for = gates.next_at - now
    return claims


def _heads(types: list[str], now: int, any_fair: bool) -> Script[list[tuple[int, str, bool]]]:
    """List each rank and type that has something due, and whether in lanes, in the order to serve."""
    heads = [(rank, due, 0, name) for rank, due, name in (yield from gather("heads", types, now))]
    if any_fair:
        firsts = yield from gather("first lanes", types)
        lines = [line for line in firsts if line[2] <= end_of_line(now)]
        for name, rank, turn, _ in lines:
            heads.append((-rank, min(due for _, its, _, due in lines if its == rank), turn, name))
    return [(-rank, name, bool(turn)) for rank, _, turn, name in sorted(heads)]


def _through_gates(
    served: Served,
    rank: int,
    room: int,
    fair: bool,
    gates: ClaimGates,
    take: Callable[[list[str]], Script[None]],
    types: list[str],
) -> Script[None]:
    for _ in range(PASSES):
        if (wanted := (yield from gates.room(served, room))) <= 0:
            return
        if fair:
            taken, more = yield from passing(served, rank, wanted, gates, types)
        else:
            rows = yield from gather(
                "candidates", served.type, rank, gates.now, wanted, *gates.readable
            )
            taken, more = [Candidate(*row) for row in rows], False
            del taken[(yield from gates.afford(served, rank, taken)) :]
        yield from gates.charge(served, taken)
        yield from take([each.id for each in taken])
        room -= len(taken)
        if not more:
            return
    gates.hold(gates.now + RECHECK // 1000)  # the lanes further on have not been looked at


def renewing(leases: Sequence[tuple[str, int]], lease: int) -> Script[list[bool]]:
    """Extend the leases whose fence stands."""
    now = yield from clock()
    fences = yield from gather("fences", [operation_id for operation_id, _ in leases])
    held = [fences.get(operation_id) == fence for operation_id, fence in leases]
    yield run("renew", [pair[0] for pair, ok in zip(leases, held, strict=True) if ok], now + lease)
    return held
