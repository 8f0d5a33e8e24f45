"""Every store: claims, leases, lanes and limits."""

import asyncio

from duly.model.states import Event, State
from duly.store.port import LAST_TRY, Served
from tests.store.driver import HOUR, admit, claim, events, ids, read, settle, settlement, start


async def test_a_claim_starts_an_attempt_and_journals_it(store):
    held = await start(store, priority=2, owner="o", roles="[]")
    assert (held.type, held.priority, held.owner, held.roles) == ("job", 2, "o", "[]")
    assert (held.attempt, held.sequence, held.failures, held.losses) == (1, 2, 0, 0)
    assert not held.lost and not held.inline
    found = await read(store, held.id)
    assert (found.state, found.fence) == (State.RUNNING, held.fence)
    assert found.created_at + HOUR <= found.due <= found.now + HOUR
    started = (await store.journal(held.id))[1]
    assert (started.event, started.attempt) == (Event.ATTEMPT_STARTED, 1)
    assert started.data["worker"] == "w"
    assert await claim(store) == []


async def test_nothing_is_claimed_early(store, backend):
    waiting = await admit(store, delay=HOUR) + await admit(store, at=await store.now() + HOUR)
    await backend.advance(3000)
    assert await claim(store) == []
    await backend.advance(601)
    assert sorted(ids(await claim(store))) == waiting


async def test_unknown_types_are_left_waiting_or_lapsed(store, backend):
    await start(store)
    await admit(store)
    await backend.advance(3601)
    assert await claim(store, served=["other"]) == []
    assert len(await claim(store)) == 2


async def test_higher_priorities_go_first_and_then_the_longest_wait(store, backend):
    names = []
    for name, priority in [("b", 0), ("a", 0), ("a", 3), ("b", 1), ("a", 3), ("b", 3)]:
        names += await admit(store, type=name, priority=priority)
        await backend.advance(1)
    order = [(await claim(store, 1, "ab"))[0].id for _ in names]
    assert order == [names[index] for index in (2, 4, 5, 3, 0, 1)]


async def test_a_large_claim_takes_just_its_count(store, backend):
    await admit(store, 600)
    first = await claim(store, 250)
    await backend.advance(3601)
    second = await claim(store, 550)
    assert len(set(ids(second))) == 550
    assert {held.id for held in second if held.lost} == set(ids(first))


async def test_a_lapsed_lease_goes_first_takes_the_fence_and_starts_nothing(store, backend):
    held = await start(store)
    await admit(store, priority=3)
    await backend.advance(3601)
    [lost] = await claim(store, 1)
    assert lost.lost and lost.fence > held.fence
    assert (lost.id, lost.attempt, lost.sequence) == (held.id, 1, 2)
    assert await events(store, held.id) == [Event.ACCEPTED, Event.ATTEMPT_STARTED]
    assert held.id not in ids(await claim(store))
    assert await store.renew([(held.id, held.fence), (lost.id, lost.fence)], HOUR) == [False, True]


async def test_renewing_keeps_a_lease_even_a_lapsed_one_that_nobody_took(store, backend):
    held = await start(store)
    for seconds in (3000, 3000, 4000):
        await backend.advance(seconds)
        assert await store.renew([(held.id, held.fence)], HOUR) == [True]
        assert await claim(store) == []
    await backend.advance(3601)
    assert ids(await claim(store)) == [held.id]


async def test_a_late_heartbeat_leaves_a_retrys_due_time_alone(store):
    held = await start(store)
    await settle(store, held, State.RETRY_SCHEDULED, delay=5 * HOUR)
    due = (await read(store, held.id)).due
    assert await store.renew([(held.id, held.fence)], HOUR) == [False]
    assert (await read(store, held.id)).due == due


