"""`explain` gives support the whole story of an account."""

import pytest

import duly
from duly.model.errors import Forbidden, NotFound
from duly.seasons import Seasons
from duly.testing import FakeProvider
from tests.seasons.paid import ban, open_season, pay, played, seal, work


async def told(seasons, account):
    return "\n".join((await seasons.explain("s", account)).sentences)


async def test_it_says_which_events_count_and_what_broke_the_tie(seasons, travel):
    events = [played("ada", 10, 2), played("bo", 10, 1), played("cy", 10, 2)]
    events += [played("ada", 5, -1, "early"), played("ada", 7, 3, "bug")]
    await open_season(seasons, travel, events)
    await seasons.void("s", "bug", "a glitch")
    assert "provisional" in await told(seasons, "ada")
    await seal(seasons, travel)
    await seasons.submit("s", [played("ada", 50, 4, "slow")])
    found = await seasons.explain("s", "ada")
    assert (found.status, found.rank, found.score, found.rewards) == ("final", 2, 10, {"gems": 60})
    for words in (
        "'ada' has rank 2 of 3.",
        "It has 4 events, of which 1 counts. Its score of 10 is the sum",
        "does not count: it occurred before the opening.",
        "does not count: it was voided.",
        "after the grace ended at 2100-01-02T00:00:30",
        "'local' voided event 'bug': 'a glitch'.",
        "as 'bo', and ranks below it: it got there at 2100-01-01T02:00",
        "as 'cy', and ranks above it: both got there",
        "Rank 2 is in tier 2 (ranks 2 to 3), which earns 60 gems.",
        "not been paid yet",
    ):
        assert words in "\n".join(found.sentences)
    with pytest.raises(NotFound, match="knows no account"):
        await seasons.explain("s", "Ada")
    with pytest.raises(Forbidden):
        await seasons.explain("s", "ada", caller=duly.Caller("ada"))


async def test_it_follows_a_reward_through_a_correction(seasons, travel):
    await pay(seasons, travel, ("ada", "bo", "cy", "di", "ed"))
    await seasons.spend("ada", "gems", 80, key="k")
    await seasons.flag("s", "di", "pending")
    await ban(seasons, "ada")
    story = await told(seasons, "ada")
    for words in (
        "'ada' is not ranked",
        "flagged it as confirmed for fraud: 'aimbot'",
        "Its entitlement was 100 gems.",
        "adjusted its gems by -100",
        "Under clawback, 20 was taken back and 80 was written off.",
        "it has had 80 gems from this season, through the wallet",
    ):
        assert words in story
    assert "Of that, 40 was paid." in await told(seasons, "bo")
    assert "withheld for a fraud flag" in await told(seasons, "di")
    assert "Rank 4 is in no tier" in await told(seasons, "ed")


async def test_it_says_why_a_grant_has_not_arrived(app, travel):
    provider = FakeProvider()
    provider.refuse()
    seasons = Seasons(app, provider=provider)
    await pay(seasons, travel)
    await work(app)
    story = await told(seasons, "ada")
    assert "the provider refused" in story
    assert "waits for an operator's review" in story
