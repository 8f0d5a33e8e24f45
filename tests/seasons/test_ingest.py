import asyncio
import random
from datetime import UTC, datetime, timedelta

import pytest

import duly
from duly.engine.app import runtime_of
from duly.model.errors import InvalidValue, Misuse
from duly.seasons import SeasonRefused, Seasons
from duly.seasons.ranking import live_scores

OPENS, CLOSES = datetime(2090, 9, 1, tzinfo=UTC), datetime(2090, 10, 1, tzinfo=UTC)
MIDDLE = OPENS + timedelta(days=10)
TICK, HOUR = timedelta(microseconds=1), timedelta(hours=1)


def rules(*lines):
    times = f"opens_at = {OPENS.isoformat()}\ncloses_at = {CLOSES.isoformat()}"
    return "\n".join([times, *lines, "[[tiers]]\nranks = [1, 3]\nrewards = { gems = 1 }"])


def event(event_id, account="ann", score=1, at=MIDDLE, **more):
    return {"event_id": event_id, "account": account, "score": score, "occurred_at": at, **more}


def on(shard, position, **more):
    return event(f"{shard}{position}", shard=shard, position=position, **more)


async def board(seasons):
    return [(each.account, each.score) for each in (await seasons.standings("s")).standings]


async def holds(seasons):
    return {each.event_id: each.reason for each in await seasons.held("s")}


def counts(receipt):
    return {name: n for name, n in receipt if n and name != "problems"}


@pytest.fixture
async def live(seasons, travel):
    await seasons.create("s", rules())
    await travel(MIDDLE)
    return seasons


@pytest.fixture
async def sharded(seasons, travel):
    await seasons.create("s", rules('shards = ["eu", "us"]'))
    await travel(MIDDLE)
    return seasons


async def test_an_event_counts_from_the_opening_until_just_before_the_close(live, travel):
    await travel(CLOSES)
    times = [OPENS - TICK, OPENS, CLOSES - TICK, CLOSES, CLOSES + TICK]
    receipt = await live.submit("s", [event(f"e{n}", f"a{n}", at=at) for n, at in enumerate(times)])
    assert counts(receipt) == {"counted": 2, "outside": 3}
    assert await board(live) == [("a1", 1), ("a2", 1)]


@pytest.mark.parametrize(("late", "fate"), [("hold", "held"), ("discard", "late")])
async def test_an_event_counts_until_the_very_end_of_grace(seasons, travel, tmp_path, late, fate):
    await seasons.create("s", rules(f'late = "{late}"'))
    await travel(CLOSES + HOUR)
    end, path = CLOSES + timedelta(seconds=30), tmp_path / "events.csv"
    rows = [
        f"e{n},a{n},1,{MIDDLE.isoformat()},{(end + (n - 1) * TICK).isoformat()}" for n in range(3)
    ]
    path.write_text("\n".join(["event_id,account,score,occurred_at,received_at", *rows]))
    await seasons.import_file("s", path)
    assert counts(await seasons.submit("s", [event("e3", "a3")])) == {fate: 1}
    assert await board(seasons) == [("a0", 1), ("a1", 1)]
    assert counts((await seasons.describe("s")).events) == {"counted": 2, fate: 2}
    if late == "hold":
        assert await holds(seasons) == {"e2": "late", "e3": "late"}
    else:
        assert await holds(seasons) == {}
        with pytest.raises(SeasonRefused, match="discard"):
            await seasons.admit("s", "e3", "an outage")


async def test_a_repeat_counts_once_and_other_content_is_reported(live):
    first, other = event("e", evidence={"a": 1, "b": 2}), event("e", score=9)
    receipt = await live.submit("s", [first, first, other])
    assert counts(receipt) == {"counted": 1, "duplicate": 1, "refused": 1}
    receipt = await live.submit("s", [event("e", evidence={"b": 2, "a": 1}), other, event("f")])
    assert counts(receipt) == {"counted": 1, "duplicate": 1, "refused": 1}
    assert [(p.index, p.event_id, p.code) for p in receipt.problems] == [(1, "e", "id_conflict")]
    assert await board(live) == [("ann", 2)]


async def test_racing_batches_count_each_event_once(live):
    batches = [[event(f"e{n}") for n in range(start, start + 20)] for start in range(0, 60, 10)]
    receipts = await asyncio.gather(*(live.submit("s", batch) for batch in batches))
    assert sum(receipt.counted for receipt in receipts) == 70
    assert await board(live) == [("ann", 70)]


