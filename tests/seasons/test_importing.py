import pytest

from duly.model.caller import Caller
from duly.model.errors import Forbidden, InvalidValue
from duly.seasons import Rules

RULES = """
opens_at = 2024-09-01T00:00:00Z
closes_at = 2024-10-01T00:00:00Z
tiers = [{ ranks = [1, 1], rewards = { gems = 1 } }]
"""
AT = "2024-09-03T10:00:00Z"
HEADER = "account,score,occurred_at\n"
PLAIN = f"{HEADER}ada,5,{AT}\nada,5,{AT}\nbo,7,{AT}\n"


@pytest.fixture
async def load(seasons, tmp_path):
    await seasons.create("s", Rules.from_toml(RULES))

    async def load(text, season="s", received_at="occurred", **options):
        (tmp_path / "events").write_text(text)
        return await seasons.import_file(
            season, tmp_path / "events", received_at=received_at, **options
        )

    return load


async def scores(seasons):
    return {line.account: line.score for line in (await seasons.standings("s")).standings}


async def test_importing_twice_changes_nothing(seasons, load):
    stages = {}
    assert (await load(PLAIN, progress=stages.__setitem__)).counted == 3
    assert stages == {"checking": 1, "storing": 1, "ranking": 1}
    again = await load(PLAIN.replace(",", ";"))
    assert (again.counted, again.duplicate) == (0, 3)
    assert "imported already" in again.summary()
    assert await scores(seasons) == {"ada": 10, "bo": 7}


async def test_bad_rows_stop_the_whole_import_unless_skipped(seasons, load):
    text = HEADER + f"ada,1,{AT}\n" * 10_001 + f"bo,x,{AT}\n" * 30
    with pytest.raises(InvalidValue, match=r"line 10003: score 'x'.*30 of 10,031.*--skip-bad"):
        await load(text)
    assert await scores(seasons) == {}
    report = await load(text, skip_bad=True)
    assert (report.counted, report.refused, len(report.problems)) == (10_001, 30, 20)


async def test_the_advice_for_a_file_that_counts_for_nothing_can_be_followed(seasons, load):
    late = await load(PLAIN, received_at=None)
    assert (late.late, late.stored) == (3, False)
    assert "--received-at occurred" in late.advice
    outside = await load(PLAIN.replace("2024", "2023"))
    assert (outside.outside, outside.stored) == (3, False)
    assert "--occurred-at" in outside.advice
    assert (await load(PLAIN.replace("2024", "2023"), occurred_at=AT)).counted == 3


async def test_each_row_is_in_one_count(load):
    report = await load(
        f"event_id,{HEADER[:-1]},received_at\n1,a,1,{AT},{AT}\n1,a,1,{AT},{AT}\n1,a,2,{AT},{AT}\n"
        f"2,a,1,2024-08-01T00:00Z,{AT}\n3,a,1,{AT},2024-09-02T00:00Z\n4,a,x,{AT},{AT}\n",
        received_at=None,
        skip_bad=True,
    )
    assert report.summary().startswith(
        "6 rows: 1 counted, 1 duplicate, 1 conflicting, 0 late, 1 held, 1 outside the season, 1 refused"
    )


async def test_a_row_that_does_not_fit_the_shards_is_named_by_line(seasons, load):
    await seasons.create("sharded", Rules.from_toml(RULES + 'shards = ["eu"]'))
    with pytest.raises(InvalidValue, match=r"line 4: .*shard"):
        await load(PLAIN, "sharded")
    with pytest.raises(InvalidValue, match=r"valid: line 3: .*1 of 2"):
        await load(f"shard,position,{HEADER}eu,1,a,1,{AT}\nus,1,a,1,{AT}\n", "sharded")


async def test_only_an_operator_imports(load):
    with pytest.raises(Forbidden):
        await load(PLAIN, caller=Caller("game", roles=frozenset({"scorer"})))


@pytest.mark.parametrize(
    ("text", "first", "second"),
    [
        ("account;score\nada;10\n", {"occurred_at": AT}, {"occurred_at": "2024-09-30T12:00Z"}),
        (f"{HEADER}ada,10,2024-09-03 10:00\n", {"zone": "UTC"}, {"zone": "Europe/Paris"}),
        (f"{HEADER}ada,10,2024-09-04 10:00\n", {"zone": "Asia/Tokyo"}, {"occurred_at": AT}),
    ],
)
async def test_a_file_without_ids_counts_once_under_other_times(seasons, load, text, first, second):
    assert (await load(text, **first)).counted == 1
    again = await load(text, **second)
    assert (again.counted, again.conflicting) == (0, 1)
    assert "'ada' with 10" in again.advice
    assert await scores(seasons) == {"ada": 10}


@pytest.mark.parametrize("at", [AT, "2024-09-30T12:00Z"])
async def test_a_row_that_two_exports_share_is_named_with_a_remedy(seasons, load, at):
    assert (await load("account;score\nada;10\nbo;9\n", occurred_at=AT)).advice is None
    second = await load("account;score\nada;10\nbo;3\n", occurred_at=at)
    assert second.counted == 1
    assert "stand: 'ada' with 10. If they are new" in second.summary()
    await load("event_id;account;score\nweek 2;ada;10\n", occurred_at=at)
    assert await scores(seasons) == {"ada": 20, "bo": 12}


async def test_a_shards_row_without_a_position_is_refused_so_that_the_file_can_be_mended(
    seasons, load
):
    await seasons.create("sharded", f'shards = ["eu"]{RULES}')
    text = f"event_id,shard,seq,{HEADER}m1,eu,1,ada,5,{AT}\nm2,eu,,bo,7,{AT}\n"
    with pytest.raises(InvalidValue, match=r"line 2: position is missing.*--column position=NAME"):
        await load(text, "sharded")
    with pytest.raises(InvalidValue, match=r"line 3: position is missing.*1 of 2 rows"):
        await load(text, "sharded", columns={"position": "seq"})
    mended = await load(text.replace(",,", ",2,"), "sharded", columns={"position": "seq"})
    assert mended.counted == 2


async def test_a_leaderboards_own_position_column_is_ignored_like_any_other(seasons, load):
    assert (await load(f"Position,{HEADER}1st,bo,7,{AT}\nT2,ada,5,{AT}\n")).counted == 2
    later = await load(f"Position,{HEADER}1,cy,9,{AT}\n2,bo,7,{AT}\n")
    assert (later.counted, later.duplicate) == (1, 1)
    assert await scores(seasons) == {"cy": 9, "bo": 7, "ada": 5}
