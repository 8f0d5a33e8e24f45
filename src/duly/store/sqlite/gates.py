"""The gates that a claim passes on SQLite: limits, budgets and pauses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from duly.model.time import NEVER
from duly.store.capacity import Capacity, Lack
from duly.store.controls import BUCKETS, RECHECK, RESERVED, Gate, queue_scope, seniority
from duly.store.port import Served
from duly.store.sql.script import Script
from duly.store.sqlite.dialect import run, run_batch


class Candidate(NamedTuple):
    """An operation that waits. One that has `expired` passes every gate for nothing."""

    id: str
    due: int
    cost: int | None
    expired: bool
    bytes: int | None  # of a large value
    key_id: str | None = None


@dataclass(slots=True)
class _Open:
    """A gate as one claim finds it. `room` counts starts, and `funds` costs."""

    gate: Gate
    room: float = math.inf
    funds: float = math.inf
    spacing: int = 0
    opens_at: int = NEVER  # when there may be more room or funds
    started: int = 0
    empty: bool = False
    reserved: float = math.inf  # the seniority of what waits for its budget


@dataclass(slots=True)
class ClaimGates:
    """The gates of one claim. `next_at` is when something that they held back may pass."""

    now: int
    capacity: Capacity  # that is left
    next_at: int = NEVER
    cut: bool = False
    lack: Lack | None = None
    _open: dict[str, _Open] = field(default_factory=dict)

    def hold(self, until: int) -> None:
        """Note that something is held back."""
        self.next_at = min(self.next_at, until)

    @property
    def readable(self) -> tuple[list[str] | None, list[str]]:
        """The parameters with which a statement leaves out what the worker cannot decrypt."""
        _, keys, skipped = self.capacity
        return None if keys is None else list(keys), list(skipped)

    def lacks(self, key_id: str | None, type_name: str) -> bool:
        """Whether the worker lacks a key that an operation needs, which is then noted."""
        if key_id is None or key_id in (self.capacity.keys or ()):
            return False
        self.lack = Lack(key_id, type_name)
        return True

    def fitting(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        """The first candidates, for which the worker has bytes left."""
        left = self.capacity.bytes
        for count, it in enumerate(candidates):
            if it.bytes and left <= 0:
                self.cut = True
                return candidates[:count]
            left -= it.bytes or 0
        return candidates

    def carry(self, taken: Sequence[Candidate]) -> None:
        """Count the bytes of what is taken."""
        if size := sum(it.bytes or 0 for it in taken):
            self.capacity = self.capacity._replace(bytes=self.capacity.bytes - size)

    def room(self, served: Served, wanted: int) -> Script[int]:
        """How many of a type may start, costs apart."""
        for gate in _gates(served):
            if gate.scope not in self._open:
                self._open[gate.scope] = yield from self._read(gate)
            if (found := self._open[gate.scope]).room < wanted:
                wanted = max(int(found.room), 0)
                self.hold(found.opens_at)
        return wanted

    def afford(self, served: Served, rank: int, candidates: Sequence[Candidate]) -> Script[int]:
        """How many of the first candidates fit, and the budget pays for. The next keeps later ones out."""
        candidates = self.fitting(candidates)
        for found in (self._open[gate.scope] for gate in served.shared if gate.costed):
            funds, empty, scope = found.funds, found.empty, found.gate.scope
            for count, it in enumerate(candidates):
                if it.expired:
                    continue
                if seniority(it.due, rank) > found.reserved:
                    self.hold(self.now + RECHECK // 10)
                    return count
                if (cost := it.cost or 0) > funds and not empty:
                    found.reserved = seniority(it.due, rank)
                    yield run("reserve", scope, found.reserved, self.now + RESERVED)
                    self.hold(found.opens_at)
                    return count
                if seniority(it.due, rank) == found.reserved:
                    found.reserved = math.inf
                    yield run("end reservation", scope)
                funds, empty = funds - cost, False
        return len(candidates)

    def charge(self, served: Served, taken: Sequence[Candidate]) -> Script[None]:
        """Count what starts against each gate."""
        self.carry(taken)
        if not (costs := [it.cost or 0 for it in taken if not it.expired]):
            return
        for gate in _gates(served):
            found = self._open[gate.scope]
            found.started += len(costs)
            found.room -= len(costs)
            if found.spacing:
                found.opens_at = self.now + found.started * found.spacing
                yield run_batch("pace", ("scope", "next_at"), [(gate.scope, found.opens_at)])
            if gate.period:
                step, cost = gate.period // BUCKETS, sum(costs) if gate.costed else len(costs)
                found.funds, found.empty = found.funds - cost, False
                yield run("spend", gate.scope, self.now // step * step, cost)
            if found.room <= 0:
                self.hold(found.opens_at)

    def _read(self, gate: Gate) -> Script[_Open]:
        row: Sequence[Any]
        [row] = yield run("gate", gate.scope)
        own: Sequence[Any] = gate.running, gate.burst, gate.spacing, gate.budget
        running, burst, spacing, budget = (
            a if a is not None else b for a, b in zip(row[1:], own, strict=False)
        )
        if (opens_at := max(row[0] or 0, (burst and row[5]) or 0)) > self.now:
            return _Open(gate, 0, opens_at=opens_at)
        found = _Open(gate, burst or math.inf, spacing=spacing)
        if running is not None:
            [(holders,)] = yield run("running", list(gate.types))
            found.room, found.opens_at = min(found.room, running - holders), self.now + RECHECK
        if gate.period:
            span = gate.period + gate.period // BUCKETS
            yield run("forget spends", gate.scope, self.now - span)
            [(spent, oldest)] = yield run("spent", gate.scope)
            found.funds, found.empty = budget - spent, spent <= 0
            found.opens_at = min(found.opens_at, (oldest or self.now) + span)
            if not gate.costed:
                found.room = min(found.room, found.funds)
            elif reserved := (yield run("reservation", gate.scope, self.now)):
                found.reserved = reserved[0][0]
        return found


def _gates(served: Served) -> tuple[Gate, ...]:
    own = Gate(served.type, [served.type], served.running, served.burst, served.spacing)
    return own, Gate(queue_scope(served.queue)), *served.shared