async def test_each_bad_event_is_named_and_the_rest_are_stored(sharded):
    taken = event("other", shard="eu", position=1)
    batch = [on("eu", 2, score=1.5), 7, on("eu", 1), taken, on("mars", 1), event("bare")]
    receipt = await sharded.submit("s", batch)
    assert counts(receipt) == {"counted": 1, "refused": 5}
    assert [(p.index, p.event_id, p.code) for p in receipt.problems] == [
        (0, "eu2", "invalid"),
        (1, None, "invalid"),
        (3, "other", "position_conflict"),
        (4, "mars1", "invalid"),
        (5, "bare", "invalid"),
    ]


async def test_a_batch_past_a_limit_stores_nothing(live):
    with pytest.raises(duly.InvalidValue, match="10,000 events"):
        await live.submit("s", (event(f"e{n}") for n in range(10**9)))
    with pytest.raises(SeasonRefused, match="larger unit"):
        await live.submit("s", [event(f"e{n}", score=10**15) for n in range(9300)])
    assert counts((await live.describe("s")).events) == {}


async def test_a_time_well_after_its_receipt_is_held_until_admitted(live):
    soon = MIDDLE + timedelta(minutes=4)
    receipt = await live.submit("s", [event("a", at=soon), event("b", at=MIDDLE + HOUR)])
    assert counts(receipt) == {"counted": 1, "held": 1}
    assert await holds(live) == {"b": "future"}
    with pytest.raises(SeasonRefused, match="counts already"):
        await live.admit("s", ["b", "a"], "a clock ran fast")
    assert await board(live) == [("ann", 1)]
    assert await live.admit("s", "b", "a clock ran fast") == await live.admit("s", "b", "again")
    assert (await board(live), await holds(live)) == ([("ann", 2)], {})


async def test_an_event_behind_the_watermark_before_its_position_is_held(sharded):
    await sharded.watermark("s", "eu", 1, MIDDLE - 2 * HOUR)
    await sharded.watermark("s", "eu", 3, MIDDLE)
    early, later = MIDDLE - 3 * HOUR, MIDDLE - HOUR
    times = {1: early, 2: early, 3: later, 4: later, 5: MIDDLE}
    await sharded.submit("s", [on("eu", n, at=at) for n, at in times.items()])
    await sharded.submit("s", [on("us", 9, at=early)])
    assert await holds(sharded) == {"eu2": "backdated", "eu4": "backdated"}


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_the_hook_holds_what_it_refuses_or_cannot_judge(app, travel, kind):
    def plain(event):
        return {1: True, 2: None, 3: False, 4: "too\nfast"}[event.evidence]

    async def writing(event):
        await seasons.flag("s", "bob", "pending")  # would wait for ever within the transaction
        return plain(event)

    seasons = Seasons(app, validate=plain if kind == "plain" else writing)
    await seasons.create("s", rules())
    await travel(MIDDLE)
    await seasons.submit("s", [event(f"e{n}", evidence=n) for n in range(1, 6)])
    assert [(each.event_id, each.note) for each in await seasons.held("s")] == [
        ("e3", "validate refused it"),
        ("e4", "too fast"),
        ("e5", "validate raised KeyError"),
    ]


async def test_an_import_after_the_seal_is_held_whatever_receipt_it_claims(live, travel, tmp_path):
    await live.submit("s", [event("a")])
    statuses = [(await live.describe("s")).status]
    await travel(CLOSES + HOUR)
    statuses.append((await live.describe("s")).status)
    cutoff = await live.seal("s")
    path = tmp_path / "events.csv"
    path.write_text(f"event_id,account,score,occurred_at\nb,bob,5,{MIDDLE.isoformat()}\n")
    await live.import_file("s", path, received_at="occurred")
    info = await live.describe("s")
    assert [*statuses, info.status] == ["provisional", "closing", "final"]
    assert (info.cutoffs, await holds(live)) == ([cutoff], {"b": "sealed"})
    assert await board(live) == [("ann", 1)]


async def test_a_watermark_only_moves_forward(sharded):
    mark = await sharded.watermark("s", "eu", 5, MIDDLE - HOUR)
    assert await sharded.watermark("s", "eu", 4, OPENS) == mark
    with pytest.raises(SeasonRefused, match="move back"):
        await sharded.watermark("s", "eu", 4, MIDDLE)
    with pytest.raises(duly.InvalidValue, match="clock"):
        await sharded.watermark("s", "eu", 6, CLOSES)
    with pytest.raises(duly.InvalidValue, match="eu, us"):
        await sharded.watermark("s", "mars", 1, MIDDLE)


