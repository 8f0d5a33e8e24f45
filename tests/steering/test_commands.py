"""What is the same on every store: refusals, tenants, breakers, and each surface."""

import asyncio
import json
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest

import duly
import duly.web
from duly.access import tokens
from duly.audit.journal import read_audit_log
from duly.doctor import workers
from duly.engine.app import runtime_of
from duly.engine.commands.access import Access
from duly.engine.commands.bulk import Bulk
from duly.engine.commands.search import Filter
from duly.engine.runtime.controls import Scope, SteeringChange, steer
from duly.manifest import manifest
from duly.model.errors import Forbidden, Misuse
from tests.support.commands import run_duly
from tests.support.waiting import until

ACME = duly.Caller("ann", "acme", {"operator", "auditor"})


@pytest.fixture
def backend(sqlite_backend):
    return sqlite_backend


async def test_mistakes_are_refused_with_their_remedy(shop):
    remote = shop.remote
    await shop.app.pause("export")  # which no worker has published yet
    assert await asyncio.to_thread(remote.resume_sync, "export")
    await shop.drain()
    for call, words in [
        (remote.pause("exprot"), 'did you mean "export"'),
        (remote.resume("exprot"), 'did you mean "export"'),
        (remote.pause(queue="slo"), 'did you mean "slow"'),
        (remote.set_limit(name="modle", running=1), 'did you mean "model"'),
        (remote.pause(), "only one"),
        (remote.pause("plain", queue="slow"), "only one"),
        (remote.pause(queue="slow", key="a"), "belongs to a type"),
        (remote.pause("plain", key="a"), "has no keys"),
        (remote.pause("plain", until=0), "above 0"),
        (remote.pause("plain", until=datetime(2001, 1, 1, tzinfo=UTC)), "has passed"),
        (remote.pause("plain", reason="\0"), "one line"),
        (remote.set_limit("plain"), "needs running"),
        (remote.set_limit("plain", running=0), "from 1"),
        (remote.set_limit("plain", per_minute=5), "declares no per_minute"),
    ]:
        with pytest.raises((Misuse, duly.NotFound), match=words):
            await call


async def test_a_tenants_operator_steers_and_sees_its_own_key_alone(shop):
    app = shop.app
    for tenant in ("acme", "bolt", "bolt"):
        await shop.report.defer(shop.Job(shop=tenant), caller=duly.Caller("c", tenant))
    await app.pause("report", key="acme", caller=ACME)
    assert await shop.drain() == ["bolt", "bolt"]
    await app.set_limit("report", key="acme", running=2, caller=ACME)
    assert await app.resume("report", key="acme", caller=ACME)

    await app.pause("report", key="bolt")
    await app.pause("report", key="acme", reason="bolt is hurt")
    for call in [
        app.pause("report", caller=ACME),
        app.pause(queue="default", caller=ACME),
        app.resume("report", key="bolt", caller=ACME),
        app.pause("export", key="acme", caller=ACME),
        app.set_limit(name="model", running=1, caller=ACME),
        app.set_limit("report", key="acme", running=6, caller=ACME),
        app.resume("report", key="acme", caller=ACME),
        app.pause("report", key="acme", until=1, caller=ACME),
        app.pause("report", caller=duly.Caller("client")),
    ]:
        with pytest.raises(Forbidden):
            await call
    row = await shop.status("report", ACME)
    assert (row.paused, [it.key for it in row.keys]) == (1, ["acme"])
    assert "bolt" not in repr(row)
    for access in (Access(), Access.overseeing(ACME)):
        await Bulk(runtime_of(app), Filter(type="report"), access).reschedule(0, None)
    entries, _ = await read_audit_log(runtime_of(app), ACME, None, 99, None)
    assert [it.actor for it in entries] == ["ann"] * 5
    assert (entries[-1].action, entries[-1].data["count"]) == ("bulk.rescheduled", 1)


async def test_a_key_that_is_sensitive_is_steered_but_never_stored(shop):
    await shop.app.pause("mail", key="ada@example.com")
    await shop.mail.defer(shop.Letter(to="ada@example.com"))
    assert await shop.drain() == []
    row, store = await shop.status("mail"), await runtime_of(shop.app).store()
    assert [it.key for it in row.keys] == ["(hidden)"]
    assert "ada@" not in repr([await store.audit_log(), await store.list_controls("mail", "", 9)])


