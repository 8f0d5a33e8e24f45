"""The pages of messages, destinations, the cluster and seasons, in a real browser."""

import re
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from typing import Literal
from urllib.parse import urlencode

import httpx
import pytest
from playwright.async_api import expect

import duly
from duly.access import tokens
from duly.audit import Journal
from duly.cluster import Cluster
from duly.delivery import Delivery, Sink, Undelivered
from duly.seasons import Rules, Seasons
from duly.testing import FakeProvider
from duly.web import asgi
from tests.seasons.paid import work
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

HOSTILE = "\"'><img src=x onerror=alert(1)>{{7*7}}{id}/../&a=#"
CLOSED = datetime.now(UTC) - timedelta(days=1)
PLAYED = CLOSED - timedelta(hours=1)


class Pigeon(Sink):
    type: Literal["pigeon"] = "pigeon"
    loft: str = "the loft"
    lost: bool = False

    def shown(self):
        return self.loft

    async def send(self, parcel, shared):
        if self.lost:
            raise Undelivered("pigeon.lost", "<img src=y> a hawk", retry=False)


@pytest.fixture
def delivery(app):
    return Delivery(app, [Pigeon])


@pytest.fixture
def provider():
    return FakeProvider()


@pytest.fixture
def seasons(app, provider):
    return Seasons(app, provider=provider)


def message(delay=3600, sink=None, **more):
    return {"delay_seconds": delay, "payload": "for your eyes", "sink": sink or Pigeon(), **more}


async def audited(app):
    return [(it.action, it.actor) for it in await Journal(app).audit_log()]


async def close_season(seasons, name="autumn", accounts=("ada", "bo", "cy"), **rules):
    """The first account earns 100, and each other 10."""
    reward = rules.pop("reward", "gems")
    tiers = [
        {"ranks": [1, 1], "rewards": {reward: 100}},
        {"ranks": [2, 3], "rewards": {reward: 10}},
    ]
    opens = CLOSED - timedelta(days=7)
    await seasons.create(
        name,
        Rules(opens_at=opens, closes_at=CLOSED, tiers=tiers, approval_above={reward: 50}, **rules),
    )
    events = [
        {"event_id": f"e{n}", "account": account, "score": 9000 - n, "occurred_at": PLAYED}
        | ({"shard": rules["shards"][0], "position": n + 1} if rules else {})
        for n, account in enumerate(accounts)
    ]
    await seasons.submit(name, events)
    ids = [event["event_id"] for event in events]
    await seasons.admit(name, ids, "an outage", caller=operator("mo"))


async def test_a_message_is_found_and_cancelled(app, delivery, page, follow, confirm):
    wanted = (await delivery.submit(message(tag="rare"), caller="shop")).message_id
    await delivery.submit_many([message()] * 50)
    rows = page.locator("tbody tr")
    await page.goto("/console/messages")
    await expect(rows).to_have_count(50)
    await follow("Next page")
    await expect(rows).to_have_text([re.compile(wanted)])
    await page.get_by_text("More filters").click()
    await page.get_by_label("Tag", exact=True).fill("rare")
    await page.get_by_label("State").select_option("pending")
    await follow("Filter", "button")
    assert "tag=rare" in page.url
    await expect(rows).to_have_text([re.compile(wanted)])
    await delivery.submit(message(tag="rare"))
    await expect(rows).to_have_count(2)

    await page.get_by_label("Message ID").fill(wanted)
    await follow("Find", "button")
    await confirm("Cancel")
    await expect(page.locator("#state")).to_have_text("cancelled")
    assert (await delivery.query(wanted)).state == "CANCELLED"
    assert await audited(app) == [("message.cancelled", "local")]


async def test_a_failed_message_is_redelivered_and_its_destination_deleted(
    app, delivery, page, confirm
):
    await delivery.destinations.put("home", Pigeon(lost=True))
    sent = {"delay_seconds": 0, "payload": "for your eyes", "destination": "home"}
    failed = (await delivery.submit(sent, caller="shop")).message_id
    await work(app)
    await page.goto(f"/console/messages/{failed}")
    await expect(page.locator("tbody tr")).to_contain_text(["a hawk"])
    assert "for your eyes" not in await page.content()
    await delivery.destinations.put("home", Pigeon())
    await confirm("Redeliver")
    await work(app)
    await expect(page.locator("#state")).to_have_text("delivered")
    await expect(page.get_by_role("link", name=failed)).to_be_visible()

    await page.goto("/console/destinations")
    await confirm("Delete")
    await expect(page.get_by_text("No destinations yet")).to_be_visible()
    assert {("message.redelivered", "local"), ("destination.deleted", "local")} <= {
        *await audited(app)
    }


