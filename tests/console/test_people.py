"""Auditors, tenants, links from elsewhere and consoles side by side."""

import asyncio
import contextlib
import re

import httpx
import pytest
from playwright.async_api import expect
from pydantic import BaseModel

import duly
import duly.web
from duly import audit
from duly.access import tokens
from duly.delivery import Delivery
from duly.model.caller import ROLES
from duly.seasons import Seasons
from duly.web import server
from duly.web.console.menu import SECTIONS
from duly.web.core.pages import Action

pytestmark = pytest.mark.asyncio(loop_scope="session")


class Job(BaseModel):
    pass


@pytest.fixture
def job(app):
    @app.operation("job")
    async def job(value: Job) -> None:
        pass

    return job


async def token(app, role, tenant=None):
    roles = ROLES if role == "all" else {role}
    return (await tokens.create(app, duly.Caller("aino", tenant, roles)))[1]


async def client_of(app, role, tenant=None):
    headers = {
        "Authorization": f"Bearer {await token(app, role, tenant)}",
        "Origin": "http://a.test",
    }
    transport = httpx.ASGITransport(duly.web.asgi(app))
    return httpx.AsyncClient(transport=transport, base_url="http://a.test", headers=headers)


@contextlib.asynccontextmanager
async def serving(app):
    sock, stop = server.bind("127.0.0.1", 0), asyncio.Event()
    address = f"http://127.0.0.1:{sock.getsockname()[1]}/console"
    task = asyncio.create_task(server.serve(app, sock, stop, 1))
    try:
        yield address
    finally:
        stop.set()
        await task


async def sign_in(tab, console, text):
    await tab.goto(console)
    await tab.locator("[name=token]").fill(text)
    async with tab.expect_navigation():
        await tab.get_by_role("button", name="Sign in").click()


async def test_an_auditor_changes_nothing_but_holds(app, job):
    Delivery(app), Seasons(app)
    handle = await job.defer(Job())
    async with await client_of(app, "all") as everyone:
        paths = (await everyone.get("/openapi.json")).json()["paths"]
    asked = [(method, path) for path in paths for method in paths[path] if method != "get"]
    parts = [part for section in SECTIONS for part in section.parts]
    asked += [("post", f"/console{it.path}") for it in parts if isinstance(it, Action)]
    asked += [("get", "/console/messages/{id}/payload")]
    let_in = set()
    async with await client_of(app, "auditor") as client:
        for method, path in asked:
            address = re.sub(r"\{.*?\}", handle.id, path)
            answer = await client.request(method, address, data={"confirmed": "yes"})
            if answer.status_code != 403:
                let_in.add(path)
    assert {path for path in let_in if not path.startswith("/operations/")} == {
        "/api/v1/operations/{id}/holds",
        "/api/v1/operations/{id}/holds/{hold_id}",
        "/api/v1/seasons/{season}/verify",  # these two only compare
        "/api/v1/seasons/{season}/reconcile",
        "/console/holds/{id}/place",
        "/console/holds/{id}/release/{hold_id}",
    }
    assert (await handle.status()).state == "accepted"  # a client's routes reach only its own


@pytest.mark.parametrize("tenant", [None, "red"])
@pytest.mark.parametrize("role", ["auditor", "operator"])
async def test_every_link_and_button_is_open_to_who_sees_it(app, job, role, tenant):
    Delivery(app), Seasons(app)
    await job.defer(Job(), caller=duly.Caller("c", "red"))
    left, seen, buttons = ["/console"], {"/console"}, set()
    async with await client_of(app, role, tenant) as client:
        while left:
            answer = await client.get(left.pop())
            assert answer.status_code == 200, answer.url
            links = set(re.findall(r'<a [^>]*href="(/console[^"#&]*)"', answer.text))
            left += links - seen
            seen |= links
            buttons |= set(re.findall(r'method="post" action="/console/([^/"]+)', answer.text))
    assert ("/console/audit" in seen) == (role == "auditor")
    assert ("/console/cluster" in seen) == ("/console/seasons" in seen) == (tenant is None)
    assert buttons == {"holds"} if role == "auditor" else buttons > {"holds", "operations"}


