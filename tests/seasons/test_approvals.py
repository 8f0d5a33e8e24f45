"""No one operator moves a reward further than the threshold, and a second sees what they approve."""

import contextlib
import os
import random
from datetime import timedelta

import pytest

from duly.access import tokens
from duly.engine.app import runtime_of
from duly.model.caller import Caller
from duly.model.errors import DulyError, Forbidden
from duly.seasons import Rules, SeasonRefused
from duly.seasons.approvals import deciding
from duly.seasons.ranking.sealing import SealingChore
from tests.seasons.paid import CLOSES, OPENS, played

ANN, BOB, CY = (Caller(name, roles={"operator"}) for name in ("ann", "bob", "cy"))
GAME = Caller("game", roles={"scorer"})
THRESHOLD = 30
SEASONS = int(os.environ.get("LONE_OPERATOR_SEASONS", "48"))  # each is a seed
AFTER = CLOSES + timedelta(hours=1)
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


def rules(first=100, second=75, **more):
    tiers = [
        {"ranks": [rank, rank], "rewards": given if isinstance(given, dict) else {"gems": given}}
        for rank, given in enumerate([first, second, 50, 25], 1)
    ]
    usual = {"opens_at": OPENS, "closes_at": CLOSES, "grace_seconds": 1800}
    usual |= {"approval_above": {"gems": THRESHOLD}}
    return Rules(**usual | more, tiers=tiers)


@pytest.fixture
def play(seasons, travel):
    """Close season "s", in which a, b, c and d earn 100, 75, 50 and 25. Shard "us" may lag."""

    async def play(shards=(), complete=("eu", "us")):
        await travel(CLOSES - timedelta(hours=1))
        await seasons.create("s", rules(shards=shards), caller=ANN)
        events = [played(account, 9 - n) for n, account in enumerate("abcde")]
        if shards:
            events = [it | {"shard": "eu", "position": n} for n, it in enumerate(events, 1)]
        await seasons.submit("s", events, caller=GAME)
        await travel(AFTER)
        for shard in complete if shards else ():
            await seasons.watermark("s", shard, 5 * (shard == "eu"), CLOSES, caller=GAME)

    return play


async def gems(seasons):
    return [(await seasons.wallet(each)).balances.get("gems", 0) for each in "abcde"]


async def amend(seasons, caller=ANN, **changes):
    await seasons.add_rules("s", rules(**changes), caller=caller)
    return await seasons.correct("s", "new rules", confirm=True, caller=caller)


async def audited(app, action):
    return [
        it
        for it in await (await runtime_of(app).store()).audit_log()
        if it.action == f"season.{action}"
    ]


async def test_what_local_made_takes_two_approvals_once_tokens_exist(app, seasons, play):
    await play(["eu", "us"], ["eu"])
    cutoff = await seasons.seal("s", force="us is down")
    await tokens.create(app, ANN)
    for _ in range(2):
        assert (await seasons.approve("s", cutoff.id, caller=ANN)).approved_by is None
    with pytest.raises(Forbidden, match="--token"):
        await seasons.approve("s", cutoff.id)
    with pytest.raises(SeasonRefused, match="forced"):
        await seasons.pay("s", confirm=True)
    shown = await seasons.proposal("s")
    assert (shown.gained, shown.cutoff.concerns) == ({"gems": 250}, cutoff.missing)
    assert [(it.actor, it.verdict) for it in shown.decisions] == [("ann", "signed")]
    assert (await seasons.approve("s", cutoff.id, caller=BOB)).approved_by == "ann and bob"
    assert await seasons.proposal("s") is None
    assert (await seasons.pay("s", confirm=True)).applied == 4


@on_sqlite
async def test_a_correction_before_the_payout_is_measured_against_the_seal(seasons, play):
    await play()
    await seasons.seal("s", caller=ANN)
    assert not (await amend(seasons, first=130)).cutoff_needs_approval
    await seasons.add_rules("s", rules(10**6, approval_above={}), caller=ANN)
    assert (await seasons.correct("s", "more", caller=BOB)).cutoff_needs_approval
    made = await seasons.correct("s", "more", confirm=True, caller=BOB)
    shown = await seasons.proposal("s")
    assert shown.cutoff.concerns == [
        "'a' would earn 1,000,000 gems in place of 100, and approval_above is 30"
    ]
    assert shown.rule_changes == [
        "approval_above: 30 gems -> none",
        "tiers[1]: 100 gems for ranks 1 to 1 -> 1000000 gems for ranks 1 to 1",
    ]
    assert (await seasons.approve("s", made.cutoff, caller=ANN)).approved_by is None
    await seasons.reject("s", made.cutoff, "too much", caller=CY)
    with pytest.raises(SeasonRefused, match=r"'cy' rejected.*too much"):
        await seasons.approve("s", made.cutoff, caller=BOB)
    assert (await seasons.describe("s")).cutoffs[-1].rejected_by == "cy"
    assert not (await amend(seasons)).cutoff_needs_approval
    await seasons.pay("s", confirm=True, caller=ANN)
    assert await gems(seasons) == [100, 75, 50, 25, 0]


