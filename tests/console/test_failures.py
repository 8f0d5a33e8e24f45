"""What the console says of failures, in a browser."""

import pytest
from playwright.async_api import expect

import duly
from tests.engine.kit import Job, drain, raiser
from tests.engine.test_failures import fail
from tests.support.sizes import size

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_each_way_to_fail_needs_attention_by_its_cause(app, page, confirm, follow):
    @app.operation("pay", retry=duly.Retry(on=ConnectionError))
    async def pay(value: Job) -> None:
        if value.n == 0:
            raise duly.Fail("card.declined")
        raise OSError(f"API key {value.n} expired" if value.n > 1 else "TLS handshake failed")

    await pay.defer_many([Job(n=n) for n in range(5)])
    await drain(app)
    with pytest.raises(duly.Failed):
        await pay.run(Job(n=700))
    await page.goto("/console")
    alerts = page.locator(".alerts li")
    await expect(alerts).to_have_count(3)
    await expect(alerts.first).to_contain_text("4 failed operations of pay")
    for words in ("API key 700 expired", "TLS handshake failed", "card.declined"):
        await expect(page.locator(".alerts")).to_contain_text(words)
    async with page.expect_navigation():
        await alerts.first.get_by_role("link", name="Show").click()
    await expect(page.locator("tbody tr")).to_have_count(4)
    await confirm("Dismiss all", reason="paid by hand")
    await expect(page.get_by_role("status")).to_have_text("Dismissed 4 failed operations of pay.")
    await page.goto("/console")
    await follow("TLS handshake failed")
    await confirm("Run again")
    assert [it.error.code for it in await app.failures()] == ["card.declined"]


async def test_letters_count_until_they_are_replayed_or_dismissed(app, page, confirm, follow):
    await fail(app, "the bank is closed", 2, type="old")
    await fail(app, "a bad deploy", size(3, drill=10_500), type="old", queue="mended")
    for replay in await app.replay_all(queue="mended"):
        await replay.cancel()
    await page.goto("/console")
    await expect(page.locator(".alerts li")).to_contain_text(["2 dead letters of old"])
    await expect(page.locator(".alerts li")).to_have_count(1)
    await follow("the bank is closed")
    await confirm("Dismiss", reason="refunded")
    await expect(page.locator(".facts")).to_contain_text("refunded (local)")

    await page.goto("/console/dead-letters")
    await follow("the bank is closed")
    letter = page.url
    await confirm("Replay")
    replay = page.url
    await page.goto(letter)
    await expect(page.locator(".toolbar button")).to_have_text(["Hold"])
    await follow("Show its replay")
    assert page.url == replay
    await page.goto("/console/operations?state=dead_lettered&queue=default")
    if size(False, drill=True):  # one page looks through only 10,000 of the other queue
        await follow("Next page")
    await expect(page.locator("tbody .badge")).to_have_text(
        ["dead lettered", "dismissed", "dead lettered", "replayed"]
    )
    await follow("replayed")
    assert page.url == replay


async def test_paused_work_is_not_called_ready(app, page):
    await raiser(app, OSError()).defer(Job())
    await app.pause("raise")
    await page.goto("/console")
    await expect(page.locator(".alerts")).to_contain_text("raise is paused · 1 kept waiting")
