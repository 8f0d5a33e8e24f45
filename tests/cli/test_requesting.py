import json
from datetime import UTC, datetime

import pytest


def test_flags_set_every_kind_of_field(cli):
    done = cli(
        *("run", "echo", "--customer_name", "007", "--count", "-3", "--price", "0.10", "--gift"),
        *("--no-insured", "--tags", "1", "--tags=--json", "--sizes", "[1, 2]", "--sizes", "3"),
        *("--address", '{"city": "Oulu"}', "--speed=fast", "--zip-code", "00100"),
    )
    assert json.loads(done.stdout) == {
        "customer_name": "007",
        "count": -3,
        "price": "0.10",
        "gift": True,
        "insured": False,
        "tags": ["1", "--json"],
        "sizes": [1, 2, 3],
        "address": {"city": "Oulu"},
        "speed": "fast",
        "zip": "00100",
        "delay": 0,
    }


def test_a_value_of_a_mebibyte_comes_through_stdin(cli):
    name = "x" * 1_000_000
    done = cli.json("run", "echo", "--value", "-", stdin=json.dumps({"customer_name": name}))
    assert done["outcome"]["customer_name"] == name
    assert "1 MiB" in cli.refuses("run", "echo", "--value", "-", stdin=name * 2, code=1)


def test_help_lists_the_fields(cli):
    text = cli("defer", "echo", "--help").stdout
    for expected in ("--customer-name TEXT", "required; Who buys.", "--no-gift", "slow|fast"):
        assert expected in text
    assert "give it after --, as --delay" in text
    assert "--value" in cli("run", "--help", DULY_APP="").stdout


def test_an_option_wins_over_its_namesake_until_two_dashes(cli):
    words = ("defer", "echo", "--customer-name", "a", "--delay", "1h30m")
    assert "to set the field delay" in cli(*words).stderr
    done = cli(*words, "--", "--delay", "3")
    assert done.stderr == ""
    found = cli.json("inspect", done.stdout.strip())
    assert found["value"]["delay"] == 3
    wait = datetime.fromisoformat(found["due_at"]) - datetime.fromisoformat(found["created_at"])
    assert wait.total_seconds() == pytest.approx(5400, abs=1)


def test_defer_at_a_time_as_a_caller(cli):
    made = cli.json("defer", "wait", "--at", "2040-01-01T02:00:00+02:00", "--caller", "ann")
    found = cli.json("inspect", made["id"])
    assert datetime.fromisoformat(found["due_at"]) == datetime(2040, 1, 1, tzinfo=UTC)
    assert found["caller"]["id"] == "ann"


def test_a_rejection_exits_with_1_and_is_reported(cli):
    assert "no.thanks" in cli.refuses("run", "refuse", code=1)
    ending = cli.json("run", "refuse", code=1)
    assert (ending["state"], ending["error"]["code"]) == ("rejected", "no.thanks")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("", 2, "the types are: break, echo"),
        ("ecko", 1, 'did you mean "echo"?'),
        ("echo --cuont 1", 2, "did you mean --count?"),
        ("echo --count", 2, "needs a value"),
        ("echo --count 1 --count 2", 2, "twice"),
        ("echo --count 1 hunter2", 2, "no flag before it"),
        ("echo --count hunter2", 1, "customer_name: Field required; count:"),
        ("echo --value {hunter2", 1, "Invalid JSON"),
        ("echo --value {} --count 1", 2, "not both"),
        (f"echo --address {'[' * 5000}", 1, "100 levels"),
        ("wait --delay soon", 2, "1h30m"),
        ("wait --at 2040-01-01T00:00", 2, "no time zone"),
        ("wait --at 2040-01-01 --delay 1", 2, "not both"),
    ],
    ids=lambda item: str(item)[:30],
)
def test_a_bad_request_is_explained_without_its_value(cli, words, code, message):
    error = cli.refuses("defer", *words.split(), code=code)
    assert message in error
    assert "hunter2" not in error