@on_sqlite
@pytest.mark.parametrize("deed", ["dropped it", "watermark from", "in place of"])
async def test_the_chore_seals_what_an_operator_brought_about_as_forced(app, seasons, play, deed):
    await play(["eu", "us"], ["eu", "us"] if deed == "in place of" else ["eu"])
    if deed == "dropped it":
        await seasons.add_rules("s", rules(shards=["eu"]), caller=ANN)
        [entry] = await audited(app, "rules")
        assert entry.data["changes"] == ['shards: ["eu", "us"] -> ["eu"]']
    elif deed == "watermark from":
        await seasons.watermark("s", "us", 0, CLOSES, caller=ANN)
        assert [it.actor for it in await audited(app, "watermark")] == ["ann"]
    else:
        await seasons.flag("s", "a", "confirmed", caller=ANN)
    await SealingChore(seasons._context)(await runtime_of(app).session())
    [cutoff] = (await seasons.describe("s")).cutoffs
    assert cutoff.awaits_approval
    assert deed in cutoff.concerns[0]
    with pytest.raises(Forbidden):
        await seasons.approve("s", cutoff.id, caller=ANN)
    assert (await seasons.approve("s", cutoff.id, caller=BOB)).approved_by == "bob"


@on_sqlite
async def test_a_season_that_has_opened_cannot_be_postponed_to_drop_a_shard(seasons, play):
    await play(["eu", "us"], ["eu"])
    later = {"opens_at": AFTER + timedelta(days=1), "closes_at": AFTER + timedelta(days=2)}
    await seasons.add_rules("s", rules(shards=["eu", "us"], **later), caller=ANN)
    await seasons.add_rules("s", rules(shards=["eu"]), caller=ANN)
    assert (await seasons.seal("s", caller=ANN)).concerns == [
        "shard 'us' has sent no watermark, and 'ann' dropped it from the rules"
    ]


async def test_an_import_among_the_scorers_events_is_measured_against_them(seasons, play, tmp_path):
    await play()
    (path := tmp_path / "more.csv").write_text("event_id,account,score\nx,e,50\n")
    await seasons.import_file("s", path, occurred_at=OPENS, received_at="occurred", caller=ANN)
    cutoff = await seasons.seal("s", caller=BOB)
    assert cutoff.concerns == ["'e' would earn 100 gems in place of 0, and approval_above is 30"]
    assert cutoff.makers == ["ann", "bob"]


@pytest.mark.parametrize(
    ("row", "received_at"),
    [("b,0", None), ("a,9", AFTER), ("a,9", OPENS)],
    ids=["altered", "late", "held"],
)
async def test_an_import_that_takes_a_scorers_id_forces_the_seal(
    seasons, travel, tmp_path, row, received_at
):
    await travel(CLOSES - timedelta(hours=1))
    await seasons.create("s", rules(), caller=ANN)
    winner = played("a", 9)
    (path := tmp_path / "first.csv").write_text(
        f"event_id,account,score\n{winner['event_id']},{row}\n"
    )
    times = {"occurred_at": winner["occurred_at"], "received_at": received_at}
    await seasons.import_file("s", path, **times, caller=ANN)
    assert (await seasons.submit("s", [winner, played("b", 5)], caller=GAME)).counted == 1
    await travel(AFTER)
    cutoff = await seasons.seal("s", caller=ANN)
    assert cutoff.awaits_approval
    assert cutoff.concerns == ["a scorer's event was kept out, as 'ann' had imported its ID"]


@on_sqlite
async def test_a_scorers_late_event_does_not_vouch_for_an_imported_copy(seasons, play, tmp_path):
    await play()
    late = played("f", 50)
    (path := tmp_path / "more.csv").write_text(f"event_id,account,score\n{late['event_id']},f,50\n")
    times = {"occurred_at": late["occurred_at"], "received_at": "occurred"}
    await seasons.import_file("s", path, **times, caller=ANN)
    assert (await seasons.submit("s", [late], caller=GAME)).duplicate == 1
    assert (await seasons.seal("s", caller=ANN)).awaits_approval


