from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from duly.timing.wheel import Wheel

YEAR = 366 * 86_400_000
KEYS = st.integers(0, 15)
EDGES = st.builds(lambda level, off: 64**level + off, st.integers(0, 7), st.integers(-1, 1))
SPANS = st.integers(0, 130) | EDGES | st.integers(0, 100 * YEAR)


class WheelAndList(RuleBasedStateMachine):
    @initialize(now=SPANS)
    def start(self, now):
        self.wheel, self.now, self.timers = Wheel(now), now, []

    @rule(key=KEYS, span=SPANS | st.integers(-100, 0))
    def add(self, key, span):
        self.wheel.add(key, self.now + span)
        others = [timer for timer in self.timers if timer[1] != key]
        self.timers = sorted([*others, (self.now + max(span, 0), key)])

    @rule(key=KEYS)
    def cancel(self, key):
        others = [timer for timer in self.timers if timer[1] != key]
        assert self.wheel.cancel(key) == (others != self.timers)
        self.timers = others

    @rule(span=SPANS)
    def advance(self, span):
        self.now += span
        fired, due = self.wheel.advance(self.now), {key: tick for tick, key in self.timers}
        expected = [timer for timer in self.timers if timer[0] <= self.now]
        assert sorted(fired) == sorted(key for _, key in expected)
        assert [due[key] for key in fired] == [tick for tick, _ in expected]
        del self.timers[: len(expected)]

    @rule(short=st.integers(0, 1))
    def advance_to_the_first_timer_or_just_short(self, short):
        self.advance(max(self.timers[0][0] - self.now - short, 0) if self.timers else 0)

    @invariant()
    def they_agree(self):
        assert len(self.wheel) == len(self.timers)
        assert all(key in self.wheel for _, key in self.timers)
        if self.timers:
            assert self.now <= self.wheel.next_tick() <= self.timers[0][0]
        else:
            assert self.wheel.next_tick() is None


TestWheelAgreesWithASortedList = WheelAndList.TestCase
TestWheelAgreesWithASortedList.settings = settings(max_examples=60, stateful_step_count=40)


def test_a_timer_years_ahead_costs_a_few_wakings_and_fires_on_its_tick():
    wheel = Wheel(12_345)
    wheel.add("far", 50 * YEAR + 1)
    fired = [wheel.advance(wheel.next_tick()) for _ in range(8) if len(wheel)]
    assert (fired[-1], wheel.now) == (["far"], 50 * YEAR + 1)


def test_a_clock_that_steps_back_fires_nothing_early():
    wheel = Wheel(1000)
    wheel.add("timer", 1001)
    assert wheel.advance(5) == wheel.advance(1000) == []
    assert wheel.advance(1001) == ["timer"]
