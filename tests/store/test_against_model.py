"""Every store: random histories agree with a small model of the port."""

import asyncio
import os
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from duly.model.ids import new_id
from duly.model.states import QUEUED, Event, State
from duly.model.time import NEVER
from duly.store import open_store
from duly.store.controls import Control
from duly.store.port import LAST_TRY, Admission, Key, Served, Verdict
from tests.store.driver import HOUR, admission, claim, events, read, settlement
from tests.support.sizes import size

SEED = int(os.environ.get("DRILL_SEED") or 1)
NAMES = st.sampled_from([None, None, "a", "b"])
HOURS = st.sampled_from([0, 0, 1, 3])
LIMITS = st.sampled_from([None, 1, 2])
PICK = st.integers(0, 1000)


@dataclass
class Modelled:
    admission: Admission
    due: int
    rank: int
    journal: list
    state: State = State.ACCEPTED
    attempt: int = 0
    moves: int = 0  # stands for the fence
    ended: int | None = None


class Port(RuleBasedStateMachine):
    """The model's clock counts whole hours, so the real time that a run takes never matters."""

    def __init__(self, run, store, backend):
        super().__init__()
        self.run, self.store, self.backend = run, store, backend
        self.type, self.now = new_id(), 0  # histories share a store, each under its own names
        self.operations, self.claims, self.applied = {}, [], []

    def unfinished(self):
        return [o for o in self.operations.values() if not o.state.terminal]

    def fair_lane(self, pick):
        return None

    def refusal(self, new):
        for old in self.operations.values():
            key, live = old.admission.key, old.ended is None or self.now < old.ended + 1
            if new.key and key and key.digest == new.key.digest and live:
                return Verdict.REPLAYED if key == new.key else Verdict.CONFLICT, old.admission.id
        for old in self.unfinished():
            if new.reference and old.admission.reference == new.reference:
                return Verdict.DUPLICATE, old.admission.id
        return None

    @rule(
        batch=st.lists(
            st.tuples(HOURS, st.integers(0, 3), NAMES, NAMES, NAMES, st.booleans(), PICK),
            min_size=1,
            max_size=4,
        )
    )
    def admit(self, batch):
        admissions, expected = [], []
        for hours, priority, lane, reference, key, same, fair in batch:
            new = admission(
                type=self.type,
                delay=hours * HOUR,
                priority=priority,
                lane=lane and self.type + lane,
                reference=reference and self.type + reference,
                key=key and Key(self.type + key, str(same), HOUR),
                fair_lane=self.fair_lane(fair),
            )
            admissions.append(new)
            expected.append(self.refusal(new))
            if expected[-1] is None:
                self.operations[new.id] = Modelled(
                    new, self.now + hours, priority, [Event.ACCEPTED]
                )
        assert self.run(self.store.admit(admissions)) == expected

    @precondition(lambda self: self.operations)
    @rule(pick=PICK)
    def repeat_admission(self, pick):
        old = choose(list(self.operations.values()), pick)
        assert self.run(self.store.admit([old.admission])) == [None]

    @rule(hours=st.integers(1, 2))
    def advance(self, hours):
        self.run(self.backend.advance(hours * 3600 + 1))
        self.now += hours

    @rule(count=st.integers(1, 5), last_try=st.booleans(), limit=st.sampled_from([None, 2]))
    def claim(self, count, last_try, limit):
        running, ready = self.running(), self.ready()
        lapsed = [o for o in running if o.due <= self.now][:count]
        ready = [o for n, o in enumerate(ready) if o.rank < LAST_TRY or (last_try and n == 0)]
        room = min(count - len(lapsed), max(limit - len(running), 0) if limit else count)
        claims = self.run(claim(self.store, count, [Served(self.type, limit)], last_try))
        assert sum(held.lost for held in claims) == len(lapsed)
        started = [self.operations[held.id] for held in claims if not held.lost]
        assert sorted((-o.rank, o.due) for o in started) == [(-o.rank, o.due) for o in ready[:room]]
        self.note(claims)

    def running(self):
        return [o for o in self.unfinished() if o.state is State.RUNNING]

    def ready(self):
        heads = {o.admission.lane or o.admission.id: o for o in reversed(self.unfinished())}
        ready = [o for o in heads.values() if o.state in QUEUED and o.due <= self.now]
        return sorted(ready, key=lambda o: (-o.rank, o.due))

    def note(self, claims):
        running, ready = self.running(), self.ready()
        for held in claims:
            o = self.operations[held.id]
            assert o.due <= self.now and o in (running if held.lost else ready)
            if not held.lost:
                o.journal.append(Event.ATTEMPT_STARTED)
                o.attempt += 1
            o.state, o.due, o.moves = State.RUNNING, self.now + 1, o.moves + 1
            assert (held.attempt, held.sequence) == (o.attempt, len(o.journal))
            self.claims.append((held, o.moves))

    @precondition(lambda self: self.claims)
    @rule(pick=PICK)
    def renew(self, pick):
        held, moves = choose(self.claims, pick)
        o = self.operations[held.id]
        assert self.run(self.store.renew([(held.id, held.fence)], HOUR)) == [o.moves == moves]
        if o.moves == moves:
            o.due = self.now + 1

    @precondition(lambda self: self.claims)
    @rule(pick=PICK, retry=st.booleans(), hours=HOURS, rank=st.sampled_from([0, 2, LAST_TRY]))
    def settle(self, pick, retry, hours, rank):
        held, moves = choose(self.claims, pick)
        state = State.RETRY_SCHEDULED if retry else State.COMPLETED
        self.move(held, moves, state, hours, rank, Event.ATTEMPT_LOST if held.lost else None)

    @precondition(lambda self: any(o.state in QUEUED for o in self.unfinished()))
    @rule(pick=PICK, cancel=st.booleans(), hours=HOURS)
    def cancel_or_reschedule(self, pick, cancel, hours):
        o = choose([o for o in self.unfinished() if o.state in QUEUED], pick)
        found = self.run(read(self.store, o.admission.id))
        self.move(found, o.moves, State.CANCELLED if cancel else o.state, hours, o.rank, None)

    def move(self, held, moves, state, hours, rank, cause):
        o = self.operations[held.id]
        move = settlement(
            held, state, delay=hours * HOUR, rank=rank, cause=cause, data=f'{{"n":"{new_id()}"}}'
        )
        assert self.run(self.store.settle([move])) == [o.moves == moves]
        if o.moves == moves:
            o.state, o.due, o.rank, o.moves = state, self.now + hours, rank, moves + 1
            o.journal += filter(None, [cause, move.event])
            o.ended = self.now if state.terminal else None
            self.applied.append(move)

    @precondition(lambda self: self.applied)
    @rule(pick=PICK)
    def repeat_settlement(self, pick):
        assert self.run(self.store.settle([choose(self.applied, pick)])) == [True]

    @invariant()
    def states_agree(self):
        found = self.run(self.store.read(list(self.operations)))
        assert {name: (s.state, s.attempt) for name, s in found.items()} == {
            name: (o.state, o.attempt) for name, o in self.operations.items()
        }

    def teardown(self):
        for name, o in self.operations.items():
            assert self.run(events(self.store, name)) == o.journal