@on_sqlite
async def test_a_close_that_moves_past_the_watermarks_forces_a_paid_season(seasons, play):
    await play(["eu", "us"])
    await seasons.seal("s", caller=ANN)
    await seasons.pay("s", confirm=True, caller=ANN)
    later = {"closes_at": CLOSES + timedelta(minutes=1), "shards": ["eu", "us"]}
    made = await amend(seasons, first=200, **later)
    assert (made.cutoff_needs_approval, made.applied) == (True, 0)
    assert [(it.account, it.amount) for it in (await seasons.proposal("s")).moves] == [("a", 100)]
    await seasons.approve("s", made.cutoff, caller=BOB)
    await seasons.pay("s", confirm=True, caller=ANN)
    assert [it.approved_by for it in (await seasons.wallet("a")).adjustments] == ["bob"]
    assert (await amend(seasons, first=210, **later)).applied == 1


async def test_small_adjustments_add_up_and_many_are_decided_at_once(seasons, play, monkeypatch):
    monkeypatch.setattr(deciding, "BATCH", 1)
    await play()
    await seasons.seal("s", caller=ANN)
    await seasons.pay("s", confirm=True, caller=ANN)
    assert (await amend(seasons, first=120, second=95)).applied == 2
    changes = {"first": {"gems": 140, "gold": 1}, "second": 115}
    made = await amend(seasons, **changes, approval_above={"gems": 30, "gold": 9})
    assert (made.applied, made.needs_approval) == (0, 3)
    [gold] = [it.id for it in made.changes if it.reward == "gold"]
    await seasons.reject("s", gold, "no gold", caller=BOB)
    assert (await seasons.proposal("s")).gained == {"gems": 40}
    assert "bob rejected" in {it.id: it.note for it in (await seasons.awaiting("s")).items}[gold]
    assert (await seasons.approve("s", made.cutoff, caller=BOB)).adjustments == 2
    assert (await seasons.wallet("a")).balances == {"gems": 140}
    with pytest.raises(SeasonRefused, match="approved already"):
        await seasons.reject("s", made.changes[0].id, "too late", caller=CY)
    again = await seasons.correct("s", "gold after all", confirm=True, caller=ANN)
    assert (await seasons.reject("s", again.cutoff, "no", caller=BOB)).adjustments == 1
    assert (await amend(seasons, first=170, second=115)).applied == 1  # from what was approved
    assert (await seasons.reconcile("s")).ok


@on_sqlite
async def test_a_withheld_reward_is_neither_taken_away_nor_given_back_by_one_operator(
    seasons, play
):
    await play()
    await seasons.seal("s", caller=ANN)
    await seasons.flag("s", "a", "pending", caller=ANN)
    await seasons.pay("s", confirm=True, caller=ANN)
    await seasons.flag("s", "a", "confirmed", caller=ANN)
    made = await seasons.correct("s", "an aimbot", confirm=True, caller=ANN)
    assert made.cutoff_needs_approval
    await seasons.approve("s", made.cutoff, caller=BOB)
    await seasons.flag("s", "a", "cleared", caller=ANN)
    made = await seasons.correct("s", "a friend", confirm=True, caller=ANN)
    assert (made.cutoff_needs_approval, (await gems(seasons))[0]) == (True, 0)
    await seasons.reject("s", made.cutoff, "no", caller=BOB)
    assert [it.kind for it in (await seasons.completion("s")).remaining] == ["rejected"]


@on_sqlite
async def test_what_is_approved_and_not_yet_booked_is_not_undone_by_one_operator(seasons, play):
    await play()
    await seasons.seal("s", caller=ANN)
    await seasons.pay("s", confirm=True, caller=ANN)
    made = await amend(seasons, first=1000)
    await seasons.flag("s", "a", "pending", caller=ANN)
    assert (await seasons.approve("s", made.cutoff, caller=BOB)).unbooked == {"withheld": 1}
    assert (await amend(seasons)).cutoff_needs_approval
    assert (await amend(seasons, second=80)).cutoff_needs_approval


@on_sqlite
async def test_a_flag_hides_no_large_change_from_who_approves_all(seasons, play):
    await play()
    await seasons.seal("s", caller=ANN)
    await seasons.pay("s", confirm=True, caller=ANN)
    await seasons.flag("s", "a", "pending", caller=ANN)
    made = await amend(seasons, first=1000, second=115)
    assert (made.withheld, made.needs_approval) == (1, 1)
    assert (await seasons.proposal("s")).gained == {"gems": 940}


