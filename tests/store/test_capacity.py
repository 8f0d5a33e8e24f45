"""A claim takes no more bytes than a worker has room for, and only what its keys decrypt."""

import pytest

from duly.store.capacity import Capacity, Lack
from duly.store.port import Served
from tests.store.driver import HOUR, admit, claim, events, ids

BIG = f'"{"x" * 10_000}"'
OURS, THEIRS = "aaaaaaaa", "bbbbbbbb"
WAYS = {"plain": {}, "in a lane": {"fair_lane": "lane"}}


def sealed(key_id, length=60):
    return f"enc1:{key_id}:{'A' * length}"


async def take(store, *served, **capacity):
    served = [Served(each) for each in served or ["job"]]
    return await store.claim(served, 100, HOUR, "{}", True, Capacity(**capacity))


@pytest.mark.parametrize("way", WAYS)
async def test_a_claim_stops_at_the_value_that_uses_up_its_bytes(store, way):
    large = await admit(store, 5, value=BIG, **WAYS[way])
    small = await admit(store, 3, type="small")

    first = await take(store, "job", "small", bytes=0)
    assert (sorted(ids(first)), first.cut) == (small, True)
    second = await take(store, bytes=1)
    assert (len(second), second.cut) == (1, True)
    third = await take(store, bytes=15_000)
    assert (len(third), third.cut) == (2, True)
    last = await take(store, bytes=15_000)
    assert not last.cut
    assert sorted(ids([*second, *third, *last])) == large


async def test_lapsed_leases_count_as_well(store, backend):
    await admit(store, 3, value=BIG)
    await claim(store)
    await backend.advance(2 * 3600)
    found = await take(store, bytes=15_000)
    assert ([each.lost for each in found], found.cut) == ([True, True], True)


async def test_a_claim_passes_over_other_keys_and_leaves_no_trace(store, backend):
    theirs = [(await admit(store, value=sealed(THEIRS, n)))[0] for n in (60, 600, 70_000)]
    theirs += await admit(store, 2, value=sealed(THEIRS), fair_lane="one")
    [skipped] = await admit(store, value=sealed(OURS))
    ours = await admit(store, value=sealed(OURS)) + await admit(store)
    ours += await admit(store, value=sealed(OURS), fair_lane="two")

    found = await take(store, keys=[OURS], skipped=[skipped])
    assert (sorted(ids(found)), found.lack) == (ours, Lack(THEIRS, "job"))
    assert [len(await events(store, each)) for each in theirs] == [1] * 5
    await backend.advance(1)
    found = await take(store, keys=[OURS, THEIRS])
    assert (sorted(ids(found)), found.lack) == ([*theirs, skipped], None)

    await backend.advance(2 * 3600)
    assert sorted(ids(await take(store, keys=[OURS]))) == [skipped, *ours]


async def test_work_behind_a_long_backlog_of_another_key_is_reached(store, backend):
    """Redis looks at 5,000 in one script, and keeps each minute's operations apart."""
    for _ in range(6):
        await admit(store, 900, value=sealed(THEIRS))
        await backend.advance(61)
    ours = await admit(store, 2, value=sealed(OURS))
    paced = Served("job", spacing=1, burst=10)
    found = await store.claim([paced], 100, HOUR, "{}", True, Capacity(keys=[OURS]))
    assert (sorted(ids(found)), found.lack) == (ours, Lack(THEIRS, "job"))


@pytest.mark.parametrize("count", [1, 3, 100])
async def test_another_keys_work_holds_up_nothing_in_its_fair_lane(store, backend, count):
    ours, theirs = [], []
    for key_id in (OURS, THEIRS, OURS, THEIRS, THEIRS, OURS, OURS):
        for lane in ("one", "two"):
            made = await admit(store, value=sealed(key_id), fair_lane=lane)
            (ours if key_id == OURS else theirs).extend(made)
        await backend.advance(1)
    capacity, found = Capacity(keys=[OURS], skipped=[ours[2]]), []
    while some := await store.claim([Served("job")], count, HOUR, "{}", True, capacity):
        found += ids(some)
        await backend.advance(1)
    assert sorted(found) == [*ours[:2], *ours[3:]]
    await backend.advance(1)
    assert sorted(ids(await take(store, keys=[OURS, THEIRS]))) == sorted([*theirs, ours[2]])


async def test_work_behind_long_backlogs_of_another_key_in_fair_lanes_is_reached(store, backend):
    for lane in ("one", "two") * 4:
        await admit(store, 900, value=sealed(THEIRS), fair_lane=lane)
    await backend.advance(1)
    ours = [(await admit(store, value=sealed(OURS), fair_lane=it))[0] for it in ("one", "two")]
    await backend.advance(1)
    assert sorted(ids(await take(store, keys=[OURS]))) == ours
