"""Standings, the seal and its proof."""

import asyncio
import itertools
import logging
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import duly
from duly.engine.app import runtime_of
from duly.model.errors import Forbidden, InvalidValue, NotFound
from duly.seasons import Rules, SeasonRefused
from duly.seasons.events import tally
from duly.seasons.ranking import cutoffs, sealing, stored_standings
from duly.store.sql.script import fetch
from tests.support.sizes import size

OPENS = datetime(2040, 1, 1, tzinfo=UTC)
CLOSES = OPENS + timedelta(days=1)
DURING = CLOSES - timedelta(hours=1)
AFTER = CLOSES + timedelta(hours=2)
ANN, BOB = (duly.Caller(name, roles={"operator"}) for name in ("ann", "bob"))


def rules(**keys):
    tiers = [{"ranks": [1, 2], "rewards": {"gems": 100}}]
    return Rules(opens_at=OPENS, closes_at=CLOSES, grace_seconds=3600, tiers=tiers, **keys)


def event(event_id, account, score, second=0, **more):
    at = OPENS + timedelta(seconds=second)
    return {"event_id": event_id, "account": account, "score": score, "occurred_at": at, **more}


def rows(answer):
    return [(row.rank, row.account, row.score) for row in answer.standings]


@pytest.fixture
def play(seasons, travel):
    async def play(scores, **keys):
        await travel(DURING)
        await seasons.create("s", rules(**keys))
        if scores:
            events = [event(f"e{n}", *pair, n) for n, pair in enumerate(scores.items())]
            await seasons.submit("s", events)

    return play


@pytest.fixture
def sql(app):
    async def sql(text):
        return await (await runtime_of(app).store()).transact(fetch(text))

    return sql


def naive(events, score, order, ties):
    """A rank is one more than the number of accounts that beat this one."""
    pick = max if order == "descending" else min
    table = {}
    for account in {e["account"] for e in events}:
        own = [e for e in events if e["account"] == account]
        last = max(own, key=lambda e: (e["occurred_at"], e["event_id"]))
        if score == "best":
            best = pick(e["score"] for e in own)
            table[account] = best, min(e["occurred_at"] for e in own if e["score"] == best)
        else:
            total = sum(e["score"] for e in own) if score == "sum" else last["score"]
            table[account] = total, last["occurred_at"]

    def beats(a, b):
        if table[a][0] != table[b][0]:
            return pick(table[a][0], table[b][0]) == table[a][0]
        return ties == "earliest" and (table[a][1], a) < (table[b][1], b)

    return sorted((1 + sum(beats(o, a) for o in table), a, table[a][0]) for a in table)


NAMES = ["a", "B", "b", "_", "é", "\uff5e", "\U0001f600", "10", "9"]
PLAYS = st.dictionaries(
    st.text("aB_é1", min_size=1, max_size=2),
    st.tuples(st.sampled_from(NAMES), st.integers(-2, 2), st.integers(-1, 2)),
    min_size=6,
    max_size=18,
)
_numbers = itertools.count()


@pytest.mark.parametrize("score", ["sum", "best", "latest"])
def test_any_order_or_repetition_gives_the_naive_ranking_and_one_digest(seasons, travel, score):
    async def check(name, expected):
        paged, after = [], None
        while not paged or after:
            page = await seasons.standings(name, top=2, after=after)
            paged, after = paged + rows(page), page.next
        assert paged == expected
        for at, (rank, account, points) in enumerate(expected):
            own = await seasons.rank(name, account)
            assert (own.rank, own.score) == (rank, points)
            near = await seasons.standings(name, around=account, top=3)
            assert rows(near) == expected[max(at - 1, 0) : at + 2]

    async def run(events, again, order, ties):
        expected = naive([e for e in events if e["occurred_at"] >= OPENS], score, order, ties)
        first, second = f"s{next(_numbers)}", f"s{next(_numbers)}"
        await travel(DURING)
        for name, batch, sent in ((first, 100, events), (second, 5, again)):
            await seasons.create(name, rules(score=score, order=order, ties=ties))
            for at in range(0, len(sent), batch):
                await seasons.submit(name, sent[at : at + batch])
        assert rows(await seasons.standings(first)) == expected
        await check(second, expected)
        await travel(AFTER)
        assert (await seasons.seal(first)).digest == (await seasons.seal(second)).digest
        assert rows(await seasons.standings(first)) == expected
        await check(second, expected)

    @settings(max_examples=size(6, drill=12))
    @given(
        PLAYS,
        st.randoms(use_true_random=True),
        st.sampled_from(["descending", "ascending"]),
        st.sampled_from(["earliest", "shared"]),
    )
    def holds(plays, random, order, ties):
        events = [event("first", "a", 1), *(event(key, *play) for key, play in plays.items())]
        again = events + random.choices(events, k=4)
        random.shuffle(again)
        runner.run(run(events, again, order, ties))

    with asyncio.Runner() as runner:
        holds()


