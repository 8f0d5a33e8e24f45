"""Watching and steering a workflow, in a browser."""

import pytest
from playwright.async_api import expect

import duly
from tests.console.test_repairing import HOSTILE
from tests.workflows.shop import DAY, Order, Shipped, Shop, ending

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_an_operator_signals_replays_and_cancels_a_workflow(
    app, backend, page, follow, confirm
):
    shop = Shop(app, backend)

    @shop.workflow()
    async def flow(order: Order, flow: duly.Flow) -> None:
        flow.undo(shop.other.run, "refund")
        await shop.do.run("charge")
        await flow.receive(Shipped, timeout=DAY)
        await flow.map(shop.do.run, [str(n) for n in range(30)])
        await flow.sleep(DAY)

    shop.faults["25"] = RuntimeError(HOSTILE)
    run, other = await shop.start(flow), await shop.start(flow)
    await page.goto("/console")
    await expect(page.get_by_text("Nothing is stuck")).to_be_visible()
    await page.goto(await page.locator("td a[href*=waiting]").get_attribute("href"))
    await follow(run.id)
    await expect(page.locator("#waits")).to_contain_text("Waits for the signal shipped, until")
    await confirm("Signal shipped", value='{"carrier": "ups"}')
    await expect(page.locator("#signals")).to_contain_text('"carrier": "ups"')

    await shop.drain()
    await page.goto("/console")
    await expect(page.locator(".alerts li")).to_contain_text(["1 failed workflow of flow"])
    await page.goto(await page.locator(".alerts p a").get_attribute("href"))
    await expect(page.locator("#steps summary")).to_contain_text("1 dead lettered 29 completed")
    await expect(page.locator("#steps > li").last).to_contain_text("undo other")
    failure = page.locator("#steps details[open] li").first
    await expect(failure).to_contain_text(HOSTILE)
    await page.set_viewport_size({"width": 360, "height": 800})
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    async with page.expect_navigation():
        await failure.get_by_role("link").click()
    await expect(page.locator(".toolbar button")).to_have_text(["Hold"])
    await follow("Show its workflow")

    shop.faults.clear()
    await confirm("Replay")
    replay = app.handle(page.url.rpartition("/")[2])
    await shop.drain()
    await page.reload()
    await expect(page.locator("#waits")).to_contain_text("Sleeps until")
    shop.calls.clear()
    await confirm("Force cancel")
    await page.goto(f"/console/operations/{other.id}")
    await confirm("Cancel")
    await expect(page.locator(".notice")).to_contain_text("after its undos")
    await shop.drain()
    assert [(await ending(it))[0] for it in (replay, other)] == ["cancelled"] * 2
    assert shop.calls == ["refund"]
