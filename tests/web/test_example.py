"""Schemathesis sends the example app what its OpenAPI document allows, and what it does not.

No worker runs, so no address that it makes up is ever dialled.
"""

import asyncio
import runpy
import sys
from pathlib import Path

import pytest

import duly
from duly.access import tokens
from duly.model.caller import ROLES
from duly.model.states import MESSAGE_TYPE
from duly.seasons import Seasons
from duly.web import server

EXAMPLE = Path(__file__).parents[2] / "examples" / "invoices.py"
SEASON = EXAMPLE.with_name("season")
COLUMNS = {"account": "Player", "score": "Points", "occurred_at": "Played"}
CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
)


@pytest.mark.long
async def test_no_answer_is_a_500_or_outside_the_schema(sqlite_backend, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    app = runpy.run_path(str(EXAMPLE))["app"]
    app.store = sqlite_backend.url
    seasons = Seasons(app)
    async with app:
        await seasons.create("autumn", (SEASON / "rules.toml").read_text())
        await seasons.import_file(
            "autumn", SEASON / "scores.csv", columns=COLUMNS, zone="UTC", received_at="occurred"
        )
        await seasons.seal("autumn")
        _, token = await tokens.create(app, duly.Caller("tester", roles=ROLES))
        sock, stop = server.bind("127.0.0.1", 0), asyncio.Event()
        stop_waits = ("[parameters]", '"query.wait" = 0')  # no worker runs, so a wait is in vain
        (tmp_path / "schemathesis.toml").write_text(
            "\n".join([*stop_waits, '"path.season" = "autumn"'])
        )
        url = f"http://127.0.0.1:{sock.getsockname()[1]}/openapi.json"
        serving = asyncio.create_task(server.serve(app, sock, stop, 5))
        tester = await asyncio.create_subprocess_exec(
            *(Path(sys.executable).with_name("schemathesis"), "run", url, "--seed", "17"),
            *("--header", f"Authorization: Bearer {token}", "--checks", ",".join(CHECKS)),
            *("--phases", "fuzzing,stateful", "--max-examples", "10", "--no-color"),
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            report = (await asyncio.wait_for(tester.communicate(), 240))[0].decode()
        finally:
            if tester.returncode is None:
                tester.kill()
            stop.set()
            await serving
        assert tester.returncode == 0, report
        reached = {summary.type for summary in await app.search(limit=10_000)}
    assert reached - {MESSAGE_TYPE} == {"invoice.issue", "quote.ask", "portal.open"}