async def test_last_tries_are_claimed_first_singly_and_only_when_allowed(store):
    suspects = await admit(store, 2) + await admit(store, type="other")
    both = ["job", "other"]
    for held in await claim(store, served=both):
        await settle(store, held, State.RETRY_SCHEDULED, rank=LAST_TRY, losses=4)
    healthy = await admit(store)
    assert ids(await claim(store, served=both, last_try=False)) == healthy
    await admit(store, priority=3)
    [first] = await claim(store, 1, both)
    assert (first.id in suspects, first.losses, first.priority) == (True, 4, 0)
    assert len(set(ids(await claim(store, served=both))) & set(suspects)) == 1


async def test_a_lane_runs_one_at_a_time_in_admission_order(store):
    lane = await admit(store, 2, lane="a") + await admit(store, lane="a", priority=3)
    beside = await admit(store, lane="b")
    held, other = sorted(await claim(store))
    assert [held.id, other.id] == lane[:1] + beside
    for following in lane[1:]:
        assert await claim(store) == []
        await settle(store, held, State.FAILED)
        [held] = await claim(store)
        assert held.id == following
    await settle(store, held)
    assert await admit(store, lane="a") == ids(await claim(store))


async def test_a_retry_keeps_its_place_at_the_head_of_its_lane(store, backend):
    first, _ = await admit(store, 2, lane="a")
    await settle(store, (await claim(store))[0], State.RETRY_SCHEDULED, delay=HOUR)
    assert await claim(store) == []
    await backend.advance(3601)
    assert ids(await claim(store)) == [first]


async def test_cancelling_or_rescheduling_within_a_lane_lets_nobody_jump(store):
    _, second, third, _ = await admit(store, 4, lane="a")
    [held] = await claim(store)
    assert await settle(store, await read(store, second), State.CANCELLED)
    assert await settle(store, await read(store, third), State.ACCEPTED)
    assert await claim(store) == []
    await settle(store, held)
    assert ids(await claim(store)) == [third]


async def test_a_running_limit_holds_across_racing_connections(store, connect):
    await admit(store, 10)
    limited = [Served("job", running=3)]
    stores = [await connect() for _ in range(4)]
    batches = await asyncio.gather(*(claim(each, 2, limited) for each in stores))
    held = [each for batch in batches for each in batch] + await claim(store, served=limited)
    assert len(held) == 3
    free = await admit(store, type="free")
    assert ids(await claim(store, 1, [*limited, "free"])) == free
    await settle(store, held[0])
    assert len(await claim(store, served=limited)) == 1


async def test_a_rate_limit_spaces_claims_across_connections(store, connect, backend):
    await admit(store, 5, priority=1)
    await admit(store, 5)
    paced, other = [Served("job", burst=6, spacing=HOUR)], await connect()
    assert await store.settle([*map(settlement, await claim(store, served=paced))]) == [True] * 6
    await backend.advance(5 * 3600)
    assert await claim(other, served=paced) == []
    await backend.advance(3601)
    assert len(await claim(other, served=paced)) == 4


async def test_limits_do_not_hold_back_a_lapsed_lease(store, backend):
    await admit(store, 2)
    limited = [Served("job", running=1, burst=1, spacing=9 * HOUR)]
    [held] = await claim(store, served=limited)
    await backend.advance(3601)
    assert ids(await claim(store, served=limited)) == [held.id]


async def test_racing_claimers_run_each_operation_once(store, connect):
    names = await admit(store, 200) + await admit(store, 10, lane="a")

    async def drain(own):
        done = []
        while batch := await claim(own, 7):
            assert all(await own.settle([settlement(held) for held in batch]))
            done += ids(batch)
        return done

    shares = await asyncio.gather(*[drain(await connect()) for _ in range(4)])
    assert sorted(name for share in shares for name in share) == names


async def test_racing_claimers_take_each_lapsed_lease_once(store, connect, backend):
    names = await admit(store, 40)
    await claim(store)
    await backend.advance(3601)
    shares = await asyncio.gather(*[claim(await connect(), 15) for _ in range(4)])
    assert sorted(held.id for share in shares for held in share) == names
