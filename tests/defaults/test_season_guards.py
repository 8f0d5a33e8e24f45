"""A season stops for held events that matter, and for a hook that is missing."""

import json

import httpx
import pytest

import duly
from duly.audit import Journal
from duly.engine.app import runtime_of
from duly.seasons import HttpProvider, SeasonRefused, Seasons
from duly.seasons.context import MIGRATIONS
from duly.store.sql.migrations import prepare
from duly.testing import FakeProvider
from duly.web import asgi
from tests.seasons.conftest import backend, seasons, travel  # noqa: F401
from tests.seasons.paid import open_season, played, seal, tamper
from tests.support.commands import run_duly

# ruff: noqa: F811

PLAYERS = [played("ada", 30), played("bo", 20), played("cy", 10)]
RULES = """
opens_at = 2020-01-01T00:00:00Z
closes_at = 2020-02-01T00:00:00Z
tiers = [{ ranks = [1, 1], rewards = { gems = 100 } }]
"""


@pytest.fixture
async def overtaken(seasons, travel):
    """A sealed season, in which a late event would make bo the winner."""
    await open_season(seasons, travel, PLAYERS)
    await seal(seasons, travel)
    assert (await seasons.submit("s", [played("bo", 50, id="<late>")])).held == 1


async def gems(seasons):
    return [(await seasons.wallet(name)).balances.get("gems", 0) for name in ("ada", "bo")]


@pytest.mark.usefixtures("overtaken")
async def test_a_payout_waits_until_a_late_event_is_admitted_and_in_the_cutoff(seasons):
    for _ in ("held", "admitted"):
        with pytest.raises(SeasonRefused, match=r"1 held event \('<late>'\).* 2 accounts"):
            await seasons.pay("s", confirm=True)
        await seasons.admit("s", "<late>", "an outage")
    assert (await seasons.pay("s")).held == (await seasons.awaiting("s")).held is not None
    assert await gems(seasons) == [0, 0]
    await seasons.correct("s", "an outage", confirm=True)
    await seasons.pay("s", confirm=True)
    assert await gems(seasons) == [60, 100]


@pytest.mark.usefixtures("overtaken")
async def test_a_void_lets_the_payout_go_on(seasons):
    await seasons.void("s", "<late>", "forged")
    assert (await seasons.pay("s", confirm=True)).held is None
    assert await gems(seasons) == [100, 60]


@pytest.mark.usefixtures("overtaken")
async def test_paying_without_held_events_is_audited_and_can_be_resumed(app, seasons):
    assert (await seasons.pay("s", confirm=True, without_held=True)).held.events == 1
    [entry] = [it for it in await Journal(app).audit_log() if it.action == "season.pay"]
    assert entry.data["without_held"] == 1
    assert (await seasons.pay("s", confirm=True)).applied == 0
    assert await gems(seasons) == [100, 60]


async def test_held_events_that_change_no_reward_or_were_refused_stop_nothing(app, travel):
    seasons = Seasons(app, validate=lambda event: event.score < 1000)
    await open_season(seasons, travel, [*PLAYERS, played("mallory", 9000)])
    await seal(seasons, travel)
    await seasons.submit("s", [played("cy", 15, id="swaps two equal rewards"), played("di", 1)])
    assert (await seasons.pay("s", confirm=True)).applied == 3


async def test_late_events_that_the_rules_discard_stop_nothing(seasons, travel):
    await open_season(seasons, travel, PLAYERS, 'late = "discard"')
    await seal(seasons, travel)
    await seasons.submit("s", [played("di", 99)])
    assert (await seasons.pay("s", confirm=True)).applied == 3


async def test_an_event_that_validate_could_not_judge_stops_the_payout(app, travel):
    def validate(event):
        if event.account == "ada":
            raise ConnectionError

    seasons = Seasons(app, validate=validate)
    await open_season(seasons, travel, PLAYERS)
    await seal(seasons, travel)
    with pytest.raises(SeasonRefused, match="'ada'"):
        await seasons.pay("s", confirm=True)


@pytest.mark.usefixtures("overtaken")
async def test_http_and_the_console_say_what_waits(app, seasons):
    app.authenticate = lambda request: duly.Caller("op", roles={"operator"})
    transport = httpx.ASGITransport(asgi(app))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        refused = await http.post("/api/v1/seasons/s/pay", json={"confirm": True})
        assert (refused.status_code, refused.json()["code"]) == (409, "season.events_held")
        assert (await http.get("/api/v1/seasons/s/review")).json()["held"]["accounts"] == 2
        page = await http.get("/console/seasons/payout?season=s")
        assert "waits for held events" in page.text
        assert "&lt;late&gt;" in page.text
        await http.post("/api/v1/seasons/s/pay", json={"confirm": True, "without_held": True})
    assert await gems(seasons) == [100, 60]


