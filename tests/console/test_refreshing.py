"""A live page while someone uses it, and while its server answers badly. The clock is the test's."""

import asyncio

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.engine.kit import Job, raiser

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest_asyncio.fixture(loop_scope="session")
async def job(app, page):
    await page.clock.install(time=0)
    await page.clock.pause_at(3600)
    return raiser(app, OSError())


async def refresh(page):
    await page.clock.run_for(2000)


async def test_focus_stays_on_the_later_of_two_links_to_one_page(job, page):
    await job.defer(Job())
    await page.goto("/console")
    await expect(page.locator(f"#content a[href$='type={job.name}']")).to_have_count(2)
    link = page.get_by_role("link", name=job.name, exact=True)
    await link.focus()
    await job.defer(Job())
    await refresh(page)
    await expect(page.locator(".alerts")).to_contain_text("2 waiting")
    await expect(link).to_be_focused()


async def test_refreshing_goes_on_after_a_page_that_is_not_the_consoles(job, page):
    await page.goto("/console/operations")
    await page.route("**/operations", lambda route: route.fulfill(body="Back soon"), times=1)
    await refresh(page)
    await expect(page.locator("#pulse")).to_have_text("Out of date")
    handle = await job.defer(Job())
    await refresh(page)
    await expect(page.locator("tbody a")).to_have_text([handle.id])
    await expect(page.locator("#pulse")).to_have_text("Live")


async def test_a_slow_question_is_asked_once_and_outlasts_a_refresh(job, page):
    handle, held = await job.defer(Job()), asyncio.Queue()
    await page.goto(f"/console/operations/{handle.id}")
    await page.route("**/cancel", lambda route: held.put_nowait(route), times=1)
    await page.evaluate(
        "() => { const real = fetch; window.sent = 0; fetch = (...all) => (sent++, real(...all)) }"
    )
    await page.get_by_role("button", name="Cancel").dblclick()
    await refresh(page)
    assert await page.evaluate("sent") == 1
    await (await held.get()).fulfill(body="Back soon")
    await expect(page.get_by_role("heading", level=1)).to_have_text("Confirm")


async def test_a_page_that_gets_no_answer_stops_claiming_health(job, page):
    held = asyncio.Queue()
    await page.goto("/console")
    await expect(page.locator(".alerts")).to_have_text("Nothing is stuck.")
    await page.route("**/console", lambda route: held.put_nowait(route), times=1)
    await page.clock.run_for(7000)
    await expect(page.locator(".alerts")).to_have_text("Not known since 1970-01-01 01:00:00 UTC")
    await expect(page.locator("#stale")).to_contain_text("since 1970-01-01 01:00:00 UTC")
    await expect(page.locator("#content")).to_have_css("filter", "grayscale(1)")
    await expect(page).to_have_title("Out of date · Overview · Duly")
    await (await held.get()).continue_()
    await expect(page.locator(".alerts")).to_have_text("Nothing is stuck.")
    await expect(page.locator("#stale")).to_be_hidden()
    await expect(page).to_have_title("Overview · Duly")
