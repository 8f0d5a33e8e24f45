"""What the console says of a lost node, a frozen store, a cancelled handler and a season."""

import asyncio
import threading
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

import duly
from duly.engine.app import runtime_of
from duly.seasons import Rules, Seasons
from tests.engine.kit import Job, drain
from tests.support.commands import run_duly
from tests.support.nodes import die, join
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_node_that_died_is_shown_and_the_cluster_is_not_healthy(
    app, backend, page, monkeypatch
):
    for name in ("_LEAST_LEASE", "_LONGEST_LEASE", "_LEAVE_SECONDS"):
        monkeypatch.setattr(f"duly.cluster.node.{name}", 600)
    async with AsyncExitStack() as stack:
        async with AsyncExitStack() as briefly:
            await join(app, briefly, "retired")
        dying, _ = await join(app, stack, "<i>pay-2"), await join(app, stack, "pay-1")
        await page.goto("/console/cluster")
        await expect(page.locator(".facts")).to_contain_text("healthy")
        await expect(page.get_by_role("row", name="retired")).to_contain_text("left cleanly")
        await die(dying)
        await backend.advance(1)
        await page.goto("/console")
        await expect(page.locator(".alerts li")).to_contain_text("<i>pay-2 died")
        await page.locator(".alerts a").click()
        await expect(page.get_by_role("row", name="<i>pay-2")).to_contain_text("lost")
        await expect(page.locator(".facts dd").first).to_have_text("1 node lost in the last hour")
        told = await (await page.request.get("/api/v1/cluster")).json()
        assert [it["how"] for it in told["departures"]] == ["lost", "left"]


async def test_a_page_says_that_the_store_does_not_answer(app, page, complaints, monkeypatch):
    await page.goto("/console/operations")
    thaw = threading.Event()
    frozen = (await runtime_of(app).store())._reader.submit(lambda: thaw.wait(PATIENCE))
    with monkeypatch.context() as patch:
        patch.setattr("duly.web.console.deadline.PAGE_SECONDS", 0.05)
        try:
            assert (await page.goto("/console")).status == 503
            await expect(page.locator("main")).to_contain_text("The store is unavailable")
        finally:
            thaw.set()
    await frozen
    assert (await page.goto("/console")).status == 200
    complaints.clear()


async def test_cancel_says_that_a_def_may_run_on_and_the_timeline_how_it_stopped(
    app, store_url, page, monkeypatch
):
    monkeypatch.setattr("duly.engine.commands.cancel._CANCEL_SECONDS", 0.01)
    started, go_on = threading.Event(), threading.Event()

    @app.operation("pay")
    def pay(value: Job) -> None:
        started.set()
        go_on.wait(PATIENCE)

    handle = await pay.defer(Job())
    async with app.worker():
        try:
            await until(started.is_set)
            await page.goto(f"/console/operations/{handle.id}")
            await page.get_by_role("button", name="Cancel", exact=True).click()
            await expect(page.locator("dialog")).to_contain_text("may run on and finish its work")
            await page.locator("dialog").get_by_role("button", name="Cancel operation").click()
            await expect(page.locator(".notice")).to_contain_text("has not stopped yet")
            await expect(page.locator("#state")).to_have_text("running")
        finally:
            go_on.set()
        assert (await handle.status(PATIENCE)).state == "cancelled"
    await page.reload()
    await expect(page.locator(".timeline li").last).to_contain_text("until now, and returned")
    monkeypatch.setenv("DULY_STORE", store_url)
    shown = await asyncio.to_thread(run_duly, "inspect", handle.id)
    assert "until now, and returned" in shown.stdout.splitlines()[-1]

    @app.operation("render", isolate=True)
    def render(value: Job) -> None: ...

    await page.goto(f"/console/operations/{(await render.defer(Job())).id}")
    await page.get_by_role("button", name="Cancel", exact=True).click()
    await expect(page.locator("dialog")).to_contain_text("its process is killed")


async def test_a_cancelled_retry_keeps_its_old_traceback_in_the_timeline_only(app, page):
    @app.operation("flaky", retry=duly.Retry(attempts=2, delay=3600))
    async def flaky(value: Job) -> None:
        raise OSError("the bank is closed")

    handle = await flaky.defer(Job())
    await drain(app)
    await page.goto(f"/console/operations/{handle.id}")
    await expect(page.locator("#traceback")).to_contain_text("OSError")
    await handle.cancel()
    await page.reload()
    await expect(page.locator("p.bad")).to_contain_text("cancelled by")
    assert await page.locator("#traceback").count() == 0
    await expect(page.locator(".timeline pre")).to_contain_text("OSError")


async def test_a_seasons_progress_is_live(app, page):
    seasons, now, day = Seasons(app), datetime.now(UTC), timedelta(days=1)
    tiers = [{"ranks": [1, 1], "rewards": {"gems": 1}}]
    await seasons.create("spring", Rules(opens_at=now - day, closes_at=now + day, tiers=tiers))
    await page.clock.install()
    await page.goto("/console/seasons/progress?season=spring")
    counted = page.locator(".facts div", has_text="Events counted").locator("dd")
    await expect(counted).to_have_text("0")
    event = {"event_id": "e", "account": "ada", "score": 1, "occurred_at": now}
    await seasons.submit("spring", [event])
    await page.clock.run_for(2000)
    await expect(counted).to_have_text("1")
