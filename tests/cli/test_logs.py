"""What a real process writes to its log."""

import json
import re

import pytest

APP = """
import logging, warnings
from pydantic import BaseModel
import duly

{setup}
app = duly.App()

class Note(BaseModel):
    text: str

@app.operation("note")
def note(value: Note) -> None:
    extra = dict(rows=3, ratio=float("nan"), level="forged")
    logging.getLogger("notes").warning("got %s", value.text, extra=extra)
    {more}
    raise RuntimeError("no paper")
"""
HOSTILE = "a\n2026-01-01T00:00:00Z ERROR \x1b[2J\u2028"


@pytest.fixture
def store_url(sqlite_backend):
    return sqlite_backend.url


def run(cli, setup="", more="", **env):
    (cli.folder / "notes.py").write_text(APP.format(setup=setup, more=more))
    value = json.dumps({"text": HOSTILE})
    return cli("run", "note", "--value", value, code=1, DULY_APP="notes:app", **env).stderr


def test_a_handlers_own_line_names_its_attempt_and_cannot_forge_another(cli):
    own, failure = [line for line in run(cli).splitlines() if line.startswith("20")]
    [head] = re.findall(r"note [\da-f-]{36} attempt 1", failure)
    assert re.fullmatch(rf"\S+Z WARNING \[\d+\] {head}: got a", own)


@pytest.mark.parametrize("setup", ["", "logging.basicConfig(level='INFO')"])
def test_json_is_one_object_a_line_whatever_logs(cli, setup):
    more = "logging.error('root', exc_info=KeyError()); warnings.warn('old')"
    *lines, last = run(cli, setup, more, DULY_LOG_FORMAT="json").splitlines()
    own, root, warning, failure = records = [json.loads(line) for line in lines]
    assert last.startswith("error: ")
    assert {(r["operation_id"], r["operation_type"], r["attempt"]) for r in records} == {
        (cli.json("list")[0]["id"], "note", 1)
    }
    assert (own["message"], own["level"]) == (f"got {HOSTILE}", "warning")
    assert (own["rows"], own["ratio"]) == (3, "nan")
    assert (root["exception"], warning["logger"]) == ("KeyError", "py.warnings")
    assert "no paper" in failure["message"]


def test_lines_within_a_trace_have_its_id(cli):
    setup = (
        "from opentelemetry import trace; from opentelemetry.sdk.trace import TracerProvider;"
        "trace.set_tracer_provider(TracerProvider())"
    )
    more = "logging.error('%032x', trace.get_current_span().get_span_context().trace_id)"
    lines = run(cli, setup, more, DULY_LOG_FORMAT="json").splitlines()
    own, told = map(json.loads, lines[:2])
    assert own["trace_id"] == told["message"]


def test_an_unknown_format_is_refused(cli):
    assert "one of text, json" in cli.refuses("list", code=2, DULY_LOG_FORMAT="xml")