GAME = """
import duly
from duly.seasons import Seasons

app = duly.App()
Seasons(app, validate=lambda event: event.score < 1000)
"""


def test_commands_stop_without_the_app_and_for_held_events(store_url, tmp_path, monkeypatch):
    def season(line, code=0):
        done = run_duly("season", *line.split())
        assert done.returncode == code, done.stderr
        return done

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DULY_STORE", store_url)
    game = f"game_{tmp_path.name}"
    (tmp_path / f"{game}.py").write_text(GAME)
    (tmp_path / "rules.toml").write_text(RULES)
    (tmp_path / "a.csv").write_text("account,score\nada,9\nmallory,9000\n")
    (tmp_path / "late.csv").write_text("account,score\nbo,20\n")
    with_app, played_at = f"--app {game}:app", "--occurred-at 2020-01-02T00:00:00Z"

    season(f"create s --rules rules.toml {with_app}")
    importing = f"import s a.csv {played_at} --received-at occurred"
    assert "--app" in season(importing, 1).stderr
    report = json.loads(season(f"{importing} --json {with_app}").stdout)
    assert (report["counted"], report["held"]) == (1, 1)
    season("seal s")
    season(f"import s late.csv {played_at} {with_app}")
    for line, code in [("pay s", 0), ("review s", 0), ("pay s --confirm", 1)]:
        assert "--without-held" in season(line, code).stderr
    assert json.loads(season("pay s --confirm --without-held --json").stdout)["applied"] == 1


@pytest.mark.parametrize("seen_by", ["submit", "chore"])
async def test_events_are_refused_without_the_validate_that_a_season_has(
    app, seasons, travel, seen_by
):
    await open_season(seasons, travel, [])
    checking = Seasons(app, validate=lambda event: event.score < 1000)
    await checking.standings("s")
    await seasons.submit("s", [played("ada", 1)])  # reading remembers nothing
    if seen_by == "submit":
        await checking.submit("s", [played("bo", 1)])
    else:
        await runtime_of(app).chores[-1](await runtime_of(app).session())
    with pytest.raises(SeasonRefused, match=r"validate.*--app"):
        await seasons.submit("s", [played("mallory", 9000)])
    assert (await checking.submit("s", [played("mallory", 9000)])).held == 1


async def test_a_season_that_was_paid_to_the_wallet_gains_no_provider(app, seasons, travel):
    await open_season(seasons, travel, PLAYERS)
    await seal(seasons, travel)
    await seasons.pay("s", confirm=True)
    await Seasons(app, provider=FakeProvider()).flag("s", "ada", "confirmed")
    await seasons.correct("s", "aimbot", confirm=True)
    assert await gems(seasons) == [0, 100]


@pytest.mark.no_store
async def test_the_first_schema_keeps_its_hooks_through_the_migration(app, seasons, tmp_path):
    first = {name: steps[:1] for name, steps in MIGRATIONS.items()}
    await prepare((await runtime_of(app).store()), first, create=True)
    rules = duly.seasons.Rules.from_toml(RULES).model_dump_json()
    for key, name in enumerate(["plain", "checked", "provided", "told"], 1):
        for sql in (
            "INSERT INTO duly.seasons (id, name, created_at, board, last_board, needs_provider) "
            f"VALUES ({key}, '{name}', 0, {key << 32}, {key << 32}, {int(name == 'provided')})",
            f"INSERT INTO duly.season_rules VALUES ({key}, 1, '{rules}', 'local', 0)",
        ):
            await tamper(app, sql)
    for sql in (
        "INSERT INTO duly.season_listeners VALUES ('told', 'tell')",
        "INSERT INTO duly.season_events (season, number, event_id, account, score, occurred_at, "
        "received_at, hold, note) VALUES (2, 1, 'e', 'mallory', 9000, 0, 0, 'invalid', 'too high')",
        "UPDATE duly.seasons SET last_number = 1 WHERE id = 2",
    ):
        await tamper(app, sql)
    (path := tmp_path / "a.csv").write_text("account,score,occurred_at\nada,9,2020-01-02T00:00Z\n")

    async def play(name):
        await seasons.import_file(name, path, received_at="occurred")
        await seasons.seal(name)
        await seasons.pay(name, confirm=True)
        await seasons.flag(name, "ada", "confirmed")
        await seasons.correct(name, "aimbot", confirm=True)

    await play("plain")
    for name, lacks in [("checked", "validate"), ("provided", "provider"), ("told", "'tell'")]:
        with pytest.raises(SeasonRefused, match=lacks):
            await play(name)


def test_a_providers_token_is_not_sent_in_the_clear():
    with pytest.raises(duly.Misuse, match="allow_plaintext"):
        HttpProvider("http://rewards.example", token="secret")
    HttpProvider("http://rewards.example", token="secret", allow_plaintext=True)
    HttpProvider("http://[::1]:8000", token="secret")