async def test_holds_over_http_keep_to_the_tenant(app, job):
    red, blue = duly.Caller("c", "red"), duly.Caller("c", "blue")
    first, other, last = [await job.defer(Job(), caller=it) for it in (red, blue, red)]
    theirs = await audit.place_hold(app, other.id, "theirs")
    async with await client_of(app, "auditor", "red") as client:

        async def place(handle, reason):
            return await client.post(
                f"/api/v1/operations/{handle.id}/holds", json={"reason": reason}
            )

        made = [(await place(*it)).json() for it in ((first, "a"), (first, "b"), (last, "c"))]
        page = (await client.get("/api/v1/holds?limit=1")).json()
        rest = (await client.get(f"/api/v1/holds?cursor={page['next_cursor']}")).json()
        assert (page["holds"], rest) == (made[:2], {"holds": made[2:], "next_cursor": None})
        assert (await place(other, "mine")).status_code == 404
        assert (
            await client.delete(f"/api/v1/operations/{other.id}/holds/{theirs.id}")
        ).status_code == 404
        for released in (True, False):
            answer = await client.delete(
                f"/api/v1/operations/{first.id}/holds/{made[0]['hold_id']}"
            )
            assert answer.json() == {"released": released}
    assert [it.reason for it in await audit.list_holds(app)] == ["b", "theirs", "c"]


async def test_an_auditor_on_a_phone_holds_beside_another_and_reads_the_log(app, job, browser):
    handle = await job.defer(Job())
    await audit.place_hold(app, handle.id, "The tax office asks about this order " * 4, caller="bo")
    async with (
        serving(app) as console,
        await browser.new_page(viewport={"width": 375, "height": 700}) as tab,
    ):
        await sign_in(tab, console, await token(app, "auditor"))
        await tab.goto(f"{console}/operations/{handle.id}")
        await expect(tab.locator("#content button")).to_have_text(["Hold", "Release hold"])
        await tab.get_by_role("button", name="Hold", exact=True).click()
        await tab.locator("dialog [name=reason]").fill("Case 7")
        async with tab.expect_navigation():
            await tab.locator("dialog button").click()

        await tab.goto(f"{console}/holds")
        await expect(tab.locator(".reason")).to_contain_text(["tax office", "Case 7"])
        release = tab.get_by_role("button", name="Release hold")
        reason, button = (
            await tab.locator(".reason").first.bounding_box(),
            await release.first.bounding_box(),
        )
        assert reason["y"] + reason["height"] <= button["y"]
        assert reason["x"] + reason["width"] <= 375
        await release.last.click()
        async with tab.expect_navigation():
            await tab.locator("dialog button").click()
        await expect(tab.locator(".notice")).to_contain_text("still under 1 other hold")
        await expect(tab.locator(".reason")).to_contain_text(["tax office"])

        await tab.goto(f"{console}/audit?operation={handle.id}")
        await expect(tab.locator(".entries b")).to_have_text(
            ["hold.released", "hold.placed", "hold.placed"]
        )


async def test_two_consoles_and_a_link_from_another_site(app, job, browser, tmp_path):
    handle = await job.defer(Job())
    async with (
        duly.App(f"sqlite:///{tmp_path}/other.db") as other,
        serving(app) as one,
        serving(other) as two,
        await browser.new_page() as tab,
    ):
        await sign_in(tab, one, await token(app, "operator"))
        await sign_in(tab, two, await token(other, "operator"))
        address = f"{one}/operations/{handle.id}"
        ticket = (
            f'<a href="{address}">Look</a><form method="post" action="{address}/cancel">'
            '<button name="confirmed" value="yes">Forge</button></form>'
        )
        elsewhere = two.replace("127.0.0.1", "localhost") + "/ticket"
        await tab.route(elsewhere, lambda to: to.fulfill(body=ticket, content_type="text/html"))
        for press, heading in (("Look", "#state"), ("Forge", "text=did not come from a page")):
            await tab.goto(elsewhere)
            await tab.get_by_text(press).click()
            await expect(tab.locator(heading)).to_be_visible()
        assert (await handle.status()).state == "accepted"

        await tab.goto(two)
        async with tab.expect_navigation():
            await tab.get_by_role("button", name="Sign out").click()
        for console, signed_in in ((one, True), (two, False)):
            await tab.goto(console)
            assert ("sign-in" not in tab.url) == signed_in
