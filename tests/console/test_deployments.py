"""An operator's main flows, in a real browser, in each way that the console is deployed."""

import asyncio
import contextlib

import pytest
import pytest_asyncio
from fastapi import FastAPI
from playwright.async_api import expect

import duly
from duly.access import tokens
from duly.audit import Journal
from duly.web import asgi, server
from tests.engine.kit import Job, raiser
from tests.seasons.paid import work
from tests.support.nginx import PROGRAM, Nginx

pytestmark = pytest.mark.asyncio(loop_scope="session")

ADA = duly.Caller("ada", roles={"operator"})
STORES = {"two nodes": "postgres", "direct": "redis", "mounted": "sqlite", "https": "sqlite"}


@pytest.fixture(params=STORES, ids=lambda way: f"{way}-{STORES[way]}")
def way(request):
    return request.param


@pytest.fixture
def backend(way, request):
    return request.getfixturevalue(f"{STORES[way]}_backend")


@contextlib.asynccontextmanager
async def serving(site):
    sock, stop = server.bind("127.0.0.1", 0), asyncio.Event()
    task = asyncio.create_task(server._run(site, sock, stop, 1, tls=None))
    try:
        yield f"127.0.0.1:{sock.getsockname()[1]}"
    finally:
        stop.set()
        await task


@pytest_asyncio.fixture(loop_scope="session")
async def site(way, app, store_url):
    """The address under which the console lies."""
    if way == "mounted":
        app.authenticate = lambda request: ADA if request.cookies.get("staff") == "ada" else None
        shop = FastAPI()
        shop.mount("/back/office", asgi(app))
        async with serving(shop) as address:
            yield f"http://{address}/back/office"
        return
    async with serving(asgi(app)) as address:
        if way == "direct":
            yield f"http://{address}"
        elif not PROGRAM:
            pytest.skip("nginx is not installed")
        elif way == "https":
            with Nginx(f"proxy_pass http://{address}", tls=True) as proxy:
                yield f"https://{proxy.address}"
        else:  # the nodes answer in turn, so one asks a question and the other acts on it
            async with duly.App(store_url) as other, serving(asgi(other)) as second:
                with Nginx("proxy_pass http://nodes", [address, second]) as proxy:
                    yield f"http://{proxy.address}"


async def test_an_operator_signs_in_repairs_and_signs_out(way, app, site, page, follow, confirm):
    job = raiser(app, OSError("no route"), retry=duly.Retry(attempts=1))
    letter, waiting = await job.defer(Job()), await job.defer(Job(), delay=3600)
    await work(app)
    _, token = await tokens.create(app, ADA)
    signed_out = page.get_by_role("heading", name="Sign in")

    await page.goto(f"{site}/console")
    await expect(signed_out).to_be_visible()
    if way == "mounted":
        await page.context.add_cookies([{"name": "staff", "value": "ada", "url": site}])
        await page.goto(f"{site}/console")
    else:
        await page.get_by_label("Token").fill(token)
        await follow("Sign in", "button")
        assert {it["secure"] for it in await page.context.cookies()} == {way == "https"}
    await expect(page.locator(".alerts")).to_contain_text("no route")

    await page.locator("#find").fill(waiting.id)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    await confirm("Cancel")
    await expect(page.locator("#state")).to_have_text("cancelled")
    await confirm("Hold", reason="a dispute")
    await expect(page.locator("main")).to_contain_text("a dispute")

    await page.goto(f"{site}/console/operations/{letter.id}")
    await confirm("Replay")
    await expect(page.locator(".notice")).to_contain_text("Replayed")
    [replay] = await app.search(state="accepted")
    assert page.url == f"{site}/console/operations/{replay.id}"
    done = [(it.action, it.actor) for it in await Journal(app).audit_log()]
    for action in ("operation.cancelled", "hold.placed", "operation.replayed"):
        assert done.count((action, "ada")) == 1

    cookies = await page.context.cookies()
    if way == "mounted":
        await expect(page.get_by_role("button", name="Sign out")).to_have_count(0)
        await page.context.clear_cookies()
    else:
        await follow("Sign out", "button")
        await page.context.add_cookies(cookies)  # the session has ended in the store too
    await page.goto(f"{site}/console/holds")
    await expect(signed_out).to_be_visible()
