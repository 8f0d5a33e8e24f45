import random

import pytest
from msgspec.structs import replace

from duly.timing.schedule import Plan, ScheduleState

PLANS = [Plan("*/5 * * * *"), Plan("*/15 * * * *"), Plan(every=420), Plan(every=3600)]


@pytest.mark.parametrize("seed", range(20))
def test_every_tick_runs_or_is_recorded_as_skipped_and_never_both(seed, monkeypatch):
    monkeypatch.setattr("duly.timing.schedule.SKIPS_KEPT", 1000)
    chance, now = random.Random(seed), 2_000_000_000
    first = it = ScheduleState(chance.choice(PLANS), "", None, now, now)
    ran = []
    for _ in range(40):
        now += chance.randrange(4000)
        if chance.random() < 0.3:
            it = it.skipping(now, chance.choice(["paused", "overlap"]))
        elif tick := it.latest(now):
            it = ScheduleState.load(it.skipping(tick - 1, "missed").ran(tick, "id").dump())
            ran.append(tick)
    skipped = [t for s in it.skips for t in replace(first, done=s.first - 1).owed(s.last)]
    assert sorted(ran + skipped) == list(first.owed(now))


def test_a_new_timing_owes_only_a_tick_that_the_old_one_had_too():
    hourly = ScheduleState(Plan("0 * * * *"), "", None, 0, 0)
    shared = hourly.following(Plan("*/30 * * * *", catch_up=True), 7300)
    assert list(shared.owed(7300)) == [7200]
    assert [(it.reason, it.first, it.last) for it in shared.skips] == [("changed", 3600, 3600)]
    assert hourly.following(Plan("15 * * * *"), 7300).next == 8100
    assert hourly.following(Plan(every=60), 7300).next == 7360
