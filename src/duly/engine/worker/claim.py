"""Claims for all of a worker's free slots at once, and starts the attempts."""

import asyncio
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from duly.engine.declare.gates import served
from duly.engine.declare.spec import OperationSpec
from duly.engine.execution.attempt import Attempt, Owner
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.engine.support.batcher import let_gather
from duly.engine.support.moves import dumps
from duly.engine.worker.intake import Intake
from duly.engine.worker.load import Load
from duly.engine.worker.slots import STARTS_PER_PASS, Slots
from duly.engine.worker.unreadable import Unreadable
from duly.engine.workflow.cache import Cache
from duly.engine.workflow.resume import Resume
from duly.model.errors import StoreError
from duly.model.retry import is_last_try
from duly.model.time import SECOND
from duly.store.capacity import Capacity, Lack
from duly.store.formats import Outdated
from duly.store.inbox import Arrival
from duly.store.port import Claim, Claims, Demand, Hint, Served, Settlement

log = logging.getLogger("duly.worker")

MAX_CLAIM = 1000
_LEAST_HALF = 100
_PAUSE_AFTER_ERROR = 0.25
_LEAST_WAIT_IN_LACK = SECOND // 4
_RENEWALS = 1.5  # intervals, in which every living worker renews its leases
_TIMER_SLACK = 0.001  # a loop's timer may ring this much early


