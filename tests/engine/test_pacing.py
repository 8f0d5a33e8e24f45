"""Pacing under a stream, on a loop whose clock only the test moves."""

import asyncio
import heapq
import itertools
import random
from types import SimpleNamespace

import pytest

from duly.engine.worker.pacing import BEAT, TURN, Pacing
from duly.store import hints
from duly.store.port import Hint

SLACK = 1e-6


class Nodes:
    """Stands for the loop, and for the channel that carries each hint to every node."""

    def __init__(self, count):
        self.now, self.claims, self.busy, self.dead = 1000.0, [], set(), set()
        self.refills = []
        self._alarms, self._order = [], itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(asyncio, "get_running_loop", lambda: self)
            self.all = [self._node(n, count) for n in range(count)]

    def _node(self, n, count):
        def look(hint):
            if Hint.DUE in hint and n not in self.dead:
                self.claims.append((self.now, n))
            if Hint.SOON in hint:
                self.refills.append(self.now)

        node = Pacing(look, lambda: n in self.busy, self.hint)
        if count > 1:
            node.rota = lambda turn: turn % count == n
        return node

    def time(self):
        return self.now

    def call_at(self, at, call, *arguments):
        heapq.heappush(self._alarms, (at, next(self._order), call, arguments))
        return at

    def sleep(self, seconds):
        end = self.now + seconds
        while self._alarms and self._alarms[0][0] <= end:
            at, _, call, arguments = heapq.heappop(self._alarms)
            self.now = max(self.now, at + SLACK / 10)
            call(*arguments)
        self.now = max(self.now, end)

    def hint(self, hint=Hint.DUE):
        for node in self.all:
            node.note_hint()
            node.ask(hint)

    def stream(self, gaps):
        """Return the longest that a hint waited for a claim."""
        sent = []
        for gap in gaps:
            self.sleep(gap)
            sent.append(self.now)
            self.hint()
        self.sleep(2)
        assert not self._alarms
        return max(next(at for at, _ in self.claims if at >= each) - each for each in sent)


@pytest.mark.parametrize("count", [1, 8])
def test_a_lone_operation_is_claimed_at_once_also_after_a_stream(count):
    nodes = Nodes(count)
    nodes.stream([0.002] * 100)
    nodes.claims.clear()
    assert nodes.stream([0.1] * 20) == 0
    assert len(nodes.claims) == 20 * count


@pytest.mark.parametrize("seed", range(20))
def test_no_hint_waits_longer_than_a_beat(seed):
    dice = random.Random(seed)
    rate = dice.choice([20, 100, 500, 5000])
    waited = Nodes(dice.randint(1, 9)).stream(dice.expovariate(rate) for _ in range(200))
    assert waited <= BEAT + SLACK


def test_a_stream_takes_one_claim_in_each_beat_and_eight_nodes_share_those():
    one, eight = Nodes(1), Nodes(8)
    for nodes in (one, eight):
        nodes.stream([0.002] * 2500)
    assert len(one.claims) < 1.05 * 5 / BEAT
    assert len(eight.claims) < 1.25 * len(one.claims)
    assert min(sum(n == node for _, n in eight.claims) for node in range(8)) > 50


def test_the_next_node_makes_up_for_a_turn_that_was_missed():
    nodes = Nodes(4)
    nodes.dead.add(2)
    assert BEAT < nodes.stream([0.002] * 500) <= TURN + BEAT + SLACK


def test_while_one_node_is_busy_none_waits_for_its_turn():
    nodes = Nodes(4)
    nodes.busy.add(0)
    nodes.stream([0.016] * 100)
    assert [sum(n == node for _, n in nodes.claims) for node in range(4)] == [100] * 4


def test_among_dense_timers_claims_go_by_the_beat_and_a_refill_waits_for_their_end():
    nodes = Nodes(1)
    began, [node] = nodes.now, nodes.all
    node.note_timers([n / 500 for n in range(1, 51)] + [0.2])
    for _ in range(5):
        node.ask(Hint.SOON)
        nodes.sleep(0.016)
    nodes.sleep(1)
    [refilled] = nodes.refills
    assert 0.1 - BEAT - SLACK <= refilled - began <= 0.1 + SLACK
    looks = [began, *(at for at, _ in nodes.claims), refilled]
    assert all(b - a <= BEAT + SLACK for a, b in itertools.pairwise(looks))
    assert looks == sorted(looks) and not nodes._alarms


@pytest.mark.parametrize("waits", [[], [0.001] * 15, [n / 200 for n in range(1, 50)]])
def test_few_or_sparse_timers_put_nothing_off(waits):
    nodes = Nodes(1)
    nodes.all[0].note_timers(waits)
    nodes.all[0].ask(Hint.SOON)
    nodes.sleep(1)
    assert (nodes.refills, nodes.claims) == ([1000], [])


async def test_hints_that_come_just_slower_than_the_first_gap_are_throttled_too(monkeypatch):
    now, sent, gaps = 0.0, [], []

    async def sleep(seconds):
        gaps.append(seconds)

    async def send(hint):
        sent.append(hint)

    monkeypatch.setattr(hints, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(hints, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    throttle = hints.HintThrottle(send)
    for pause in [0.002] * 20 + [1]:
        now += pause
        throttle.announce(Hint.DUE)
        await throttle.close()
    assert (len(sent), gaps[0], gaps[-2], gaps[-1]) == (21, 0.001, 0.016, 0.001)


async def test_a_hint_that_is_cut_off_as_the_loop_ends_is_sent_on_closing():
    sent, sending = [], asyncio.Queue()

    async def send(hint):
        sent.append(hint)
        if len(sent) == 1:
            sending.put_nowait(asyncio.current_task())
            await asyncio.Event().wait()

    throttle = hints.HintThrottle(send)
    throttle.announce(Hint.DUE)
    (await sending.get()).cancel()
    await throttle.close()
    assert sent == [Hint.DUE, Hint.DUE]
