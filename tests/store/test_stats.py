import asyncio
import random
from dataclasses import replace

from duly.engine.commands import search
from duly.model.states import State
from duly.store import port
from duly.store.depths import LANES
from duly.store.port import Query
from tests.store.driver import HOUR, admission, admit, claim, ids, settle, settlement, start


async def test_depths_count_what_waits_is_due_and_runs_for_each_type(store, backend):
    assert await store.depths() == []
    assert await settle(store, await start(store))
    assert await store.depths() == []

    await start(store)
    await admit(store, 2)
    await admit(store, 3, type="later", delay=9 * HOUR)
    first, *_ = await admit(store, 3, type="serial", lane="one")
    await claim(store, served=["serial"])
    await backend.advance(600)
    await admit(store, priority=2)

    job, later, serial = await store.depths()
    assert job._replace(oldest_wait=0)[:7] == ("job", 3, 3, 1, 0, False, 0)
    assert HOUR / 6 <= job.oldest_wait < HOUR
    assert later == ("later", 3, 0, 0, 0, False, 0, ())
    assert serial == ("serial", 2, 0, 1, 0, False, 0, ())
    assert await store.lines(["one", "none"]) == {"one": (first, 2)}


async def test_depths_miss_nothing_that_moves_while_they_are_counted(store):
    await admit(store, 3)

    async def move():
        for _ in range(30):
            for each in await claim(store):
                assert await settle(store, each, State.RETRY_SCHEDULED, delay=0)

    moving, totals = asyncio.create_task(move()), set()
    while not moving.done():
        totals.add(sum(it.waiting + it.running for it in await store.depths()))
    await moving
    assert totals == {3}


async def test_depths_count_fair_lanes_and_find_a_flood_among_too_many(store, backend):
    [oldest] = await admit(store, fair_lane="quiet")
    await backend.advance(600)
    await admit(store, 30, fair_lane="busy")
    await admit(store, 2, fair_lane="busy", priority=2)
    await admit(store, 4, fair_lane="asleep", delay=HOUR)
    await admit(store, 3)
    await backend.advance(1)
    [job] = await store.depths()
    assert (job.waiting, job.due, job.capped) == (40, 36, False)
    assert [it[:2] for it in job.lanes] == [("busy", 32), ("", 3), ("quiet", 1)]
    assert job.lanes[2][2:] == (job.oldest_wait, oldest)
    assert job.oldest_wait >= HOUR / 6

    await store.admit([admission(fair_lane=f"lane{n}") for n in range(LANES + 200)])
    await admit(store, 50, fair_lane="m")
    await backend.advance(1)
    [job] = await store.depths()
    assert (job.lanes[0][:2], job.capped) == (("m", 50), True)


async def test_a_depth_is_exact_or_says_that_it_is_capped(store, monkeypatch):
    monkeypatch.setattr(port, "COUNTED", 100)
    await admit(store, 150)
    await admit(store, 5, type="small")
    job, small = await store.depths()
    assert (job.due, job.capped) in [(150, False), (100, True)]
    assert (small.due, small.capped) == (5, False)


async def test_scanning_finds_what_a_search_does_however_short_its_reach(store, monkeypatch):
    monkeypatch.setattr(search, "REACH", 7)
    chance = random.Random(9)
    for _ in range(20):
        name, view = chance.choice("aab"), chance.choice(["[1]", "[2]"])
        await admit(store, 3, type=name, value_view=view, options='{"workflow":true}')
    states = [state for state in State if state not in (State.ACCEPTED, State.RUNNING)]
    held = await claim(store, 50, "ab")
    await store.settle([settlement(each, chance.choice(states)) for each in held[5:]])

    queries = [Query(s, t) for s in (None, *State) for t in (None, "b")]
    for group in [[q] for q in queries] + [[Query(shows=["2"])], queries[2:8:2]]:
        found, after = [], None
        while True:
            page, after = await search.scan(
                store, [replace(query, limit=3, after=after) for query in group]
            )
            found += ids(page)
            assert len(page) <= 3
            if after is None:
                break
        expected = [each.id for query in group for each in await store.search(query)]
        assert found == sorted(expected, reverse=True), group


async def test_a_page_stops_at_its_reach_and_says_where(store, monkeypatch):
    monkeypatch.setattr(search, "REACH", 7)
    [rare] = await admit(store, type="rare", value_view="[1]")
    rest = await admit(store, 20, value_view="[2]")
    assert await search.scan(store, [Query(shows=["1"], limit=2)]) == ([], rest[-7])
    page, after = await search.scan(store, [Query(State.ACCEPTED, "rare", limit=2)])
    assert (ids(page), after) == ([rare], None)
