"""With no setting changed, nothing is served to a request that does not prove who sends it."""

import asyncio
import json
import os
import pty
import re
import stat
import subprocess
import sys

import grpc
import httpx
import pytest
from fastapi import Depends, FastAPI, HTTPException
from playwright.async_api import async_playwright, expect
from pydantic import BaseModel

import duly
import duly.web
from duly.access import tokens
from duly.delivery import Delivery
from duly.engine.app import runtime_of
from duly.rpc import delivery_pb2 as pb
from duly.rpc.delivery_pb2_grpc import DeliveryStub
from duly.seasons import Seasons
from duly.web.console import sessions
from tests.docs.test_readme_story import Newcomer
from tests.support import nginx
from tests.support.chromium import launch_chromium
from tests.support.commands import run_duly
from tests.support.processes import Processes
from tests.support.redis import RedisServer
from tests.support.waiting import PATIENCE, until

OPERATIONS = "/api/v1/operations"
LINK = re.compile(r"http://\S+/sign-in#(\S+)")
SAME_ORIGIN = {"Sec-Fetch-Site": "same-origin"}


class Order(BaseModel):
    pass


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """The folder of the user's own tokens."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    return tmp_path / "home/.local/state/duly"


@pytest.fixture
def start(tmp_path, sqlite_backend, monkeypatch):
    monkeypatch.setenv("DULY_STORE", sqlite_backend.url)
    with Processes(tmp_path) as processes:

        def start(*words, **settings):
            return processes.python("-m", "duly", "serve", "--port=0", *words, **settings)

        yield start


@pytest.fixture
def proxy():
    if not nginx.PROGRAM:
        pytest.skip("nginx is not installed")
    return nginx.Nginx


async def address(server):
    await until(lambda: "The console" in server.output or not server.alive)
    return re.search(r"Serving on (\S+)", server.output)[1]


async def command(*words):
    done = await asyncio.to_thread(run_duly, *words)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def get(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.get(url, headers=headers, trust_env=False, timeout=PATIENCE)


def mount(app):
    def nobody():
        raise HTTPException(401)

    site = FastAPI(dependencies=[Depends(nobody)])
    site.mount("/duly", duly.web.asgi(app))
    return httpx.AsyncClient(transport=httpx.ASGITransport(site), base_url="http://site/duly")


async def test_behind_a_bare_proxy_pass_a_stranger_gets_only_the_probes(start, proxy):
    server = start()
    with proxy(f"proxy_pass {await address(server)}") as front:
        url = f"http://{front.address}"
        shut = (OPERATIONS, "/api/v1/audit", "/api/v1/messages", "/metrics", "/openapi.json")
        assert {get(url + path).status_code for path in shut} == {401}
        assert "duly token local" in get(url + OPERATIONS).json()["detail"]
        assert "/sign-in" in get(f"{url}/console").headers["location"]
        assert [get(url + path).json() for path in ("/health", "/ready")] == [{"status": "ok"}] * 2
        token = await command("token", "local")
        assert {get(url + path, token).status_code for path in shut} == {200}
    assert token[-64:] not in server.output
    assert not LINK.search(server.output)


async def test_behind_a_bare_grpc_pass_a_stranger_is_refused(start, proxy):
    server = start("--grpc-port=0")
    await address(server)
    behind = re.search(r"gRPC on (\S+)", server.output)[1]
    with proxy(f"grpc_pass {behind}") as front:
        async with grpc.aio.insecure_channel(front.address) as channel:
            query, request = DeliveryStub(channel).Query, pb.QueryRequest(reference="none")
            assert await query(request).code() == grpc.StatusCode.UNAUTHENTICATED
            mine = [("authorization", f"Bearer {await command('token', 'local')}")]
            assert await query(request, metadata=mine).code() == grpc.StatusCode.NOT_FOUND


async def test_reflection_describes_no_proto_of_the_app(start, tmp_path, grpcurl):
    (tmp_path / "shop.py").write_text(
        "import duly, duly.delivery\n"
        "from google.protobuf import descriptor_pb2, descriptor_pool\n"
        "file = descriptor_pb2.FileDescriptorProto(name='p.proto', message_type=[{'name': 'Plan'}])\n"
        "descriptor_pool.Default().AddSerializedFile(file.SerializeToString())\n"
        "duly.delivery.Delivery(app := duly.App())\n"
    )
    server = start("shop:app", "--grpc-port=0")
    await address(server)
    describe = [grpcurl, "-plaintext", re.search(r"gRPC on (\S+)", server.output)[1], "describe"]
    assert subprocess.run([*describe, "duly.v1.Delivery"]).returncode == 0
    assert subprocess.run([*describe, "Plan"]).returncode != 0


async def test_a_mount_refuses_strangers_until_it_is_told_who_may_call(app, no_auth):
    @app.operation("order.place", route="POST /orders", deferred=True)
    async def place(value: Order) -> None: ...

    async with mount(app) as stranger:
        refused = await stranger.post("/orders")
        assert (refused.status_code, await app.search()) == (401, [])
        assert "duly.anyone" in refused.json()["detail"]
        _, token = await tokens.create(app, duly.Caller("ada"))
        assert (
            await stranger.post("/orders", headers={"Authorization": f"Bearer {token}"})
        ).is_success
        for app.authenticate in (duly.anyone, lambda request: duly.anyone(request)):
            placed = (await stranger.post("/orders")).json()
            assert (await stranger.get(f"/operations/{placed['id']}")).status_code == 200


async def test_anyone_opens_nothing_of_the_operators(sqlite_backend):
    app = duly.App(sqlite_backend.url, authenticate=duly.anyone)
    Delivery(app)
    Seasons(app)
    async with app, mount(app) as stranger:
        _, token = await tokens.create(
            app, duly.Caller("ada", roles=["client", "operator", "auditor", "scorer"])
        )
        every = await stranger.get("/openapi.json", headers={"Authorization": f"Bearer {token}"})
        served = {
            path
            for path, methods in every.json()["paths"].items()
            for method in methods
            if (await stranger.request(method, path)).status_code not in (401, 403)
        }
        assert served - {"/health", "/ready", "/openapi.json"} == {
            "/operations/{id}",
            "/operations/{id}/signals/{name}",
        }
        assert (await stranger.get("/openapi.json")).json()["paths"].keys() == served
        assert "/sign-in" in (await stranger.get("/console")).headers["location"]


async def test_servers_that_start_together_share_one_private_token(start, state, app, store_url):
    servers = [start(DULY_STORE=store_url) for _ in range(3)]
    urls = [await address(server) for server in servers]
    [token] = await tokens.listed(app)
    [file] = state.glob("*.token")
    assert token.caller.id == "local"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (state, file)] == [0o700, 0o600]
    text = await command("token", "local", "--store", store_url)
    assert text == file.read_text().strip()
    assert [get(url + OPERATIONS, text).status_code for url in urls] == [200] * 3
    assert text[-64:] not in str(await (await runtime_of(app).store()).documents("token"))


async def test_commands_that_ask_together_get_one_token(app):
    from duly.access import local_token

    assert len(set(await asyncio.gather(*(local_token.obtain(app) for _ in range(8))))) == 1


async def test_revoking_the_last_token_opens_nothing_and_a_restart_makes_none(start):
    old = await command("token", "local")
    await command("token", "revoke", old.split("_")[1])
    url = await address(start()) + OPERATIONS
    assert [get(url, token).status_code for token in (None, old)] == [401, 401]
    assert [it["state"] for it in json.loads(await command("token", "list", "--json"))] == [
        "revoked"
    ]
    assert get(url, await command("token", "local")).status_code == 200


async def test_a_token_that_cannot_be_kept_is_refused_with_the_remedy(start, tmp_path):
    (tmp_path / "home").write_text("not a folder")
    server = start()
    assert await server.exit_code() == 2
    assert "XDG_STATE_HOME" in server.output
    token = await command("token", "create", "ada", "--role", "operator")
    assert get(await address(start()) + OPERATIONS, token).status_code == 200


async def test_no_auth_opens_loopback_alone(start):
    await command("token", "local")
    assert get(await address(start("--no-auth")) + OPERATIONS).status_code == 200
    for server in (start("--host=0.0.0.0", "--no-auth"), start("--host=::", DULY_NO_AUTH=1)):
        assert await server.exit_code() == 2
        assert "--host 127.0.0.1" in server.output


async def test_a_link_is_shown_on_a_terminal(sqlite_backend):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "duly", "serve", "--port=0", "--store", sqlite_backend.url]
    with subprocess.Popen(words, stdout=theirs) as server, os.fdopen(ours) as terminal:
        os.close(theirs)
        try:
            assert LINK.search(next(line for line in terminal if "console" in line))
        finally:
            server.kill()


async def test_a_link_works_once_expires_and_opens_no_api(app, backend):
    _, token = await tokens.create(app, duly.Caller("ada", roles=["operator"]))
    code, late = [await sessions.offer_link(app, token) for _ in range(2)]

    async def follow(code):
        async with mount(app) as browser:
            answer = await browser.post(
                "/console/sign-in", data={"link": code}, headers=SAME_ORIGIN
            )
        return answer.status_code

    async with mount(app) as stranger:
        stolen = {"Authorization": f"Bearer {code}", "Cookie": f"duly_session={code}"}
        assert (await stranger.get(OPERATIONS, headers=stolen)).status_code == 401
        assert (await stranger.get("/console", headers=stolen)).status_code == 303
    assert sorted(await asyncio.gather(*(follow(code) for _ in range(4)))) == [303, 403, 403, 403]
    await backend.advance(sessions.LINK_SECONDS + 1)
    assert await follow(late) == 403


async def test_make_run_prints_a_curl_line_and_a_link_that_work(tmp_path, proxy):
    user, log = Newcomer(tmp_path), tmp_path / "log"
    with log.open("w") as stream, proxy(f"proxy_pass http://127.0.0.1:{user.port}") as front:
        async with user.make_run_then_kill(stdout=stream), async_playwright() as playwright:
            [curl] = await until(lambda: re.findall(r"^ +(curl .*)\n", log.read_text(), re.M))
            assert json.loads(user.run(f"cd / && {curl}"))["operations"] == []
            link, code = LINK.search(log.read_text()).group(0, 1)
            link = link.replace(f"127.0.0.1:{user.port}", front.address)
            browser = await launch_chromium(playwright)
            page, other = await browser.new_page(), await browser.new_page()
            for _ in range(2):  # the browser that has used it stays signed in
                await page.goto(link, wait_until="commit")
                await expect(page.locator(".who")).to_have_text("local", timeout=PATIENCE * 1000)
                assert page.url == f"http://{front.address}/console"
            await other.goto(link, wait_until="commit")
            await expect(other.get_by_role("alert")).to_contain_text(
                "used", timeout=PATIENCE * 1000
            )
            await browser.close()
        assert "POST /console/sign-in" in front.access_log.read_text()
        assert code[-64:] not in front.access_log.read_text()
    assert not re.search(r"duly_[0-9a-f]{16}_", log.read_text())


async def test_beyond_loopback_the_metrics_port_needs_an_operator_even_in_an_outage(
    redis_program, monkeypatch, capsys
):
    from duly.metrics import port

    monkeypatch.setattr(tokens, "FRESH_SECONDS", 0)
    # Asked for every address, it listens on loopback alone.
    listen = port.MetricsListener
    monkeypatch.setattr(port, "MetricsListener", lambda _, port: listen("127.0.0.1", port))
    with RedisServer(appendonly="yes") as redis:
        app = duly.App(redis.url)
        callers = [("a", None, ["operator"]), ("b", "north", ["operator"]), ("c", None, ["client"])]
        texts = [(await tokens.create(app, duly.Caller(*each)))[1] for each in callers]
        async with app, port.exporting(app, "0.0.0.0", 0, runtime_of(app).meters.read):
            url = capsys.readouterr().out.split()[-1].replace("0.0.0.0", "127.0.0.1")
            for up in (1, 0):
                answers = [await asyncio.to_thread(get, url, text) for text in (*texts, None)]
                assert [answer.status_code for answer in answers] == [200, 401, 401, 401]
                assert f"duly_store_up {up}" in answers[0].text
                redis.kill()
