"""What every action and filter shares: one act for a double click, progress, and kept text."""

import asyncio
import json
import re
from html import unescape

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.async_api import expect

import duly
from duly.access import tokens
from duly.audit import list_holds, place_hold
from duly.delivery import Delivery
from duly.engine.app import runtime_of
from duly.engine.commands.bulk import Bulk
from duly.web import asgi
from duly.web.console import acting, receipts
from duly.web.console.forms import tidy
from duly.web.core.pages import Form, Input
from tests.engine.kit import Job, drain, raiser

in_browser = pytest.mark.asyncio(loop_scope="session")


@pytest.fixture
def job(app):
    return raiser(app, duly.Fail("card.declined"))


@pytest.fixture
def gate(monkeypatch):
    """Keeps a bulk cancel from ending after it has done its work."""
    opened, cancel = asyncio.Event(), Bulk.cancel

    async def slowly(bulk):
        await cancel(bulk)
        if bulk.confirm:
            await opened.wait()

    monkeypatch.setattr(Bulk, "cancel", slowly)
    monkeypatch.setattr(acting, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(receipts, "_REPORT_SECONDS", 0.05)
    return opened


async def node(app, name="ana"):
    _, token = await tokens.create(app, duly.Caller(name, roles={"operator"}))
    headers = {"Authorization": f"Bearer {token}", "Sec-Fetch-Site": "same-origin"}
    transport = httpx.ASGITransport(asgi(app))
    return httpx.AsyncClient(
        transport=transport, base_url="http://duly/console", headers=headers, follow_redirects=True
    )


async def asked(client, path, **fields):
    """The hidden fields of an action's question."""
    page = (await client.post(path, data=fields)).text
    found = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page)
    return {name: unescape(text) for name, text in found}


def only_refusals(complaints):
    complaints[:] = [each for each in complaints if not re.search("status of 4", each)]


async def test_a_form_sent_to_two_nodes_at_once_acts_once(any_store):
    async with duly.App(any_store) as one, duly.App(any_store) as two:
        job = raiser(one, OSError())
        await job.defer_many([Job()] * 3)
        nodes = [await node(one), await node(two)]
        form = await asked(nodes[0], "/operations/cancel", type=job.name)
        sent = (
            each.post("/operations/cancel", data=form, follow_redirects=False) for each in nodes
        )
        for each, answer in zip(nodes, await asyncio.gather(*sent), strict=True):
            while "Cancelled" not in answer.text:
                answer = await each.get(
                    answer.next_request.url if answer.next_request else answer.url
                )
            assert "Cancelled 3 operations." in answer.text
        late = await nodes[1].post("/operations/cancel", data=form)
        assert "Cancelled 3 operations." in late.text


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def any_store(request):
    return request.getfixturevalue(f"{request.param}_backend").url


async def test_a_secret_is_made_once_and_is_in_no_receipt(store_url, monkeypatch):
    monkeypatch.setattr(receipts, "SECRET_SECONDS", 3600)
    async with duly.App(store_url) as one, duly.App(store_url) as two:
        Delivery(one), Delivery(two)
        here, there = await node(one), await node(two)
        form = await asked(here, "/destinations/add", whom="all")
        form |= {"name": "shop", "url": "ftp://shop.test", "events": "*"}
        refused = await here.post("/destinations/add", data=form)
        assert 'name="url" required aria-invalid="true"' in refused.text
        form["url"] = "\u200bhttps://shop.test/\u00a0"
        first, second, far = [
            (await each.post("/destinations/add", data=form)).text for each in (here, here, there)
        ]
        secret = re.search("whsec_[^<]+", first)[0]
        assert secret in second
        assert ("Added shop. Its secret went to your first" in far, secret in far) == (True, False)
        stored = await (await runtime_of(one).store()).documents(receipts.KIND)
        assert (len(stored), "whsec_" in str(stored)) == (2, False)


async def test_an_old_question_is_asked_again_and_old_receipts_go(store_url, monkeypatch):
    async with duly.App(store_url) as app:
        client, handle = await node(app), await raiser(app, OSError()).defer(Job())
        path, now = f"/holds/{handle.id}/place", receipts.time.time()
        form = await asked(client, path) | {"reason": "a dispute"}
        await client.post(path, data=form)
        with monkeypatch.context() as later:
            later.setattr(receipts.time, "time", lambda: now + 3 * receipts.KEY_SECONDS)
            again = (await client.post(path, data=form)).text
            assert ("too long ago" in again, 'value="a dispute"' in again) == (True, True)
            await client.post(path, data=await asked(client, path) | {"reason": "another"})
        assert len(await (await runtime_of(app).store()).documents(receipts.KIND)) == 1


async def test_progress_is_private_and_admits_a_silent_node(store_url, gate, monkeypatch):
    async with duly.App(store_url) as one, duly.App(store_url) as two:
        job, client = raiser(one, OSError()), await node(one)
        form = await asked(client, "/operations/cancel", type=job.name)
        address = (await client.post("/operations/cancel", data=form)).url
        assert (await (await node(two, "bo")).get(address)).status_code == 404
        with monkeypatch.context() as later:
            later.setattr(receipts, "SILENCE_SECONDS", -1)
            assert "some or all of it may be done" in (await (await node(two)).get(address)).text
        gate.set()
        while "Cancelled 0" not in (await client.get(address)).text:
            pass


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.dictionaries(st.text(), st.text()), st.sampled_from("\u00a0\t\u200b\u3000"))
def test_pasted_space_around_json_changes_no_value(value, space):
    pasted = Form(value=space + json.dumps(value, indent=space, ensure_ascii=False))
    assert json.loads(tidy(pasted, [Input("value", "", json=True)])["value"]) == value