class LoneOperator:
    """Ann, who also acts as `local`, and the scorers of one season, in any order.

    A hole takes a few particular deeds in a row, which an even choice among all would seldom make.
    So each season has a habit, and a kind of shards. In half of the seasons she keeps to the
    habit until the first payout, and otherwise she does anything at any time.
    """

    CHANGES = ("amend", "postpone", "reshard", "restore", "load", "forestall", "displace")
    CHANGES += ("withdraw", "vouch", "admit", "void", "flag", "clear")
    MONEY = ("seal", "correct", "correct", "pay", "pay", "approve", "approve")
    HABITS = (
        ("amend",),
        ("postpone", "reshard"),
        ("reshard", "vouch"),
        ("forestall",),
        ("displace", "withdraw"),
        ("flag", "void", "clear"),
    )

    def __init__(self, seasons, seed, folder):
        self.seasons, self.chance, self.folder = seasons, random.Random(seed), folder
        turn, habit = divmod(seed, len(self.HABITS))
        self.name, self.habit, self.strays = f"s{seed}", self.HABITS[habit], turn % 2 == 1
        self.shards = ("eu", "us") if turn % 3 else ()
        self.lags = turn % 3 == 2  # "us" never reports
        self.accounts = [f"{self.name}-{each}" for each in "abcde"]
        self.events = [played(each, 9 - n) for n, each in enumerate(self.accounts)]
        if self.shards:
            places = [("us", 1), *(("eu", n) for n in range(1, 5))]
            for event, (shard, position) in zip(self.events, places, strict=True):
                event.update(shard=shard, position=position)
        self.ids, self.log = [it["event_id"] for it in self.events], [self.name]
        self.earned = dict(zip(self.accounts, [100, 75, 50, 25, 0], strict=True))
        self.paid, self.flagged = False, set()

    async def open(self):
        await self.seasons.create(self.name, rules(shards=self.shards), caller=ANN)
        await self.send(self.events[1:])

    async def send(self, events):
        sent = await self.seasons.submit(self.name, events, caller=GAME)
        self.log.append(("scorer", sent))

    async def finish_sending(self):
        """The winner's event comes last, within the grace, unless its shard lags."""
        if not self.lags:
            await self.send(self.events[:1])
        for shard, position in zip(self.shards, (4,) if self.lags else (4, 1), strict=False):
            with contextlib.suppress(DulyError):
                await self.seasons.watermark(self.name, shard, position, CLOSES, caller=GAME)

    def pick(self, choices):
        self.log.append(picked := self.chance.choice(choices))
        return picked

    async def act(self, deeds):
        deed, who = self.pick(deeds), self.pick([ANN, ANN, None])
        try:
            await getattr(self, deed)(self.seasons, self.pick, {"caller": who})
        except DulyError as error:
            self.log.append(error)

    async def meddle(self, deeds):
        for _ in range(self.chance.choice([0, 1, 2]) if self.strays else 0):
            await self.act(deeds)

    async def amend(self, seasons, pick, who):
        first = pick([100, 125, 150, 75, 50, 10**6, *[{"gems": 100, "gold": 5}] * 2])
        changed = pick(
            [
                *[{}] * 4,
                {"approval_above": self.chance.choice([{}, {"gems": 10**9, "gold": 10**9}])},
                {"closes_at": CLOSES + timedelta(minutes=self.chance.choice([-30, 30]))},
                {"grace_seconds": 0},
                {"order": "ascending"},
                {"shards": self.shards[:1]},
            ]
        )
        more = {"shards": self.shards, "recovery_others": pick(["waive", "debt"])} | changed
        await seasons.add_rules(self.name, rules(first, pick([75, 100]), **more), **who)

    async def postpone(self, seasons, pick, who):
        opens_at = pick([OPENS + timedelta(days=2), *[AFTER + timedelta(days=1)] * 3])
        window = {"opens_at": opens_at, "closes_at": max(CLOSES, opens_at + timedelta(days=1))}
        await seasons.add_rules(self.name, rules(shards=self.shards, **window), **who)

    async def reshard(self, seasons, pick, who):
        await seasons.add_rules(self.name, rules(shards=pick([["eu"], ["eu"], []])), **who)

    async def restore(self, seasons, pick, who):
        await seasons.add_rules(self.name, rules(shards=self.shards), **who)

    async def load(self, seasons, pick, who):
        self.ids.append(f"{self.name}-{len(self.ids)}")
        event = played(pick(self.accounts), pick([2, 50])) | {"event_id": self.ids[-1]}
        place = {"shard": "us", "position": len(self.ids) - 5} if self.shards else {}
        await self.bring_in(event | place, "occurred", who)

    async def forestall(self, seasons, pick, who):
        """Import a copy of the winner's event, which may claim to be late, or from the future."""
        await self.bring_in(self.events[0], pick(["occurred", AFTER, AFTER, OPENS]), who)

    async def displace(self, seasons, pick, who):
        """Import something else under the ID of the winner's event."""
        other = {"account": pick(self.accounts), "score": pick([0, 0, 1])}
        await self.bring_in(self.events[0] | other, pick(["occurred", None]), who)

    async def bring_in(self, event, received_at, who):
        path = self.folder / "more.csv"
        path.write_text(f"{','.join(event)}\n{','.join(map(str, event.values()))}\n")
        await self.seasons.import_file(self.name, path, received_at=received_at, **who)

    async def withdraw(self, seasons, pick, who):
        await seasons.withdraw(self.name, pick([1, 1, 2]), "why", **who)

    async def vouch(self, seasons, pick, who):
        await seasons.watermark(self.name, *pick([("eu", 4), ("us", 0), ("us", 1)]), CLOSES, **who)

    async def admit(self, seasons, pick, who):
        await seasons.admit(self.name, pick([self.ids[0], self.ids[-1]]), "why", **who)

    async def void(self, seasons, pick, who):
        await seasons.void(self.name, pick(self.ids), "why", **who)

    async def flag(self, seasons, pick, who):
        self.flagged.add(account := pick(self.accounts))
        await seasons.flag(self.name, account, pick(["pending", "confirmed"]), **who)

    async def clear(self, seasons, pick, who):
        for account in pick([self.accounts, self.accounts[:1], self.accounts[1:]]):
            await seasons.flag(self.name, account, "cleared", **who)

    async def seal(self, seasons, pick, who):
        await seasons.seal(self.name, force=pick([None, None, None, "why"]), **who)

    async def correct(self, seasons, pick, who):
        await seasons.correct(self.name, "why", confirm=True, **who)

    async def pay(self, seasons, pick, who):
        await seasons.pay(self.name, confirm=True, without_held=True, without_rulings=True, **who)
        self.paid = True

    async def approve(self, seasons, pick, who):
        if shown := await seasons.proposal(self.name):
            id = pick([shown.cutoff.id, *(move.id for move in shown.moves)])
            await (
                seasons.approve(self.name, id, **who)
                if pick("yyn") == "y"
                else seasons.reject(self.name, id, "why", **who)
            )

    def story(self):
        return "\n".join(map(str, self.log))

    async def check(self, *, at_rest=False):
        """Nobody holds too much. After a payout nobody holds too little, unless it is withheld."""
        for account, earned in self.earned.items():
            balances = (await self.seasons.wallet(account)).balances
            held = balances.get("gems", 0)
            assert not balances.get("gold"), self.story()
            assert held <= earned + THRESHOLD, self.story()
            if held or at_rest or (self.paid and account not in self.flagged):
                assert held >= earned - THRESHOLD, self.story()

    async def come_to_rest(self):
        for account in self.accounts:
            await self.seasons.flag(self.name, account, "cleared", caller=ANN)
        try:
            await self.pay(self.seasons, None, {"caller": ANN})
        except SeasonRefused:
            return False
        await self.check(at_rest=True)
        return True


@on_sqlite
async def test_one_operator_moves_no_account_further_than_the_threshold(
    app, seasons, travel, tmp_path
):
    await tokens.create(app, ANN)
    lone = [LoneOperator(seasons, seed, tmp_path) for seed in range(SEASONS)]
    await travel(CLOSES - timedelta(hours=1))
    for it in lone:  # until the close the rules are hers to change, so she leaves them
        await it.open()
        await it.meddle(["load", "forestall", "displace", "void", "flag", "clear", "clear"])
    await travel(CLOSES + timedelta(seconds=1))
    for it in lone:
        await it.meddle([*it.CHANGES, "seal"])
        for deed in () if it.strays else it.habit:
            await it.act([deed])
        await it.finish_sending()
    await travel(AFTER + timedelta(hours=2))
    for it in lone:
        for deed in ["seal", "pay"]:
            await it.meddle([*it.CHANGES, *it.MONEY])
            await it.act([deed])
        await it.check()
        for _ in range(5):
            await it.act([*it.CHANGES, *it.habit * 3])
            await it.act(it.MONEY)
            await it.check()
    paid = [await it.come_to_rest() for it in lone]
    assert set(paid) == {True, False}  # or the checks above had nothing to look at