async def test_every_answer_shows_the_status(seasons, play, travel):
    async def status():
        table, own = await seasons.standings("s"), await seasons.rank("s", "a")
        assert (table.status, table.cutoff) == (own.status, own.cutoff)
        return table.status, table.cutoff

    await play({"a": 1, "b": 2})
    assert await status() == ("provisional", None)
    await travel(CLOSES + timedelta(seconds=1))
    assert await status() == ("closing", None)
    with pytest.raises(SeasonRefused, match="grace ends at 2040-01-02T01:00"):
        await seasons.seal("s", force="in a hurry")
    await travel(AFTER)
    sealed = await seasons.seal("s")
    await seasons.flag("s", "b", "confirmed")
    assert await seasons.seal("s") == sealed
    assert await status() == ("final", sealed.id)
    assert rows(await seasons.standings("s")) == [(1, "b", 2), (2, "a", 1)]
    await seasons.correct("s", "b cheated", confirm=True)
    assert (await status())[0] == "corrected"
    assert rows(await seasons.standings("s")) == [(1, "a", 1)]
    assert [(await seasons.verify("s", cutoff=c)).ok for c in (1, sealed.id, None)] == [True] * 3


async def test_bad_questions_are_refused(seasons, play, travel):
    await play({"a": 1, "b": 2})
    for bad in ({"top": 0}, {"top": 10**30}, {"after": "x\0"}, {"around": "\ud800"}):
        with pytest.raises(InvalidValue, match=r"top|after|account"):
            await seasons.standings("s", **bad)
    with pytest.raises(NotFound, match="'c' is not ranked"):
        await seasons.rank("s", "c")
    with pytest.raises(Forbidden):
        await seasons.seal("s", caller="a")
    page = await seasons.standings("s", top=1, caller="a")
    await travel(AFTER)
    await seasons.seal("s")
    with pytest.raises(SeasonRefused, match="start again"):
        await seasons.standings("s", after=page.next)


async def test_a_silent_shard_or_a_missing_position_is_named_and_nothing_is_sealed(
    seasons, play, travel
):
    await play({}, shards=["eu", "us"])
    await seasons.submit("s", [event(f"e{n}", "a", 1, shard="eu", position=n) for n in (1, 2, 4)])
    await travel(AFTER)
    await seasons.watermark("s", shard="eu", position=4, time=CLOSES)
    with pytest.raises(SeasonRefused, match=r"eu.*\b3\b.*us"):
        await seasons.seal("s")
    await seasons.watermark("s", shard="us", position=0, time=CLOSES)
    with pytest.raises(SeasonRefused, match=r"eu.*\b3\b"):
        await seasons.seal("s")
    assert (await seasons.standings("s")).status == "closing"
    await seasons.submit("s", [event("e3", "a", 1, shard="eu", position=3)])
    cutoff = await seasons.seal("s")
    assert (cutoff.positions, cutoff.counted, cutoff.forced) == ({"eu": 4, "us": 0}, 3, False)


async def test_a_forced_cutoff_pays_only_after_a_second_caller_approves(seasons, play, travel):
    await play({}, shards=["eu"])
    await seasons.submit(
        "s", [event(a, a, 1, shard="eu", position=n) for n, a in enumerate("ab", 1)]
    )
    await travel(AFTER)
    cutoff = await seasons.seal("s", force="eu burnt down", caller=ANN)
    assert (cutoff.forced, cutoff.reason, cutoff.actor) == (True, "eu burnt down", "ann")
    assert "eu" in cutoff.missing[0]
    await seasons.void("s", "b", "a bug")
    opened = await seasons._context.open("s", BOB, "operator")
    corrected = await sealing.commit(opened, await cutoffs.draft(opened), "a bug")
    with pytest.raises(SeasonRefused, match="approv"):
        await seasons.pay("s", confirm=True)
    with pytest.raises(Forbidden):
        await seasons.approve("s", corrected.id, caller=BOB)
    await seasons.approve("s", corrected.id, caller=ANN)
    await seasons.pay("s", confirm=True)
    assert (await seasons.wallet("a")).balances == {"gems": 100}


@pytest.mark.parametrize(("ties", "paid"), [("earliest", "ac"), ("shared", "abc")])
async def test_a_tie_at_the_edge_of_a_tier_is_the_same_everywhere(
    seasons, play, travel, ties, paid
):
    await play({"a": 9, "c": 5, "b": 5, "d": 1}, ties=ties)
    live = rows(await seasons.standings("s"))
    await travel(AFTER)
    await seasons.seal("s")
    await seasons.pay("s", confirm=True)
    assert rows(await seasons.standings("s")) == live
    assert rows(await seasons.standings("s", top=2)) == live[:2]
    assert "".join(account for rank, account, _ in live if rank <= 2) == paid
    assert "".join([a for a in "abcd" if (await seasons.wallet(a)).balances.get("gems")]) == paid


