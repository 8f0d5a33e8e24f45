"""Every page of the console answers on every store, empty and with data."""

import httpx
import pytest
import pytest_asyncio

import duly
from duly.access import tokens
from duly.audit import Journal, place_hold, purge
from duly.cluster import Cluster
from duly.delivery import Delivery
from duly.engine.app import runtime_of
from duly.seasons import Seasons
from duly.testing import FakeProvider
from duly.web import asgi
from duly.web.console.menu import SECTIONS
from duly.web.core.pages import ConsolePage
from tests.console.test_pages import Pigeon, close_season, message, operator
from tests.engine.kit import Job, doubler, raiser
from tests.seasons.paid import work
from tests.support.backends import BACKENDS
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

PAGES = {
    part.path for section in SECTIONS for part in section.parts if isinstance(part, ConsolePage)
}
SEASON = [f"/seasons/{tab}" for tab in ("progress", "standings", "payout", "reconciliation")]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


@pytest.fixture
def provider():
    return FakeProvider()


@pytest_asyncio.fixture(loop_scope="session")
async def get(app, provider):
    """Ask for a page, and note which. `id` goes into the path where that has one."""
    Delivery(app, [Pigeon])
    Seasons(app, provider=provider)
    _, token = await tokens.create(app, duly.Caller("ada", roles={"operator", "auditor"}))
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(asgi(app)), headers={"Authorization": f"Bearer {token}"}
    ) as client:

        async def get(path, says, status=200, **query):
            answer = await client.get(f"http://duly/console{path.format(**query)}", params=query)
            assert (answer.status_code, says in answer.text) == (status, True), (path, answer.text)
            get.asked.add(path)

        get.asked = set()
        yield get


async def test_every_page_answers_when_the_store_is_empty(store_url, get):
    on_redis = store_url.startswith("redis")
    await get("", "Nothing is stuck")
    await get("/operations", "No operations yet")
    await get("/dead-letters", "No dead letter waits")
    await get("/dead-letters/cause", "None is left", type="job", cause="gone")
    await get("/holds", "No holds")
    await get("/audit", "token.created")
    await get("/types", "No types to show", type="job")
    await get("/schedules", "No schedules")
    await get("/messages", "No messages yet")
    await get("/destinations", "No destinations yet")
    await get("/cluster", "No node is known")
    await get("/seasons", "needs a SQL store" if on_redis else "No seasons yet")
    for path in (
        "/operations/find",
        "/operations/{id}",
        "/messages/find",
        "/messages/{id}",
        "/messages/{id}/payload",
    ):
        await get(path, "There is no", 404, id="01900000-0000-7000-8000-000000000000")
    await get("/destinations/{name}", "There is no", 404, name="home")
    for path in SEASON:
        refusal = ("needs a SQL store", 400) if on_redis else ("There is no season", 404)
        await get(path, *refusal, season="autumn")
    assert get.asked == PAGES


async def test_the_overview_says_that_a_purge_is_behind_and_why(app, backend, get):
    await doubler(app).run(Job())
    app.retention = duly.Retention(payloads=3600)
    await get("", "Nothing is stuck")
    await backend.advance(3 * 3600)
    await get("", "Check that a worker of this app runs")
    Journal(app).observe("archive", print)
    await get("", "records that archive must read")
    await purge(app, overtake=True, confirm=True)
    await get("", "Nothing is stuck")


async def test_every_page_shows_what_the_store_holds(app, store_url, provider, get):
    delivery, seasons = runtime_of(app).features[Delivery], runtime_of(app).features[Seasons]
    job = raiser(app, OSError("no route"), retry=duly.Retry(attempts=2, delay=0))
    app.schedule(job, Job(), cron="0 0 1 1 *")
    letter = await job.defer(Job())
    await place_hold(app, letter.id, "a dispute")
    await delivery.destinations.put("home", Pigeon())
    sent = (await delivery.submit(message(0, Pigeon(lost=True), tag="rare"))).message_id
    await work(app)

    await get("/audit", "a dispute", operation=letter.id)
    for window in ("hour", "day"):
        await get("", "OSError: no route", window=window)
    await get("/operations", letter.id)
    await get("/operations", letter.id, state="dead_lettered", type=job.name)
    await get("/operations", letter.id, chain=letter.id)
    await get("/dead-letters", f"1 dead letter of {job.name}")
    await get("/dead-letters/cause", letter.id, type=job.name)
    await get("/holds", "a dispute")
    await get("/schedules", "0 0 1 1 *")
    await get("/messages", sent)
    await get("/messages", sent, state="failed", sink="pigeon", tag="rare")
    await get("/destinations", "the loft")
    await get("/destinations/{name}", "the loft", name="home")
    await get("/messages/{id}/payload", "bytes, as they are sent", id=sent)
    for tail in ("find", "{id}"):
        await get(f"/operations/{tail}", "Attempt 2 failed", id=letter.id)
        await get(f"/messages/{tail}", "a hawk", id=sent)

    async def joined():
        return (await Cluster(app).status()).partitions

    async with app.worker() as worker, Cluster(app).node(worker, name="the first node"):
        await until(joined, "the node to be given partitions")
        await get("/cluster", "the first node")
    await get("/types", "Oldest wait")
    if store_url.startswith("redis"):
        assert get.asked == PAGES - {"/seasons", *SEASON}
        return

    await close_season(seasons)
    for path, says in zip(SEASON, ("not sealed", "9,000", "Nothing is paid", "until"), strict=True):
        await get(path, says, season="autumn")
    await get("/seasons/payout", 'aria-current="page">Payout', season="autumn")
    cutoff = await seasons.seal("autumn", caller=operator("mo"))
    await seasons.approve("autumn", cutoff.id, caller=operator("jo"))
    provider.refuse()
    await seasons.pay("autumn", confirm=True)
    await work(app)
    await get("/seasons", "final")
    for path, says in zip(SEASON, ("final", "as of", "2 of 3", "Rewards checked"), strict=True):
        await get(path, says, season="autumn", run="yes")
    assert get.asked == PAGES
