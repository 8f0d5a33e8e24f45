import re

import pytest

from duly.model.errors import InvalidValue
from duly.seasons import Rules

TIMES = "opens_at = 2026-09-01T00:00:00Z\ncloses_at = 2026-10-01T00:00:00Z\n"


def tier(extent, gems=1):
    return f"[[tiers]]\n{extent}\nrewards = {{ gems = {gems} }}\n"


TOP = tier("ranks = [1, 3]", 100)


def test_the_first_tier_that_fits_wins():
    rules = Rules.from_toml(TIMES + TOP + tier("top_percent = 10", 10))
    assert [rules.rewards_for(rank, 41).get("gems") for rank in (3, 4, 5, 6)] == [100, 10, 10, None]
    assert [rules.last_rewarded_rank(ranked) for ranked in (0, 2, 40, 41)] == [0, 2, 4, 5]


@pytest.mark.parametrize(
    ("percent", "ranked", "last"), [("1.1", 3000, 33), ("7", 100, 7), ("0.07", 10_000, 7)]
)
def test_a_percentage_is_exact_also_after_storage(percent, ranked, last):
    rules = Rules.from_toml(TIMES + tier(f"top_percent = {percent}"))
    assert Rules.model_validate_json(rules.model_dump_json()) == rules
    assert rules.last_rewarded_rank(ranked) == last


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            TIMES + "grace_second = 3\n" + TOP,
            "grace_second: is not a key; did you mean grace_seconds?",
        ),
        (TIMES + TOP + 'late = "hold"', "tiers[1].late: is no key of a tier; move it above"),
        (TIMES + 'ties = "first"\n' + TOP, "ties: must be 'earliest' or 'shared'"),
        (TIMES.replace("Z", "", 1) + TOP, "opens_at: has no time zone"),
        (TIMES.replace("10-01", "08-01") + TOP, "closes_at: must be after opens_at"),
        (TIMES.replace("2026-09-01T00:00:00Z", "20260901") + TOP, "opens_at: is not a time"),
        (TIMES.replace("2026-09-01T00:00:00Z", '"20260901"') + TOP, "opens_at: is not a time"),
        (TIMES, "tiers: is missing"),
        (TIMES + "tiers = []", "tiers: is empty"),
        (TIMES + tier("ranks = [3, 1]"), "tiers[1].ranks: holds no rank"),
        (TIMES + tier(""), "tiers[1]: needs exactly one"),
        (TIMES + tier("ranks = [1, 1]", 1.5), "tiers[1].rewards.gems: must be a whole number"),
        (TIMES + TOP + tier("ranks = [2, 3]"), "tier 2 can never win"),
        (TIMES + tier("top_percent = 9") + tier("top_percent = 5"), "tier 2 can never win"),
        (TIMES + "approval_above = { gem = 5 }\n" + TOP, "approval_above.gem: no tier gives it"),
        (TIMES + 'shards = ["eu", "eu"]\n' + TOP, "shards: names 'eu' twice"),
        (TIMES + "late = hold", "line 3"),
    ],
)
def test_a_mistake_is_named_by_its_key(text, message):
    with pytest.raises(InvalidValue, match=re.escape(message)) as raised:
        Rules.from_toml(text)
    assert len(raised.value.violations) == 1
