"""Every store: turns among fair lanes, limits for each key, budgets and controls."""

import asyncio
from collections import Counter

import pytest

from duly.model.states import State
from duly.model.time import NEVER
from duly.store.controls import PASSES, RECHECK, Control, Gate, queue_scope
from duly.store.port import Served
from tests.store.driver import HOUR, admit, claim, ids, read, settle

TWO_EACH = [Served("job", key_running=2)]


async def fill(store, **counts):
    """Return the lane of each new operation, by ID."""
    return {
        each: lane for lane, n in counts.items() for each in await admit(store, n, fair_lane=lane)
    }


async def control(store, scope, lane_type="", before=None, body="{}", **fields):
    assert await store.write_controls([(before, Control(scope, lane_type, body, **fields))]) == [
        True
    ]


async def test_lanes_take_turns_and_a_lone_one_gets_every_slot(store):
    lanes = await fill(store, a=30, b=3, c=3)
    singly = [lanes[(await claim(store, 1))[0].id] for _ in range(6)]
    assert sorted(singly[:3]) == sorted(singly[3:]) == ["a", "b", "c"]
    assert Counter(lanes[each] for each in ids(await claim(store, 20))) == {"a": 18, "b": 1, "c": 1}
    assert len(await claim(store)) == 10 and await claim(store) == []


async def test_claims_of_several_favour_no_lane(store):
    lanes = await fill(store, a=30, b=30, c=30)
    for count in (2, 4, 5):
        taken = [each for _ in range(3) for each in ids(await claim(store, count))]
        assert Counter(lanes[each] for each in taken) == dict.fromkeys("abc", count)


async def test_a_claim_that_finds_only_lanes_held_back_asks_to_be_repeated_at_once(store):
    await fill(store, **{f"paused{n}": 1 for n in range(PASSES)})
    for n in range(PASSES):
        await control(store, f"paused{n}", "job", closed_until=NEVER)
    assert (found := await claim(store, 1)) == [] and found.held_for < RECHECK


async def test_priority_comes_before_turns_and_fair_types_take_turns(store):
    await admit(store, 5, fair_lane="a")
    await admit(store, 5, type="other", fair_lane="b")
    urgent = await admit(store, fair_lane="a", priority=2)
    assert ids(await claim(store, 1, ["job", "other"])) == urgent
    types = [(await claim(store, 1, ["job", "other"]))[0].type for _ in range(4)]
    assert Counter(types) == {"job": 2, "other": 2}


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
async def test_fair_types_take_turns_within_one_tick_of_the_clock(store, monkeypatch):
    await admit(store, 5, fair_lane="a")
    await admit(store, 5, type="other", fair_lane="b")
    now = await store.now()
    ticks = iter([now + 1000, *[now + 2000] * 3])

    def clock():
        yield from ()
        return next(ticks)

    monkeypatch.setattr("duly.store.sqlite.claim.clock", clock)
    types = [(await claim(store, 1, ["job", "other"]))[0].type for _ in range(4)]
    assert types == ["job", "other"] * 2


async def test_a_key_at_its_limit_lets_others_run_and_a_retry_frees_its_place(store, connect):
    lanes = await fill(store, a=9, b=1)
    stores = [store, await connect()]
    batches = await asyncio.gather(*(claim(each, 1, TWO_EACH) for each in stores))
    held = [*batches[0], *batches[1], *await claim(store, served=TWO_EACH)]
    assert Counter(lanes[each.id] for each in held) == {"a": 2, "b": 1}
    first, second = (each for each in held if lanes[each.id] == "a")
    await settle(store, first, State.RETRY_SCHEDULED, delay=HOUR)
    assert len(await claim(store, served=TWO_EACH)) == 1
    await settle(store, second)
    assert len(await claim(store, served=TWO_EACH)) == 1


async def test_what_falls_due_later_joins_its_idle_lane_then(store, backend):
    [later] = await admit(store, fair_lane="a", delay=HOUR)
    assert 0 < (await claim(store)).held_for <= HOUR + 2000
    await backend.advance(3601)
    [held] = await claim(store)
    await settle(store, held, State.RETRY_SCHEDULED, delay=HOUR)
    assert await claim(store) == []
    await backend.advance(3601)
    assert ids(await claim(store)) == [held.id] == [later]