class Claimer(Owner):
    """A slot is free again when its handler returns, so the next claim overlaps the last settle.

    Attempts that wait to be settled are bounded too, at one more set of slots. `Load` bounds
    the bytes of their values.
    """

    exchanges = True  # whether it may claim together with a settlement

    def __init__(
        self,
        runtime: Runtime,
        session: Session,
        operations: Mapping[str, OperationSpec],
        slots: int,
        resources: Any,
        stuck: Callable[[str], None],
    ) -> None:
        super().__init__(runtime, session, resources)
        self.attempts: set[Attempt] = set()
        self.quiet = asyncio.Event()  # no attempts
        self.claimed = asyncio.Event()  # set after each claim
        self.idle_at = 0.0  # when a claim last began with no attempts, and then found nothing
        self.started = 0  # attempts, in all
        self.workflows = Cache()
        self.intake = Intake(runtime, session)
        self.quiet.set()
        self._stuck = stuck
        self._operations = operations
        self._served = [_served(spec, runtime.specs) for spec in operations.values()]
        self.held_for: int | None = None  # how long the last claim said that some work must wait
        self._alarm: asyncio.TimerHandle | None = None
        # Whether the next in a lane may be of a type that only other workers serve.
        self._shares_lanes = any(
            other.serial_by and name not in operations for name, other in runtime.specs.items()
        )
        # Limits and breakers act on the claim, so what they let through must start at once.
        plain = not any(it.limited or it.gates.breaker or it.isolate for it in operations.values())
        self._slots = Slots(slots, claims_ahead=plain, store_is_here=not session.store.remote)
        # Under a backlog, handlers that wait on I/O end one by one, and a commit for each few
        # would cost more than they do.
        self._least = min(slots // 3, STARTS_PER_PASS)
        self._wake = asyncio.Event()
        self._claiming = asyncio.Lock()
        self._workflows = [name for name, spec in operations.items() if spec.signals is not None]
        self._serves_all = len(operations) == len(runtime.specs)
        self._inboxes: dict[str, tuple[int, list[Arrival]]] = {}  # that came with a claim
        if any(spec.signals is not None for spec in runtime.specs.values()) and self.exchanges:
            session.taker = self
        self._behind = False  # whether due work may be waiting for a slot
        self._load = Load()
        self._cut = False  # whether the last claim left work for want of bytes
        self._last_try: Claim | None = None
        self._stopping = False
        self._failing = False
        self._heard_at = (
            self._heard_since
        ) = -math.inf  # the store's last answer; its first in a row
        worker = f"{socket.gethostname()}:{os.getpid()}"
        self._data = dumps({"worker": worker})
        self._unreadable = Unreadable(session, worker)

    def wake(self) -> None:
        """Claim as soon as there is room."""
        self._wake.set()

    def stop(self) -> None:
        """Let `run` return, once a claim that is in flight has been started."""
        self._stopping = True
        if self._alarm:
            self._alarm.cancel()
        if self.session.taker is self:
            self.session.taker = None
        self._least = self.session.settlements.least = 0
        self._slots.plan(backlog=False)
        self._wake.set()

    async def run(self) -> None:
        """Claim whenever woken."""
        while True:
            await self._wake.wait()
            self._wake.clear()
            if self._stopping:
                async with self._claiming:
                    return
            if self.intake.holds_claims:
                await self.intake.let_finish()
            if self._behind and self._room():
                await let_gather(self._room, lambda: self._least)
            async with self._claiming:
                if not (room := self._room()):
                    self._behind = True
                elif not self._stopping:
                    await self._claim(room)

    async def exchange(self, settlements: Sequence[Settlement]) -> tuple[list[bool], bool] | None:
        """Under a backlog, two calls side by side do more than one."""
        if self._behind or self._stopping or self._claiming.locked() or not (room := self._room()):
            return None
        if not all(s.attempt for s in settlements) or not any(map(_makes_work, settlements)):
            return None
        async with self._claiming:
            asked_at, demand = time.monotonic(), self._demand(room, self._served, self._load.room)
            answer = await self.session.store.exchange(settlements, demand, self._workflows)
            self._inboxes.update(answer.inboxes)
            self._take(answer.claims, room, asked_at)
        return answer.applied, self._serves_all and not (self._behind or self._cut)

    def _room(self) -> int:
        """Much room is claimed in halves: the store fetches one while the loop runs the other."""
        slots = self._slots
        whole = slots.count + slots.ahead
        half = min(max(whole // 2, _LEAST_HALF), MAX_CLAIM)
        return max(min(slots.free + slots.ahead, 2 * whole - len(self.attempts), half), 0)

    def _demand(self, room: int, served: Sequence[Served], size: int) -> Demand:
        lease = round(self.session.lease * SECOND)
        capacity = Capacity(size, skipped=self._unreadable.skipped())
        return Demand(served, room, lease, self._data, self._last_try is None, capacity)

    async def _claim(self, room: int) -> None:
        """A worker that is full of large values may still take a few, so that nothing deadlocks."""
        load = self._load
        await self._ask(self._demand(room, self._served, load.room))
        if not self._cut or load.room > 0 or self._stopping or not (room := self._room()):
            return
        if extra := load.room_in_stall(self.session.waiters.handlers):
            await self._ask(self._demand(room, self._served, extra))
        elif others := [each for each in self._served if not load.types[each.type]]:
            await self._ask(self._demand(room, others, 1))
        self._cut = True

    async def _ask(self, demand: Demand) -> None:
        asked_at, was_quiet = time.monotonic(), self.quiet.is_set()
        attempts = len(self.attempts)
        try:
            with self.session.meters.timing("claim"):
                claims = await self.session.store.claim(*demand)
        except Outdated as error:
            self.stop()
            self.idle_at = math.inf
            self.claimed.set()
            self.stuck(str(error))
            return
        except StoreError as error:
            if not self._failing:
                log.error("cannot claim, and will keep trying: %s", error)
            self._failing = True
            await asyncio.sleep(_PAUSE_AFTER_ERROR)
            return
        if claims.held_for is not None and len(self.attempts) < attempts:
            self._wake.set()  # what has ended meanwhile may have made room under a limit
        self._take(claims, demand.room, asked_at)
        if was_quiet and not claims:
            self.idle_at = asked_at
        self.claimed.set()

    def _take(self, claims: Claims, room: int, asked_at: float) -> None:
        if (now := time.monotonic()) - self._heard_at > self.session.lease / 2:
            self._heard_since = now
        self._heard_at = now
        if self._failing:
            self._failing = False
            log.warning("the store is back")
        self._behind, self._cut = len(claims) == room, claims.cut
        self._slots.plan(self._behind and not self._stopping)
        least = self._least + self._slots.ahead // 3
        self.session.settlements.least = least if self._behind and not self._stopping else 0
        if claims.lack is not None:
            self._unreadable.note(claims.lack)
            if (
                not claims and claims.held_for is not None
            ):  # which may be for lanes that it cannot read
                claims.held_for = max(claims.held_for, _LEAST_WAIT_IN_LACK)
        if claims.held_for is not None or self._alarm:
            self._set_alarm(claims.held_for)
        if not claims:
            return
        self.quiet.clear()
        self.session.activity.touch()
        self.started += len(claims)
        self._load.add(claims)
        for claim in claims:
            if claim.losses and not claim.lost and is_last_try(claim.losses):
                self._last_try = claim
        attempts = [self._attempt(claim, asked_at) for claim in claims]
        self.attempts.update(attempts)
        self._slots.add(attempts)
        if self._behind or self._cut:
            self._wake.set()

    def grace_for_lapsed(self) -> float:
        """Seconds for which a thread's worker may still take back a lease that ran out.

        An outage ends every lease, though threads run on. So a worker that has only just heard from
        the store, after its start or a long silence, gives the others the first word.
        """
        return self._heard_since + _RENEWALS * self.heartbeat.interval - time.monotonic()

    def _set_alarm(self, held_for: int | None) -> None:
        """Claim again as soon as what was held back may start."""
        if self._alarm:
            self._alarm.cancel()
        self.held_for, self._alarm = held_for, None
        if held_for is not None:
            self._alarm = self.session.loop.call_later(
                held_for / SECOND + _TIMER_SLACK, self._resume
            )

    def _resume(self) -> None:
        self._wake.set()
        if self._slots.free <= 0 and not self._stopping:
            self.session.store.announce(Hint.DUE)

    def _attempt(self, claim: Claim, asked_at: float) -> Attempt:
        if (spec := self._operations[claim.type]).signals is None:
            return Attempt(self, spec, claim, asked_at)
        ends = self._inboxes.pop(claim.id, None)
        return Resume(self, spec, claim, asked_at, self.workflows, ends)

    def freed(self, attempt: Attempt) -> None:
        self._slots.release(attempt)
        if self._behind:
            self._wake.set()

    def ended(self, attempt: Attempt, applied: Settlement | None) -> None:
        self.attempts.discard(attempt)
        if self._load.held:
            self._load.remove(attempt.claim)
        if not self.attempts:
            self.quiet.set()
        if attempt.claim is self._last_try:
            self._last_try = None
            self._wake.set()
        elif self._behind or self._cut or self._alarm or attempt.spec.waits_its_turn:
            self._wake.set()
        if self._shares_lanes and attempt.spec.serial_by:
            self.session.hint(Hint.DUE)

    def holds_others(self) -> None:
        self._slots.hand_back_ahead()

    def avoid(self, claim: Claim, key_id: str) -> bool:
        return self._unreadable.skip(claim.id, Lack(key_id, claim.type))

    def stuck(self, reason: str) -> None:
        self._stuck(reason)


def _makes_work(settlement: Settlement) -> bool:
    return bool(settlement.parent or settlement.admissions)


def _served(spec: OperationSpec, specs: Mapping[str, OperationSpec]) -> Served:
    def sharers(limit: str) -> list[str]:
        return [it.name for it in specs.values() if limit in (n.name for n in it.gates.named)]

    return served(spec.name, spec.queue, spec.gates, sharers)
