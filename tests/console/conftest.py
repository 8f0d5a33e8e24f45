"""A real server, and real Chromium on its console.

These tests share one browser, and so one event loop: each file sets `pytestmark`, and each
async fixture names that loop. Every test has its own store, server and browser context.
"""

import asyncio

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

import duly
from duly.web import server
from tests.support.chromium import launch_chromium

expect.set_options(timeout=30_000)


@pytest.fixture
def backend(sqlite_backend):
    """One store is enough in a browser; test_stores.py draws every page on each."""
    return sqlite_backend


@pytest_asyncio.fixture(loop_scope="session")
async def app(store_url):
    app = duly.App(store_url)
    yield app
    await app.close()


@pytest_asyncio.fixture(loop_scope="session")
async def site(app):
    """The address of a server without a worker, under `--no-auth`."""
    sock, stop = server.bind("127.0.0.1", 0), asyncio.Event()
    address = f"http://127.0.0.1:{sock.getsockname()[1]}"
    task = asyncio.create_task(server.serve(app, sock, stop, 1, no_auth=True))
    yield address
    stop.set()
    await task


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    async with async_playwright() as playwright:
        launched = await launch_chromium(playwright)
        yield launched
        await launched.close()


@pytest.fixture
def complaints():
    """What the browser has reported. A test that expects a refusal clears it."""
    return []


@pytest_asyncio.fixture(loop_scope="session")
async def page(site, browser, complaints):
    """A tab whose addresses are relative to the server. Any error in it fails the test."""
    size = {"width": 1280, "height": 800}
    tab = await browser.new_page(base_url=site, viewport=size, ignore_https_errors=True)
    tab.on("console", lambda said: said.type == "error" and complaints.append(said.text))
    tab.on("pageerror", lambda error: complaints.append(str(error)))
    tab.on("request", lambda to: to.url.startswith(site) or complaints.append(to.url))
    yield tab
    await tab.close()
    assert complaints == []


@pytest.fixture
def follow(page):
    """Press a link or a button, and wait until the page that it leads to has loaded."""

    async def follow(name, role="link"):
        async with page.expect_navigation():
            await page.get_by_role(role, name=name).click()

    return follow


@pytest.fixture
def confirm(page):
    """Press a button, fill in what its dialog asks for, and agree."""

    async def confirm(button, **inputs):
        asking = page.get_by_role("button", name=button, exact=True).first
        await asking.wait_for()
        await page.wait_for_load_state()  # a button is drawn before the page's script has run
        await asking.click()
        for name, text in inputs.items():
            await page.locator(f"dialog [name={name}]").fill(text)
        async with page.expect_navigation():
            await page.locator("dialog button").click()

    return confirm