async def test_a_fair_lane_keeps_to_the_order_of_a_serial_one(store):
    first, second = await admit(store, 2, fair_lane="a", lane="s")
    [held] = await claim(store)
    await settle(store, held)
    assert (held.id, ids(await claim(store))) == (first, [second])


async def test_a_keys_rate_outlasts_its_empty_lane(store, backend):
    paced = [Served("job", key_burst=1, key_spacing=HOUR)]
    await fill(store, a=1)
    await settle(store, *await claim(store, served=paced))
    lanes = await fill(store, a=1, b=1)
    assert [lanes[each] for each in ids(await claim(store, served=paced))] == ["b"]
    await backend.advance(3500)
    assert await claim(store, served=paced) == []
    await backend.advance(101)
    assert [lanes[each.id] for each in await claim(store, served=paced) if not each.lost] == ["a"]


async def test_what_expires_in_a_lane_is_offered_until_it_is_ended(store, backend):
    [late] = await admit(store, fair_lane="a", expires_in=0)
    for _ in range(2):
        assert [(each.id, each.expired) for each in await claim(store)] == [(late, True)]
        await backend.advance(3601)


async def test_controls_close_a_type_a_queue_or_a_key_and_override_limits(store, backend):
    await admit(store)
    [lapsing] = await claim(store)
    lanes = await fill(store, a=3, b=3)
    await admit(store, type="other")
    await control(store, "a", "job", closed_until=NEVER)
    await control(store, "job", closed_until=await store.now() + 2 * HOUR)
    await control(store, queue_scope("slow"), closed_until=NEVER)
    served = [*TWO_EACH, Served("other", queue="slow")]
    await backend.advance(3601)
    found = await claim(store, served=served)
    assert ids(found) == [lapsing.id] and found.held_for
    await settle(store, found[0], State.FAILED)
    await backend.advance(3601)
    assert [lanes[each] for each in ids(await claim(store, served=served))] == ["b", "b"]
    assert await store.write_controls([("stale", Control("a", "job", None))]) == [False]
    await control(store, "a", "job", "{}", "[]", running=3)
    assert [lanes[each] for each in ids(await claim(store, served=served))] == ["a"] * 3
    assert await store.list_controls("job", "", 9) == [Control("a", "job", "[]", running=3)]
    assert [each.scope for each in await store.list_controls("", "job", 9)] == ["queue slow"]
    await control(store, queue_scope("slow"), "", "{}", None)
    assert (await store.controls(["job", "queue slow"]))[1].keys() == {"job"}
    assert [each.type for each in await claim(store, served=served)] == ["other"]


async def test_a_shared_budget_keeps_its_funds_for_the_dearest_that_waits(store, backend):
    budget = Gate("limit x", ["job", "dear"], budget=100, period=HOUR // 4, costed=True)
    cheap, dear = [Served("job", shared=[budget])], [Served("dear", shared=[budget])]
    await admit(store, 6, cost=10, fair_lane="a")
    assert len(await claim(store, served=cheap)) == 6
    await admit(store, type="dear", cost=70)
    await backend.advance(1)
    await admit(store, 9, cost=10, fair_lane="a")
    await backend.advance(60)
    await store.spend("limit x", HOUR // 4, 61_000_000, -10)
    found = await claim(store, served=dear)
    assert found == [] and found.held_for > HOUR // 5
    reserved_at = await store.now()
    taken = await claim(store, served=cheap)
    assert taken == [] or await store.now() - reserved_at > 1_000_000  # it lasts two seconds
    await backend.advance(1000)
    assert len(await claim(store, served=dear)) == 1
    assert len(await claim(store, served=cheap)) == 3


async def test_types_share_a_limit_on_what_runs_and_a_budget_of_starts(store, backend):
    gate = Gate("limit x", ["job", "other"], running=3, budget=4, period=HOUR // 4)
    served = [Served(name, shared=[gate]) for name in gate.types]
    await admit(store, 2)
    await admit(store, 9, type="other")
    held = await claim(store, served=served)
    assert Counter(each.type for each in held) == {"job": 2, "other": 1}
    for each in held:
        await settle(store, each)
    [last] = await claim(store, served=served)
    await backend.advance(1000)
    assert len(await claim(store, served=served)) == 2
    assert (await read(store, last.id)).state is State.RUNNING