@pytest.mark.parametrize("in_time", [True, False])
async def test_an_event_that_races_the_seal_is_wholly_in_or_wholly_late(
    seasons, play, travel, sql, monkeypatch, in_time
):
    write, receipts = stored_standings.write, []

    async def overtaken(opened, draft):
        if not receipts:  # stamped in time, it commits only after the seal has read the events
            await travel(DURING if in_time else AFTER)
            receipts.append(await seasons.submit("s", [event("racer", "b", 5)]))
            await travel(AFTER)
        return await write(opened, draft)

    await play({"a": 1})
    await travel(AFTER)
    monkeypatch.setattr(stored_standings, "write", overtaken)
    cutoff = await seasons.seal("s")
    expected = [(1, "b", 5), (2, "a", 1)] if in_time else [(1, "a", 1)]
    assert (receipts[0].counted, cutoff.counted) == (in_time, len(expected))
    assert rows(await seasons.standings("s")) == expected
    assert len(await sql("SELECT place FROM duly.season_standings")) == len(expected)
    assert (await seasons.verify("s")).ok


async def test_a_seal_that_dies_shows_nothing_and_seals_at_once_agree(
    seasons, play, travel, monkeypatch
):
    await play({"a": 3, "b": 2, "c": 1})
    await travel(AFTER)
    before = await seasons.standings("s")
    monkeypatch.setattr(stored_standings, "BATCH", 2)
    with monkeypatch.context() as dying:
        dying.setattr(stored_standings, "checking", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await seasons.seal("s")
    assert await seasons.standings("s") == before
    assert len({c.id for c in await asyncio.gather(*(seasons.seal("s") for _ in range(3)))}) == 1
    assert rows(await seasons.standings("s")) == rows(before)


async def test_verify_names_what_was_tampered_with(seasons, play, travel, sql):
    await play({"a": 3, "b": 2, "c": 1})
    await seasons.flag("s", "c", "pending")
    await travel(AFTER)
    await seasons.seal("s")
    for table, column, forged, true, where, named in [
        ("events", "score", 9, 2, "account = 'b'", "'b' is stored at rank 2 with 2"),
        ("events", "event_id", "'x'", "'e1'", "account = 'b'", "the events that count"),
        ("standings", "rank", 1, 3, "account = 'c'", "'c' is stored at rank 1"),
        ("standings", "account", "'z'", "'c'", "place = 3", "'c' is stored unranked"),
        ("places", "place", 1, 3, "account = 'c'", "'c' is stored unranked"),
        ("rulings", "kind", "'cleared'", "'pending'", "true", "the flags"),
        (
            "rules",
            "rules",
            "replace(rules, '100', '777')",
            "replace(rules, '777', '100')",
            "true",
            "the rules",
        ),
    ]:
        await sql(f"UPDATE duly.season_{table} SET {column} = {forged} WHERE {where}")
        found = await seasons.verify("s")
        assert not found.ok
        assert named in "\n".join(found.differences)
        await sql(f"UPDATE duly.season_{table} SET {column} = {true} WHERE {where}")
        assert (await seasons.verify("s")).differences == []


@pytest.mark.no_store
async def test_the_chore_makes_no_tables_warns_once_and_seals_when_it_can(
    app, seasons, play, travel, caplog
):
    [chore] = [each for each in runtime_of(app).chores if isinstance(each, sealing.SealingChore)]
    session = await runtime_of(app).session()
    assert await chore(session) >= 5
    assert not await session.store.has_table("seasons")
    await play({}, shards=["eu"])
    await seasons.submit("s", [event("e", "a", 1, shard="eu", position=1)])
    await chore(session)
    await travel(AFTER)
    for _ in range(3):
        await chore(session)
    [warning] = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert "eu" in warning
    await seasons.watermark("s", shard="eu", position=1, time=CLOSES)
    await chore(session)
    assert (await seasons.standings("s")).status == "final"


async def test_a_season_created_after_its_close_seals_only_by_command(app, seasons, travel):
    await travel(CLOSES + timedelta(seconds=1))
    for name in ("s", "empty"):
        await seasons.create(name, rules())
    await seasons.submit("s", [event("e", "a", 1)])
    await travel(AFTER)
    await sealing.SealingChore(seasons._context)(await runtime_of(app).session())
    assert (await seasons.standings("s")).status == "closing"
    assert (await seasons.seal("s")).ranked == 1
    with pytest.raises(SeasonRefused, match="no event counts"):
        await seasons.seal("empty")


@pytest.mark.parametrize(("through", "ends"), [(1, [1]), (4000, [4000]), (4001, [4000, 4001])])
async def test_no_page_is_read_past_the_last(through, ends):
    """Its read would be cancelled, which costs a connection to PostgreSQL."""
    asked = []

    class Store:
        async def select_many(self, sql, width, season, after, end):
            asked.append(end)
            return end

    assert [page async for page in tally.pages(Store(), 1, through)] == asked == ends
