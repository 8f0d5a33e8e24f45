"""Finding and repairing operations, in a browser."""

from types import SimpleNamespace
from typing import Annotated

import pytest
from playwright.async_api import expect
from pydantic import BaseModel

import duly
from duly.access import tokens
from duly.audit import list_holds
from duly.audit.journal import read_audit_log
from duly.cluster import Cluster
from duly.engine.app import runtime_of
from duly.model.caller import LOCAL
from tests.engine.kit import Job, drain, raiser
from tests.store.driver import claim
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

HOSTILE = "</pre></td>\"'><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}{id}"


class Invoice(BaseModel):
    customer: str = "acme"
    card: Annotated[str, duly.Sensitive("mask")] = "4242424242424242"


@pytest.fixture
def bank(app):
    bank = SimpleNamespace(error=ConnectionError("the bank is closed"))

    @app.operation("invoice.issue", retry=duly.Retry(attempts=2, delay=0))
    async def issue(invoice: Invoice) -> Invoice:
        if bank.error:
            raise bank.error
        return invoice

    async def dead(count=1, value=None, **options):
        handles = [await issue.defer(value or Invoice(), **options) for _ in range(count)]
        async with app.worker():
            for handle in handles:
                assert (await handle.status(wait=60)).state == "dead_lettered"
        return handles

    bank.issue, bank.dead = issue, dead
    return bank


async def recorded(app):
    entries, _ = await read_audit_log(runtime_of(app), LOCAL, None, 100, None)
    return [(entry.action, entry.actor) for entry in entries if entry.operation_id]


async def test_dead_letter_is_found_read_replayed_and_seen_to_complete(app, bank, page, confirm):
    [letter] = await bank.dead()
    await page.goto("/console")
    await expect(page.locator(".alerts")).to_contain_text("1 dead letter of invoice.issue")
    await page.get_by_role("link", name="Dead letters", exact=True).click()
    await page.get_by_role("link", name="ConnectionError: the bank is closed").click()
    await expect(page.locator("#traceback")).to_contain_text("raise bank.error")
    await expect(page.locator(".timeline")).to_contain_text("Attempt 2 failed")
    assert "acme" in await page.content()
    assert Invoice().card not in await page.content()

    bank.error = None
    await confirm("Replay")
    await expect(page.locator("#state")).to_have_text("accepted")
    async with app.worker():
        await expect(page.locator("#state")).to_have_text("completed")
    await expect(page.locator(".chain .badge")).to_have_text(["dead lettered", "completed"])
    await expect(page.get_by_role("link", name=letter.id)).to_be_visible()
    assert Invoice().card not in await page.content()
    assert await recorded(app) == [("operation.replayed", "local")]

    await confirm("Run again")
    await expect(page.locator("#state")).to_have_text("accepted")


async def test_overview_replays_a_cause_and_says_when_no_worker_serves_it(app, bank, page, confirm):
    await bank.dead(3)
    bank.error = None
    await page.goto("/console")
    await expect(page.get_by_role("img", name="Failures in the last hour: 6")).to_be_visible()
    await confirm("Replay all")
    await expect(page.get_by_role("status")).to_have_text(
        "Replayed 3 dead letters of invoice.issue."
    )
    await expect(page.locator(".alerts")).to_contain_text("No worker serves invoice.issue")
    async with app.worker() as worker, Cluster(app).node(worker):
        await expect(page.locator(".alerts")).to_have_text("Nothing is stuck.")
    assert await recorded(app) == [("operation.replayed", "local")] * 3


async def test_overview_says_that_the_only_worker_died_during_an_attempt(app, backend, bank, page):
    await bank.issue.defer(Invoice())
    await claim((await runtime_of(app).store()), served=["invoice.issue"])
    await page.goto("/console")
    await expect(page.locator(".alerts")).to_have_text("Nothing is stuck.")
    await backend.advance(7200)
    await page.reload()
    await expect(page.locator(".alerts")).to_contain_text("No worker serves invoice.issue")


async def test_overview_suspects_old_workers_if_none_of_a_late_type_runs(
    app, backend, store_url, bank, page
):
    await bank.issue.defer(Invoice())
    await backend.advance(120)
    old = duly.App(store_url)
    raiser(old, OSError())
    async with old, old.worker() as worker, Cluster(old).node(worker):
        await page.goto("/console")
        await expect(page.locator(".alerts")).to_contain_text("workers declare this type")


async def test_a_phone_shows_a_rows_button_and_a_long_types_depth(app, bank, page):
    @app.operation("ledger.export_the_monthly_statement_to_the_warehouse")
    def export(value: Job) -> None: ...

    await bank.dead()
    await page.set_viewport_size({"width": 375, "height": 2000})
    await page.goto("/console")
    await expect(page.locator("[data-label=Queued]").first).to_be_in_viewport(ratio=1)
    await page.get_by_role("link", name="Show", exact=True).click()
    await expect(page.get_by_role("button", name="Replay", exact=True)).to_be_in_viewport(ratio=1)