class FairPort(Port):
    """Most operations have a fair lane, which has a limit and may be paused."""

    def __init__(self, *given):
        super().__init__(*given)
        self.paused = set()

    def fair_lane(self, pick):
        return None if pick % 4 == 3 else f"{self.type} {pick % 4}"

    @rule(pick=st.integers(0, 2))
    def pause_or_resume(self, pick):
        self.paused ^= {lane := self.fair_lane(pick)}
        before, body = (None, "{}") if lane in self.paused else ("{}", None)
        control = Control(lane, self.type, body, NEVER if body else 0)
        assert self.run(self.store.write_controls([(before, control)])) == [True]

    @initialize(limit=LIMITS)
    def declare(self, limit):
        self.limit = limit

    @rule(limit=LIMITS)
    def deploy(self, limit):
        """It takes time, since a lane that was found full is left alone for a second."""
        self.declare(limit)
        self.advance(1)

    @rule(count=st.integers(1, 5))
    def claim(self, count):
        limit = self.limit
        claims = self.run(claim(self.store, count, [Served(self.type, key_running=limit)], False))
        started = [self.operations[held.id] for held in claims if not held.lost]
        room, running = count - sum(held.lost for held in claims), self.running()
        # A store may give up on a lease that ran out an hour ago.
        recent = [o for o in running if o.due >= self.now]
        least, most = (self.passing(self.ready(), it, limit)[:room] for it in (running, recent))
        assert self.passing(started, recent, limit) == started
        assert len(least) <= len(started) <= len(most)
        if recent == running:
            assert sorted(o.rank for o in started) == sorted(o.rank for o in least)
        self.note(claims)

    def passing(self, ready, holders, limit):
        """Those that their lanes let start, if they are taken in order."""
        held, passed = Counter(o.admission.fair_lane for o in holders), []
        for o in ready:
            lane = o.admission.fair_lane
            full = lane and limit and held[lane] >= limit
            if o.rank < LAST_TRY and not full and lane not in self.paused:
                held[lane] += 1
                passed.append(o)
        return passed


def choose(items, pick):
    """Small picks, which Hypothesis favours, choose the newest."""
    return items[-1 - pick % len(items)]


@pytest.mark.parametrize(
    ("model", "examples"), [(Port, size(20, drill=25)), (FairPort, size(5, drill=100))]
)
def test_the_store_agrees_with_the_model(backend, model, examples):
    print(f"DRILL_SEED={SEED}")
    with asyncio.Runner() as runner:
        store = runner.run(open_store(backend.url))
        try:
            run_state_machine_as_test(
                seed(SEED)(lambda: model(runner.run, store, backend)),
                settings=settings(max_examples=examples, stateful_step_count=40),
            )
        finally:
            runner.run(store.close())
