"""Redelivering, finding and losing the destination of messages, in a real browser."""

import pytest
from playwright.async_api import expect

import duly
from duly.delivery import Delivery
from tests.console.test_pages import Pigeon, message
from tests.seasons.paid import work

pytestmark = pytest.mark.asyncio(loop_scope="session")

LONG = "w" * 100
PHONE = {"width": 375, "height": 667}


@pytest.fixture
def delivery(app):
    return Delivery(app, [Pigeon])


async def test_failed_messages_are_found_redelivered_once_and_marked(
    app, delivery, page, follow, confirm
):
    lost = Pigeon(lost=True)
    first = await delivery.submit(message(0, lost, reference="order/17"), caller="shop")
    await delivery.submit_many([message(0, lost, tag="a")] * 2 + [message(0, lost, tag="b")])
    await work(app)

    await page.goto("/console/messages")
    await page.get_by_label("Message ID or reference").fill(" order/17 ")
    await follow("Find", "button")
    await expect(page.locator(".toolbar code")).to_have_text(first.message_id)
    await confirm("Redeliver")
    second = await page.locator(".toolbar code").inner_text()
    await follow(first.message_id)
    await expect(page.get_by_role("button", name="Redeliver")).to_have_count(0)
    await expect(page.get_by_role("button", name="Send again")).to_have_count(0)
    await follow("See its redelivery")
    assert page.url.endswith(second)

    rows = page.locator("tbody tr")
    await page.goto("/console/messages/find?id=order/17")
    await expect(rows).to_contain_text([second, first.message_id])
    await follow("redelivered")
    assert page.url.endswith(second)
    await page.locator("#find").fill("order/17")
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    await follow(first.message_id)
    await follow("See its message")
    await expect(page.locator("#state")).to_have_text("failed")

    await page.goto("/console/messages?tag=a")
    await page.get_by_role("button", name="Redeliver all").click()
    await expect(page.locator("dialog")).to_contain_text("Send 2 failed messages with tag a again?")
    async with page.expect_navigation():
        await page.locator("dialog button").click()
    await expect(page.locator(".notice")).to_have_text("Queued 2 messages again.")
    await expect(page.get_by_role("link", name="redelivered")).to_have_count(2)
    await expect(page.get_by_role("button", name="Redeliver all")).to_have_count(0)
    assert len(await delivery.search(tag="b")) == 1


async def test_a_deleted_destination_is_counted_and_warned_of_on_any_screen(delivery, page, follow):
    acme = duly.Caller("ann", "acme", {"operator"})
    for caller in (None, acme):
        await delivery.destinations.put(LONG, Pigeon(), events=[LONG], caller=caller)
        waiting = {"delay_seconds": 3600, "payload": 1, "destination": LONG}
        await delivery.submit_many([waiting] * (1 if caller else 2), caller=caller)

    await page.goto("/console/destinations")
    delete = page.get_by_role("button", name="Delete").first
    await expect(delete).to_be_in_viewport(ratio=1)
    await page.set_viewport_size(PHONE)
    await expect(delete).to_be_in_viewport(ratio=1)
    await delete.click()
    await expect(page.locator("dialog")).to_contain_text("2 messages wait for it")
    async with page.expect_navigation():
        await page.locator("dialog button").click()
    await expect(page.locator(".notice")).to_contain_text("2 messages wait for it")

    await page.goto("/console/messages")
    rows = page.locator("tbody tr")
    await expect(rows.first).to_be_in_viewport(ratio=1)
    await expect(rows.filter(has_text="destination deleted")).to_have_count(2)
    await follow((await delivery.search())[-1].message_id)
    await expect(page.locator("#warning")).to_contain_text("will fail when it falls due")
    assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    await delivery.destinations.put(LONG, Pigeon())
    await expect(page.locator("#warning")).to_have_count(0)