async def test_a_review_is_resolved_and_an_adjustment_approved(
    app, seasons, provider, page, follow, confirm, complaints
):
    await close_season(seasons)
    await seasons.approve("autumn", (await seasons.seal("autumn", caller=operator("mo"))).id)
    provider.refuse()
    await seasons.pay("autumn", confirm=True)
    await work(app)
    await page.goto("/console/seasons")
    await follow("Payout")
    await expect(page.get_by_text("2 of 3")).to_be_visible()
    await confirm("Send again", reason="they have mended it")
    provider.refuse()
    await work(app)
    await page.goto("/console")
    await expect(page.locator(".alerts")).to_contain_text("1 transfer needs review")
    await follow(re.compile("^Show$"))
    await expect(page.locator(".send")).to_contain_text(["by local: refused"] * 2)
    [item] = (await seasons.awaiting("autumn")).items
    provider.refuse()
    await seasons.resolve("autumn", item.id, "resend", "first", caller=operator("mo"))
    await work(app)
    await confirm("Send again", reason="from a stale page")
    await expect(page.get_by_text("'mo' has had it sent again since")).to_be_visible()
    await until(lambda: complaints)
    assert "409" in complaints.pop()
    await page.goto("/console/seasons/payout?season=autumn")
    await confirm("Send again", reason="they have mended it now")
    await work(app)
    await expect(page.get_by_text("The season is finished.")).to_be_visible()
    await expect(page.get_by_text("3 of 3")).to_be_visible()

    await seasons.flag("autumn", "ada", "confirmed")
    await seasons.correct("autumn", "an aimbot", confirm=True, caller=operator("mo"))
    await page.reload()
    await expect(page.get_by_text("+90 gems", exact=True)).to_be_visible()
    await confirm("Reject all", reason="ask the studio")
    await expect(page.get_by_text("local rejected it: ask the studio")).to_have_count(2)
    await seasons.correct("autumn", "the studio agrees", confirm=True, caller=operator("mo"))
    await page.reload()
    await confirm("Approve all")
    await expect(page.get_by_text("Nothing needs approval or review")).to_be_visible()
    await work(app)
    assert +provider.balances == {("bo", "gems"): 100, ("cy", "gems"): 10}
    assert {("season.resolve", "local"), ("season.approve", "local")} <= {*await audited(app)}

    provider.forget()
    provider.calls.clear()
    await follow("Reconciliation")
    assert provider.calls == []
    await follow("Reconcile", "button")
    await expect(page.get_by_text("provider lacks")).to_have_count(5)


def operator(name):
    return duly.Caller(name, roles={"operator"})


async def join(store_url, stack, name):
    """Another process's node, on the same store."""
    other = duly.App(store_url)
    Delivery(other, [Pigeon])
    await stack.enter_async_context(other)
    worker = await stack.enter_async_context(other.worker())
    await stack.enter_async_context(Cluster(other).node(worker, name=name, address=name))


async def test_the_map_names_each_partitions_nodes_in_text(app, store_url, page):
    async def shared():
        status = await Cluster(app).status()
        return [node.primaries for node in status.nodes] == [32, 32] and status

    async with AsyncExitStack() as stack:
        for name in ("a", HOSTILE):
            await join(store_url, stack, name)
        status = await until(shared, "the partitions to be shared")
        await page.goto("/console/cluster")
        workers = {node.id: node.worker_id for node in status.nodes}
        seats = [f"{workers[one]} {workers[other]}" for one, other in status.partitions["messages"]]
        await expect(page.locator(".partitions li")).to_have_text(seats)
        await expect(page.get_by_role("cell", name=HOSTILE)).to_have_count(2)
        await expect(page.get_by_title(f"primary {HOSTILE}")).to_have_count(32)
        await expect(page.get_by_role("cell", name="controller")).to_have_count(1)