async def test_overview_names_what_is_retrying_and_tells_exceptions_apart(app, bank, page):
    await bank.dead(2)
    bank.error = KeyError("vat")
    await bank.dead()
    await raiser(app, OSError("no route"), retry=duly.Retry(delay=3600)).defer(Job())
    await drain(app)
    await page.goto("/console")
    for words in ("raise is failing", "OSError: no route", "2 dead letters", "KeyError: 'vat'"):
        await expect(page.locator(".alerts")).to_contain_text(words)


async def test_overview_says_that_more_types_are_failing_than_it_lists(app, page):
    async def fail(value: Job) -> None:
        raise OSError("no route")

    for n in range(6):
        await app.operation(f"job{n}", retry=duly.Retry(delay=3600))(fail).defer(Job())
    await drain(app)
    await page.goto("/console")
    await page.get_by_role("link", name="More types are failing").click()
    await expect(page.locator("tbody tr")).to_have_count(6)


async def test_keyboard_finds_and_cancels_and_going_back_changes_nothing(bank, page, confirm):
    handle = await bank.issue.defer(Invoice())
    await page.goto("/console/holds")
    await page.keyboard.press("/")
    await page.keyboard.insert_text(handle.id)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    await page.get_by_role("button", name="Cancel").press("Enter")
    await expect(page.get_by_role("link", name="Go back")).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog")).to_be_hidden()
    assert (await handle.status()).state == "accepted"
    await confirm("Cancel")
    await expect(page.locator("#state")).to_have_text("cancelled")


async def test_list_filters_pages_and_keeps_focus_as_it_refreshes(bank, page):
    handles = [await bank.issue.defer(Invoice()) for _ in range(52)]
    await handles[-1].cancel()
    await page.goto("/console/operations")
    await page.get_by_label("State").select_option("accepted")
    async with page.expect_navigation():
        await page.get_by_role("button", name="Filter").click()
    watched = page.get_by_role("link", name=handles[40].id)
    await watched.focus()
    newest = await bank.issue.defer(Invoice())
    await expect(page.locator("tbody a").first).to_have_text(newest.id)
    await expect(watched).to_be_focused()
    await page.get_by_role("link", name="Next page").click()
    await expect(page.locator("tbody a")).to_have_text([handles[1].id, handles[0].id])


async def test_hostile_text_stays_text_on_every_page_of_a_phone(app, bank, page, confirm):
    caller = duly.Caller(HOSTILE, HOSTILE, {"client", "operator"})
    bank.error = RuntimeError(HOSTILE)
    [letter] = await bank.dead(value=Invoice(customer=HOSTILE), caller=caller)
    _, token = await tokens.create(app, caller)
    await page.set_viewport_size({"width": 375, "height": 700})
    await page.goto(f"/console/operations/{letter.id}")
    await page.get_by_label("Token").fill(token)
    await page.get_by_role("button", name="Sign in").click()
    await confirm("Hold", reason=HOSTILE)
    for path in (
        "",
        "/operations",
        f"/operations/{letter.id}",
        "/dead-letters",
        "/dead-letters/cause?type=invoice.issue&code=attempt.exception:RuntimeError",
        f"/dead-letters/cause?type={HOSTILE}&code={HOSTILE}",
        "/holds",
    ):
        await page.goto(f"/console{path}")
        assert HOSTILE in await page.locator("main").text_content(), path
        assert await page.locator("body script, img[onerror]").count() == 0, path
        assert await page.evaluate("document.documentElement.scrollWidth") == 375, path
    await confirm("Release hold")
    assert await list_holds(app) == []
    assert [actor for _, actor in await recorded(app)] == [HOSTILE] * 2


async def test_sign_in_hides_its_cookie_from_scripts_and_revocation_ends_it(app, page, complaints):
    token, text = await tokens.create(app, duly.Caller("ana", roles={"operator"}))
    await page.goto("/console/operations?state=failed")
    await page.get_by_label("Token").fill("duly_wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("The token is wrong")
    assert "403" in (await until(lambda: complaints, "the browser's complaint")).pop()
    await page.get_by_label("Token").fill(text)
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("State")).to_have_value("failed")
    [cookie] = await page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], cookie["path"]) == (True, "Lax", "/console")
    await tokens.revoke(app, token.id)
    await expect(page.get_by_role("heading")).to_have_text("Sign in")


async def test_form_on_another_page_cannot_act(bank, site, page, complaints):
    handle = await bank.issue.defer(Invoice())
    await page.set_content(
        f'<form method="post" action="{site}/console/operations/{handle.id}/cancel">'
        '<button name="confirmed" value="yes">Win a prize</button></form>'
    )
    await page.get_by_role("button").click()
    await expect(page.get_by_role("alert")).to_contain_text("did not come from a page of the")
    assert "403" in (await until(lambda: complaints, "the browser's complaint")).pop()
    assert (await handle.status()).state == "accepted"