@in_browser
async def test_a_double_click_sends_once_and_a_long_action_shows_progress(job, page, gate):
    await job.defer_many([Job()] * 3)
    await page.goto(f"/console/operations?type={job.name}")
    await page.get_by_role("button", name="Cancel all").click()
    button = page.locator("dialog button")
    press_twice = """it => {
        const stopped = [];
        addEventListener("submit", (event) => stopped.push(event.defaultPrevented));
        it.click(), it.click();
        return [stopped, it.textContent];
    }"""
    assert await button.evaluate(press_twice) == [[False, True], "Working…"]
    await expect(page.get_by_role("status")).to_have_text("3 of 3 done so far.")
    gate.set()
    await expect(page.get_by_role("status")).to_have_text("Cancelled 3 operations.")


@in_browser
async def test_a_mistake_stands_beside_its_field_and_the_text_stays(
    app, job, page, confirm, complaints
):
    handle, wrong = await job.defer(Job()), page.locator("[aria-invalid]")
    await page.goto("/console/operations?type=order+17&tag=a%3Db&queue=%C2%A0default%09")
    await expect(wrong).to_have_value("order 17")
    await expect(wrong).to_have_accessible_description(re.compile("type", re.IGNORECASE))
    await expect(page.get_by_label("Tag", exact=True)).to_have_value("a=b")
    await expect(page.locator(f"#types option[value='{job.name}']")).to_be_attached()
    await page.goto("/console/operations/find?id=nothing")
    await expect(wrong).to_have_value("nothing")

    await page.goto("/console/types")
    await confirm("Pause", reason="an outage", minutes="-1")
    await expect(wrong).to_have_value("-1")
    await expect(page.get_by_label("Reason")).to_have_value("an outage")

    await page.goto(f"/console/operations/{handle.id}")
    await confirm("Hold", reason=" case\t17,\u00a0legal\u200b ")
    assert [each.reason for each in await list_holds(app)] == ["case 17, legal"]

    await page.get_by_role("button", name="Cancel").click()
    await page.locator("dialog button").wait_for()
    await drain(app)
    await page.locator("dialog button").click()
    await expect(page.locator("#confirm [role=alert]")).to_contain_text("too late")
    await expect(page.locator("#confirm button")).to_have_count(0)
    await page.wait_for_load_state()
    only_refusals(complaints)


@in_browser
async def test_an_ended_session_keeps_the_form_without_javascript(app, job, site, browser):
    handle = await job.defer(Job())
    _, token = await tokens.create(app, duly.Caller("ana", roles={"operator"}))
    context = await browser.new_context(base_url=site, java_script_enabled=False)

    async def sign_in(tab):
        await tab.get_by_label("Token").fill(token)
        await tab.keyboard.press("Enter")
        await expect(tab.get_by_role("button", name="Sign out")).to_be_visible()

    tab = await context.new_page()
    await tab.goto(f"/console/operations/{handle.id}")
    await sign_in(tab)
    await tab.get_by_role("button", name="Hold").click()
    await tab.get_by_label("Reason").fill("a long story")
    await context.clear_cookies()
    await tab.keyboard.press("Enter")
    async with context.expect_page() as opened:
        await tab.get_by_role("link", name="Sign in again").click()
    await sign_in(await opened.value)
    await tab.get_by_label("Reason").press("Enter")
    await expect(tab.get_by_role("status")).to_contain_text("Held")
    assert [each.reason for each in await list_holds(app)] == ["a long story"]
    await context.close()


@pytest.mark.parametrize("stuck", ["documents", "write_document", "place_hold"])
async def test_an_action_on_a_frozen_store_keeps_its_text_and_is_done_once(
    store_url, monkeypatch, stuck
):
    async with duly.App(store_url) as app:
        client, handle = await node(app), await raiser(app, OSError()).defer(Job())
        path, store = f"/holds/{handle.id}/place", type(await runtime_of(app).store())
        form, thaw = await asked(client, path) | {"reason": "a dispute"}, asyncio.Event()

        def freeze(patch, name):
            call = getattr(store, name)

            async def frozen(*given, **named):
                patch.setattr("duly.web.console.deadline.PAGE_SECONDS", 0)
                if name == "place_hold":
                    freeze(patch, "documents")
                await thaw.wait()
                return await call(*given, **named)

            patch.setattr(store, name, frozen)

        with monkeypatch.context() as patch:
            patch.setattr(acting, "PATIENCE_SECONDS", 0)
            patch.setattr("duly.web.console.deadline.PAGE_SECONDS", 0.2)
            freeze(patch, stuck)
            refused = await client.post(path, data=form)
        thaw.set()
        assert refused.status_code == 503
        for kept in ("may or may not be done", 'value="a dispute"', form["once"]):
            assert kept in refused.text
        assert (await client.post(path, data=form)).status_code == 200
        assert len(await list_holds(app)) == 1


async def test_releasing_a_hold_asks_with_whose_it_is_and_why(store_url):
    async with duly.App(store_url) as app:
        client, handle = await node(app), await raiser(app, OSError()).defer(Job())
        own = await place_hold(app, handle.id, "a dispute", caller="ana")
        other = await place_hold(app, handle.id, "a {tax} audit", caller="bob")
        path = f"/holds/{handle.id}/release/{other.id}"
        assert "the hold of bob (a {tax} audit)" in (await client.post(path)).text
        await client.post(path, data=await asked(client, path))
        assert await list_holds(app) == [own]
        assert "released already" in (await client.post(path)).text