async def test_silent_shards_and_missing_positions_are_named(sharded, travel):
    await sharded.submit("s", [on("eu", n) for n in (2, 3, 7)])
    await travel(CLOSES)
    await sharded.watermark("s", "eu", 10**12, CLOSES)
    assert (await sharded.describe("s")).lags == [
        "shard 'eu' is missing positions 1, 4 to 6, 8 to 1000000000000",
        "shard 'us' has sent no watermark",
    ]


async def test_live_scores_follow_any_mix_of_events_rulings_and_rules(live, monkeypatch):
    monkeypatch.setattr(live_scores, "_STEP", 3)
    monkeypatch.setattr(live_scores, "_BATCH", 2)
    chance, events, flags, mode = random.Random(1), {}, {}, "sum"
    for n in range(60):
        move, account = chance.random(), chance.choice("abcde")
        if move < 0.5 or not events:
            at = OPENS + chance.randrange(99) * HOUR
            new = [event(f"e{n:02}{k}", account, chance.randrange(-9, 9), at) for k in range(4)]
            events |= {each["event_id"]: each for each in new}
            await live.submit("s", new)
        elif move < 0.65:
            await live.void("s", events.pop(chance.choice(list(events)))["event_id"], "a bug")
        elif move < 0.9:
            flags[account] = chance.choice(["pending", "confirmed", "cleared"])
            await live.flag("s", account, flags[account])
        else:
            mode = chance.choice(["sum", "best", "latest"])
            await live.add_rules("s", rules(f'score = "{mode}"'))
        by_account = {}
        for each in sorted(events.values(), key=lambda e: (e["occurred_at"], e["event_id"])):
            by_account.setdefault(each["account"], []).append(each["score"])
        total = {"sum": sum, "best": max, "latest": lambda found: found[-1]}[mode]
        expected = {a: total(s) for a, s in by_account.items() if flags.get(a) != "confirmed"}
        assert dict(await board(live)) == expected
    store = await runtime_of(live.app).store()
    assert len(await store.select("SELECT 1 FROM duly.season_scores")) == len(expected)


async def test_each_call_needs_its_role_and_no_tenant(sharded):
    calls = [
        ("scorer", lambda who: sharded.submit("s", [on("eu", 1)], caller=who)),
        ("scorer", lambda who: sharded.watermark("s", "eu", 1, MIDDLE, caller=who)),
        ("operator", lambda who: sharded.create("t", rules(), caller=who)),
        ("operator", lambda who: sharded.add_rules("t", rules('ties = "shared"'), caller=who)),
        ("operator", lambda who: sharded.flag("s", "ann", "pending", caller=who)),
        ("operator", lambda who: sharded.void("s", "eu1", "a bug", caller=who)),
        ("auditor", lambda who: sharded.held("s", caller=who)),
        ("auditor", lambda who: sharded.describe("s", caller=who)),
    ]
    for role, call in calls:
        for who in (duly.Caller("x"), duly.Caller("x", "acme", {role})):
            with pytest.raises(duly.Forbidden):
                await call(who)
        await call(duly.Caller("olga", roles={role}))
    with pytest.raises(duly.Forbidden):
        await sharded.submit("s", [], caller=duly.Caller("x", roles={"operator"}))
    log = await (await runtime_of(sharded.app).store()).audit_log()
    actions = [entry.action for entry in log if entry.actor == "olga"]
    assert sorted(actions) == ["season.create", "season.flag", "season.rules", "season.void"]


@pytest.mark.no_store
async def test_a_season_is_made_once_and_reports_make_nothing(seasons):
    assert await seasons.list() == []
    with pytest.raises(duly.NotFound, match="no season 's'"):
        await seasons.describe("s")
    assert not await (await runtime_of(seasons.app).store()).has_table("features")
    first, second = await asyncio.gather(*(seasons.create("s", rules()) for _ in range(2)))
    assert await seasons.list() == [first] == [second]
    with pytest.raises(SeasonRefused, match="other rules"):
        await seasons.create("s", rules('score = "best"'))


async def test_a_name_that_no_route_could_reach_is_refused(seasons):
    for name in ("2026/27", ".."):
        with pytest.raises(InvalidValue, match="part of a URL"):
            await seasons.create(name, rules())
    assert await seasons.list() == []


async def test_redis_is_refused(redis_backend):
    async with duly.App(redis_backend.url) as app:
        with pytest.raises(Misuse, match="needs a SQL store"):
            await Seasons(app).create("s", rules())
