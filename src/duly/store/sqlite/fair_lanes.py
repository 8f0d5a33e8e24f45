"""Fair lanes on SQLite: the line that they stand in, and a claim's pass along it."""

from collections.abc import Sequence

from duly.model.time import NEVER
from duly.store.controls import RECHECK
from duly.store.port import Served
from duly.store.sql.script import Script
from duly.store.sqlite.dialect import CLOCK_STEP, gather, run, run_batch
from duly.store.sqlite.gates import Candidate, ClaimGates


def end_of_line(now: int) -> int:
    """Lanes that join a line in one tick of the clock keep their order by the microseconds up to this."""
    return now + CLOCK_STEP - 1


def lining_up(ids: Sequence[str], now: int) -> Script[None]:
    """Put the lanes of those of the operations that wait in one in line."""
    yield run("line up", list(ids), now, end_of_line(now))


def rechecking(lanes: Sequence[str], now: int) -> Script[None]:
    """Have the next claim look at lanes that were held back."""
    yield run("recheck", list(lanes), now, end_of_line(now))


def passing(
    served: Served, rank: int, wanted: int, gates: ClaimGates, types: list[str]
) -> Script[tuple[list[Candidate], bool]]:
    """Choose from the first lanes in turn, and move those. Say also whether another pass may help."""
    now, name = gates.now, served.type
    limits = served.key_running, served.key_burst, served.key_spacing
    lanes = yield from gather("lanes", name, rank, end_of_line(now), wanted, *limits)
    if not lanes:
        return [], False
    quota = -(-wanted // len(lanes))
    firsts = yield from gather("firsts of lanes", [lane[0] for lane in lanes], rank, now, quota + 1)
    offered = []
    unreadable_at: dict[int, int] = {}
    for place, (lane, opens_at, _, burst, _, places) in enumerate(lanes):
        allowed = (
            0 if opens_at > now else min(quota, burst or quota, quota if places is None else places)
        )
        rows = [row for row in firsts[place][: max(allowed, 0)] if row[1] <= now]
        for row in rows:
            if gates.lacks(row[5], name) or row[0] in gates.capacity.skipped:
                unreadable_at[place] = row[1]  # which keeps the lane in line for other workers
                rows = yield from gather(
                    "readable of lane", lane, rank, now, allowed, *gates.readable
                )
                break
        offered += [(turn, place, row) for turn, row in enumerate(rows)]
    offered.sort()
    candidates = [Candidate._make(row) for *_, row in offered[:wanted]]
    count = yield from gates.afford(served, rank, candidates)
    taken, started = [0] * len(lanes), [0] * len(lanes)
    for _, place, row in offered[:count]:
        taken[place] += 1
        started[place] += not row[3]
    passed_over = {place for turn, place, _ in offered[count:] if not turn}
    [(last,)] = yield run("last in line", types, rank, end_of_line(now))
    first_spot, served_last = max((last or 0) + 1, now), offered[count - 1][1] if count else -1
    moved, paces, dropped = [], [], []
    for place, (lane, opens_at, _, _, spacing, places) in enumerate(lanes):
        if place in passed_over:
            continue
        if spacing and started[place]:
            paces.append((lane, opens_at := now + started[place] * spacing))
        if place in unreadable_at or len(firsts[place]) > taken[place]:
            next_due = unreadable_at.get(place) or firsts[place][taken[place]][1]
            # The turns go on from the lane after the one served last.
            back = min(first_spot + (place - served_last - 1) % len(lanes), end_of_line(now))
            full = places is not None and started[place] >= places
            moved.append((lane, max(back, next_due, opens_at, full * (now + RECHECK))))
        elif spacing and now < opens_at < NEVER:  # it stays until its pace can be forgotten
            moved.append((lane, opens_at))
        else:
            dropped.append(lane)
    if moved:
        yield run_batch("move lanes", ("lane", "due"), moved, rank)
    if paces:
        yield run_batch("pace", ("scope", "next_at"), paces)
    if dropped:
        yield run("drop lanes", dropped, rank)
        if any(lane[2] for lane in lanes):
            yield run("drop paces", dropped, now)
    return candidates[:count], count == len(candidates) and (count > 0 or len(lanes) == wanted)
