"""Who may see and do what, asked of a mounted console without a browser."""

import re
import socket

import httpx
import pytest
import pytest_asyncio
from fastapi import FastAPI
from pydantic import BaseModel

import duly
import duly.web
from duly.access import tokens
from duly.audit import list_holds, place_hold
from duly.web.console import sessions

pytestmark = pytest.mark.asyncio(loop_scope="session")

OURS = {"Origin": "http://shop.test"}
YES = {"confirmed": "yes", "reason": "a dispute"}


class Job(BaseModel):
    pass


@pytest.fixture
def job(app):
    @app.operation("job")
    async def job(value: Job) -> None:
        pass

    return job


def mount(app):
    site = FastAPI()
    site.mount("/duly", duly.web.asgi(app))
    return httpx.AsyncClient(transport=httpx.ASGITransport(site), base_url="http://shop.test/duly")


@pytest_asyncio.fixture(loop_scope="session")
async def client(app):
    async with mount(app) as client:
        yield client


@pytest.fixture
def sign_in(app, client):
    async def sign_in(role="operator", tenant=None, **form):
        _, text = await tokens.create(app, duly.Caller("ana", tenant, {role}))
        return await client.post("/console/sign-in", data={"token": text, **form}, headers=OURS)

    return sign_in


@pytest.mark.parametrize("authenticate", [None, duly.anyone])
async def test_a_stranger_is_sent_to_sign_in(app, client, authenticate):
    app.authenticate = authenticate
    response = await client.get("/console", follow_redirects=True)
    assert response.url.path == "/duly/console/sign-in"
    assert "duly token create" in response.text


async def test_forwarded_request_is_not_local(site):
    async with httpx.AsyncClient(base_url=site, trust_env=False) as direct:
        assert (await direct.get("/console")).status_code == 200
        assert (await direct.get("/console", headers={"Via": "1.1 proxy"})).status_code == 403


async def test_only_an_operator_comes_in(app, client, sign_in):
    assert "lacks the role operator" in (await sign_in("client")).text
    assert not client.cookies
    _, text = await tokens.create(app, duly.Caller("bo"))
    bearer = {"Authorization": f"Bearer {text}"}
    assert (await client.get("/console/holds", headers=bearer)).status_code == 403


async def test_every_link_stays_under_the_mount_and_is_served(client, sign_in, job):
    await job.defer(Job())
    await sign_in()
    for path in ("/console", "/console/operations"):
        response = await client.get(path)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        for address in set(re.findall(r'(?:href|src)="([^"#]+)"', response.text)):
            assert address.startswith("/duly/console")
            assert (await client.get(address.removeprefix("/duly"))).status_code == 200, address


async def test_session_holds_on_another_node_opens_no_api_and_ends_at_sign_out(
    store_url, client, sign_in
):
    await sign_in()
    secret = client.cookies["duly_session"]
    async with duly.App(store_url) as other, mount(other) as node:
        node.headers["Cookie"] = f"duly_session={secret}"
        assert (await node.get("/console/holds")).status_code == 200
        bearer = {"Authorization": f"Bearer {secret}"}
        assert (await node.get("/api/v1/operations", headers=bearer)).status_code == 401
        await client.post("/console/sign-out", headers=OURS)
        assert (await node.get("/console/holds")).status_code == 303


async def test_session_expires(backend, client, sign_in):
    await sign_in()
    await backend.advance(sessions.SECONDS + 1)
    assert (await client.get("/console/holds")).status_code == 303


@pytest.mark.parametrize("back", ["https://other.test/", "//other.test/duly/console/", "/duly/x"])
async def test_sign_in_leads_nowhere_but_to_the_console(sign_in, back):
    assert (await sign_in(back=back)).headers["location"] == "/duly/console"


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "null"},
        {"Origin": "http://other.test"},
        {"Origin": "http://shop.test:81"},
        OURS | {"Sec-Fetch-Site": "same-site"},
        OURS | {"Sec-Fetch-Site": "cross-site"},
    ],
)
async def test_post_from_another_site_is_refused(client, sign_in, job, headers):
    handle = await job.defer(Job())
    await sign_in()
    for path in (f"/operations/{handle.id}/cancel", "/sign-in", "/sign-out"):
        assert (await client.post(f"/console{path}", data=YES, headers=headers)).status_code == 403
    assert (await handle.status()).state == "accepted"


async def test_nothing_is_done_until_it_is_confirmed(client, sign_in, job):
    handle = await job.defer(Job())
    await sign_in()
    path = f"/console/operations/{handle.id}/cancel"
    assert (await client.get(path, params=YES)).status_code == 404
    assert "recorded as done by ana" in (await client.post(path, headers=OURS)).text
    assert (await handle.status()).state == "accepted"
    await client.post(path, data=YES, headers=OURS)
    assert (await handle.status()).state == "cancelled"


async def test_operator_is_kept_to_its_tenant(app, client, sign_in, job):
    own, other = [await job.defer(Job(), caller=duly.Caller("c", t)) for t in ("red", "blue")]
    for handle in (own, other):
        await place_hold(app, handle.id, "a dispute")
    await sign_in(tenant="red")
    for path in ("/console/operations", "/console/holds"):
        text = (await client.get(path)).text
        assert own.id in text
        assert other.id not in text
    assert "<table" not in (await client.get("/console")).text
    assert (await client.get(f"/console/operations/{other.id}")).status_code == 404
    for path in (
        "operations/{}/cancel",
        "operations/{}/replay",
        "holds/{}/place",
        "holds/{0}/release/{0}",
    ):
        response = await client.post(f"/console/{path.format(other.id)}", data=YES, headers=OURS)
        assert response.status_code == 404
    assert len(await list_holds(app)) == 2


@pytest.mark.parametrize(
    ("path", "status", "remedy"),
    [
        ("/operations?state=asleep", 400, "the states are"),
        ("/operations/find?id=17", 404, "give the whole"),
        ("?window=year", 400, "must be"),
        ("/nowhere", 404, "from the menu"),
    ],
)
async def test_bad_address_is_explained(client, sign_in, path, status, remedy):
    await sign_in()
    response = await client.get(f"/console{path}")
    assert (response.status_code, remedy in response.text) == (status, True)


async def test_an_outage_names_the_store_and_offers_no_sign_in():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with mount(duly.App(f"redis://127.0.0.1:{deaf.getsockname()[1]}")) as client:
            response = await client.get("/console")
    assert (response.status_code, "The store is unavailable" in response.text) == (503, True)
    assert "Sign in" not in response.text