async def test_resuming_or_dropping_a_breaker_closes_it(shop, store_url):
    app, failing = shop.app, [True]

    async def call(job: shop.Job) -> None:
        if failing:
            raise ConnectionError

    async def opened():
        await flaky.defer(shop.Job())
        async with app.worker():
            return await until(stops)

    async def stops():
        await runtime_of(app).chores[1](await runtime_of(app).session())
        return [it.kind for it in (await shop.status("flaky")).held_by]

    async def is_counted():
        await (await runtime_of(app).session()).activity.flush()
        return (await shop.status("flaky")).failed_per_minute > 0

    breaker = duly.Breaker(failures=1, pause=3600)
    flaky = app.operation("flaky", breaker=breaker, retry=None)(call)
    assert await opened() == ["breaker"]
    await runtime_of(app).chores[0](await runtime_of(app).session())
    assert "open breaker" in (await workers.check(app)).found
    await until(is_counted)
    assert await shop.remote.resume("flaky")
    assert await stops() == []

    assert await opened() == ["breaker"]
    failing.clear()
    handle = await shop.remote.operation("flaky")(call).defer(shop.Job())
    async with shop.remote.worker():
        await handle.result(60)

    hold = SteeringChange(Scope("limit model"), lambda it, now: it.held(now + 10**10))
    await steer(await runtime_of(app).session(), [hold])
    assert [it.kind for it in (await shop.status("ask")).held_by] == ["hold"]
    assert await app.resume("ask")
    assert (await shop.status("ask")).held_by == []


async def test_every_surface_steers_and_shows_paused_work_as_paused(shop, store_url, backend):
    async def cli(*words, code=0):
        done = await asyncio.to_thread(run_duly, *words, "--store", store_url)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    await shop.drain()
    handle = await shop.export.defer(shop.Job())
    assert "paused until 2" in await cli("pause", "--type=export", "--for=2h", "--reason=a test")
    await backend.advance(600)
    assert "is paused by local until" in await cli("inspect", handle.id)
    await cli("limit", "export", "--key=acme", "--running=3", "--caller=ada")
    assert "3 at once (set by ada)" in await cli("types", "export")
    assert json.loads(await cli("types", "export", "--json"))[0]["paused"] == 1
    await cli("limit", "export", code=2)
    assert "note: the type export is paused" in await cli("resume", "--queue=default")
    await runtime_of(shop.app).chores[0](await runtime_of(shop.app).session())
    assert "paused, wholly" in (await workers.check(shop.app)).found

    _, token = await tokens.create(shop.app, duly.Caller("olga", None, {"operator"}))
    transport = httpx.ASGITransport(duly.web.asgi(shop.app))
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(transport=transport, base_url="http://x", headers=headers) as http:
        metrics = (await http.get("/metrics")).text
        assert 'duly_depth{phase="paused",queue="default",type="export"} 1.0' in metrics
        assert 'duly_oldest_wait_seconds{queue="default",type="export"} 0.0' in metrics
        shown = (await http.get(f"/api/v1/operations/{handle.id}")).json()
        assert shown["held_by"][0]["reason"] == "a test"
        for word, body, status in [
            ("pause", {"type": "export", "kee": "acme"}, 422),
            ("pause", {"type": "exprot"}, 404),
            ("pause", {"queue": "slow", "seconds": 3600}, 200),
            ("resume", {"type": "export"}, 200),
            ("set-limit", {"name": "model", "per_minute": 7}, 200),
            ("reset-limit", {"type": "export", "key": "acme"}, 200),
        ]:
            assert (await http.post(f"/api/v1/{word}", json=body)).status_code == status
        rows = {it["type"]: it for it in (await http.get("/api/v1/types")).json()["types"]}
    assert (rows["export"]["due"], rows["export"]["keys"][0]["limit"]) == (1, None)
    assert rows["plain"]["held_by"][0]["by"] == "olga"
    assert rows["ask"]["limits"][0]["per_minute"] == 7


async def test_the_manifest_records_keys_limits_and_breakers(shop):
    async def call(job: shop.Job) -> None: ...

    shop.app.operation("flaky", breaker=duly.Breaker(3, 9), limit=duly.Limit(running=2))(call)
    options = {name: it.options for name, it in manifest.describe(shop.app).operations.items()}
    assert (options["export"]["fair_by"], options["report"]["fair_by"]) == ("value", "tenant")
    assert options["report"]["limit_per_key"]["running"] == 5
    assert options["ask"]["named_limits"]["model"]["per_minute"] == 100
    assert options["flaky"]["breaker"] == {"failures": 3, "pause": 9, "per_key": False}
    assert options["flaky"]["limit"] == {"running": 2, "per_second": None}
    assert not options["plain"].keys() & {"fair_by", "limit_per_key", "named_limits", "breaker"}


async def test_the_commands_of_the_incident_guide_work(shop, store_url):
    async def call(job: shop.Job) -> None: ...

    shop.app.operation("mail.send")(call)
    shop.app.operation("report.export", fair_by="tenant")(call)
    await shop.drain()
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "incident.md").read_text()
    lines = re.findall(r"^duly (.*)", page, re.MULTILINE)
    assert lines
    for line in lines:
        done = await asyncio.to_thread(run_duly, *shlex.split(line), "--store", store_url)
        assert done.returncode == 0, (line, done.stderr)