async def test_hostile_text_stays_text(app, delivery, seasons, provider, page, follow, confirm):
    async def shows(times):
        await expect(page.locator("main")).to_contain_text(HOSTILE)
        assert (await page.locator("main").text_content()).count(HOSTILE) >= times
        assert await page.locator("main img, dialog img").count() == 0

    async def season_shows(times):
        await expect(page.locator("h1")).to_have_text(name)
        await shows(times)

    name = HOSTILE.replace("/", "\\")  # a season's name cannot hold a slash
    sink, author = Pigeon(loft=HOSTILE, lost=True), operator(HOSTILE)
    await delivery.destinations.put("home", sink)
    sent = await delivery.submit(message(0, sink, tag=HOSTILE, reference=HOSTILE))
    await close_season(seasons, name, [HOSTILE], shards=[HOSTILE], reward=HOSTILE)
    await seasons.seal(name, force=HOSTILE, caller=author)
    await work(app)
    for path, times in [("messages", 1), (f"messages/{sent.message_id}", 3), ("destinations", 1)]:
        await page.goto(f"/console/{path}")
        await shows(times)
    await page.goto(f"/console/messages?{urlencode({'tag': HOSTILE})}")
    await expect(page.get_by_label("Tag", exact=True)).to_have_value(HOSTILE)
    await shows(1)

    await page.goto("/console/seasons")
    await follow(name)
    await expect(page.get_by_text("1 of 1 lag")).to_be_visible()
    await season_shows(3)
    await follow("Standings")
    await page.get_by_label("Account").fill(HOSTILE)
    await follow("Find", "button")
    await expect(page.locator("tr[aria-current]")).to_contain_text(HOSTILE)
    await follow("Payout")
    await season_shows(2)
    await confirm("Approve")
    provider.refuse()
    await seasons.pay(name, confirm=True)
    await work(app)
    await page.reload()
    await season_shows(2)
    await confirm("Write off", reason=HOSTILE)
    await follow("Reconciliation")
    await follow("Reconcile", "button")
    await expect(page.get_by_text("written off", exact=True)).to_be_visible()
    await expect(page.locator(".alerts").last).to_contain_text("<img src=x onerror=alert(1)>")
    await expect(page.locator("h1")).to_have_text(name)
    assert await page.locator("main img").count() == 0


async def ask(app, request, caller=None):
    _, token = await tokens.create(app, caller or operator("ada"))
    headers = {"Authorization": f"Bearer {token}", "Sec-Fetch-Site": "same-origin"}
    method, path = request.split()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(asgi(app))) as client:
        return await client.request(
            method, f"http://duly/console/{path}", headers=headers, data={"confirmed": "yes"}
        )


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("messages", 200, "Delivery(app)"),
        ("messages/find?id=1", 404, "Delivery(app)"),
        ("destinations", 200, "Delivery(app)"),
        ("cluster", 200, "No node is known"),
        ("seasons", 200, "Seasons(app)"),
        ("seasons/payout?season=a", 404, "Seasons(app)"),
    ],
)
async def test_a_page_says_what_the_app_lacks(app, path, status, says):
    answer = await ask(app, f"GET {path}")
    assert (answer.status_code, says in answer.text) == (status, True)


async def test_on_redis_the_seasons_page_says_what_it_needs(redis_backend):
    async with duly.App(redis_backend.url) as app:
        Seasons(app)
        answer = await ask(app, "GET seasons")
    assert (answer.status_code, "needs a SQL store" in answer.text) == (200, True)


async def test_a_tenants_operator_reaches_nothing_of_another(app, delivery, seasons):
    theirs = (await delivery.submit(message(), caller=duly.Caller("shop", "b"))).message_id
    ours = (await delivery.submit(message(), caller=duly.Caller("shop", "a"))).message_id
    caller = duly.Caller("ada", "a", {"operator"})
    await delivery.destinations.put("home", Pigeon(), caller=duly.Caller("bob", "b", {"operator"}))
    listed = (await ask(app, "GET messages", caller)).text
    assert (ours in listed, theirs in listed) == (True, False)
    for request, status in [
        (f"GET messages/{theirs}", 404),
        (f"POST messages/{theirs}/cancel", 404),
        ("POST destinations/home/delete", 404),
        ("GET seasons", 403),
    ]:
        assert (await ask(app, request, caller)).status_code == status


async def test_a_wrong_query_is_refused_and_breaks_nothing(app, delivery, seasons):
    await close_season(seasons)
    for path in (
        "messages?state=lost",
        "messages?after=x",
        "messages/find",
        "seasons/progress",
        "seasons/standings?season=autumn&after=x",
        "seasons/standings?season=autumn&account=nobody",
        "seasons/reconciliation?season=autumn&run=yes",
    ):
        assert 400 <= (await ask(app, f"GET {path}")).status_code < 500, path


async def test_an_unknown_account_is_marked_in_its_field(seasons, page, complaints):
    await close_season(seasons)
    await page.goto("/console/seasons/standings?season=autumn&account=nobody")
    field = page.get_by_label("Account")
    await expect(field).to_have_value("nobody")
    await expect(field).to_have_accessible_description(re.compile("nobody|account"))
    assert "404" in (await until(lambda: complaints)).pop()
