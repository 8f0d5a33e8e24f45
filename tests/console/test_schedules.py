import pytest
from playwright.async_api import expect

import duly
from duly.engine.app import runtime_of
from duly.engine.worker.schedules import Schedules
from tests.engine.kit import Job, doubler

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_schedule_shows_its_skipped_ticks_and_is_steered(app, backend, page, confirm):
    ada = duly.Caller("ada", "<acme>")
    await app.put_schedule("sync", doubler(app), Job(), every=3600, overlap=True, caller=ada)
    await backend.advance(3 * 3600)
    await Schedules.of(runtime_of(app)).step(await runtime_of(app).session())
    await page.goto("/console/schedules")
    card = page.get_by_role("region", name="sync of <acme>")
    await expect(card).to_contain_text("were skipped: no worker ran")
    await expect(card).to_contain_text("accepted")
    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    await confirm("Pause")
    assert (await app.get_schedule("sync", caller=ada)).paused
    await confirm("Resume")
    await confirm("Run now")
    assert page.url.endswith((await app.get_schedule("sync", caller=ada)).last_id)
    await page.goto("/console/schedules")
    await confirm("Delete")
    await expect(page.locator(".empty")).to_contain_text("No schedules")
