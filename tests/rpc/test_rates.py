"""One rate limit over HTTP, the console and gRPC, on a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import grpc
import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import duly
import duly.web
from duly.access import rates, tokens
from duly.delivery import Delivery
from duly.engine.app import runtime_of
from duly.metrics import port
from duly.rpc import delivery_pb2 as pb
from duly.rpc.delivery_pb2_grpc import DeliveryStub
from duly.rpc.server import Server

ROLES = {"client", "operator"}
API = "/api/v1/operations"


@pytest.fixture
async def site(sqlite_backend, monkeypatch):
    """Six requests of a caller at once and three failures of an address; then one in 10 and 20 s."""
    monkeypatch.setenv("DULY_REQUEST_RATE", "0.1")
    monkeypatch.setenv("DULY_FAILED_SIGN_IN_RATE", "0.05")
    it = SimpleNamespace(now=0.0, app=duly.App(sqlite_backend.url))
    for module in (rates, tokens):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: it.now))
    Delivery(it.app)
    async with it.app:
        it.ann, it.bob = [
            (await tokens.create(it.app, duly.Caller(name, roles=ROLES)))[1] for name in "ab"
        ]
        asgi, stop = duly.web.asgi(it.app), asyncio.Event()
        server = Server(it.app, "127.0.0.1", 0)
        serving = asyncio.create_task(server.serve(stop, 0))

        async def ask(path, token=None, address="127.0.0.1", form=None, **headers):
            headers |= {"authorization": f"Bearer {token}"} if token else {}
            transport = httpx.ASGITransport(asgi, client=(address, 1))
            async with httpx.AsyncClient(transport=transport, base_url="http://here") as client:
                headers["origin"] = "http://here"
                method = "POST" if form else "GET"
                answer = await client.request(method, path, headers=headers, data=form)
            return answer.status_code, answer.headers.get("retry-after")

        async def call(token):
            metadata = [("authorization", f"Bearer {token}")]
            with pytest.raises(grpc.aio.AioRpcError) as refusal:
                await DeliveryStub(channel).Query(pb.QueryRequest(reference="x"), metadata=metadata)
            return refusal.value.code().name, refusal.value.trailing_metadata().get("retry-after")

        it.ask, it.call = ask, call
        async with grpc.aio.insecure_channel(server.address) as channel:
            yield it
        stop.set()
        await serving


async def test_a_caller_has_one_limit_over_all_three_and_no_other_pays(site):
    async def thrice(token):
        pages = [await site.ask(path, token) for path in (API, "/console/operations")]
        return [*pages, await site.call(token)]

    served = [(200, None), (200, None), ("NOT_FOUND", None)]
    assert await thrice(site.ann) == await thrice(site.ann) == served
    assert await thrice(site.ann) == [(429, "10"), (429, "10"), ("RESOURCE_EXHAUSTED", "10")]
    assert await thrice(site.bob) == served
    assert await site.ask("/health", site.ann) == await site.ask("/ready", site.ann) == (200, None)
    site.now += 10
    assert [await site.ask(API, site.ann) for _ in range(2)] == [(200, None), (429, "10")]


async def test_failures_are_limited_and_lock_out_nobody_at_the_same_address(site):
    async def thrice(token):
        form = await site.ask("/console/sign-in", form={"token": token})
        return [await site.ask(API, token), form, await site.call(token)]

    wrong = tokens.new_text()
    assert await thrice(wrong) == [(401, None), (403, None), ("UNAUTHENTICATED", None)]
    assert await thrice(wrong) == [(429, "20"), (429, "20"), ("RESOURCE_EXHAUSTED", "20")]
    assert await site.ask("/console/sign-in", form={"link": "old"}) == (429, "20")
    assert await site.ask(API, wrong, **{"x-forwarded-for": "192.0.2.1"}) == (429, "20")
    assert await thrice(site.ann) == [(200, None), (303, None), ("NOT_FOUND", None)]
    assert await site.ask("/health") == (200, None)
    assert await site.ask(API, wrong, "192.0.2.1") == (401, None)
    _, later = await tokens.create(site.app, duly.Caller("c", roles=ROLES))
    site.now += 1
    assert await site.ask(API, later) == (200, None)


async def test_wrong_tokens_past_the_limit_cost_the_store_nothing(site, monkeypatch):
    for _ in range(4):
        await site.ask(API, tokens.new_text())
    monkeypatch.setattr(type(await runtime_of(site.app).store()), "documents", None)
    assert await site.ask(API, tokens.new_text()) == (429, "20")


async def test_refusals_by_authenticate_count_and_leave_the_way_in_open(site):
    site.app.authenticate = lambda it: duly.Caller("d", roles=ROLES) if it.cookies else None
    assert [(await site.ask(API))[0] for _ in range(4)] == [401, 401, 401, 429]
    assert await site.ask(API, cookie="user=d") == (200, None)
    assert await site.ask("/console") == (303, None)


async def test_anonymous_callers_are_counted_by_network(site):
    site.app.authenticate = duly.anyone
    found = [(await site.ask("/openapi.json", None, f"2001:db8::{n}"))[0] for n in range(7)]
    assert found == [200] * 6 + [429]
    assert await site.ask("/openapi.json", None, "2001:db8:1::1") == (200, None)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.floats(0, 30), max_size=60))
def test_no_more_pass_than_the_rate_allows_and_the_advised_wait_is_enough(gaps):
    buckets, now = rates.Buckets(0.05), 0.0
    for passed, gap in enumerate(gaps, 1):
        now += gap
        if wait := buckets.wait("key", now, take=True):
            now += wait + 1e-6
            assert not buckets.wait("key", now, take=True)
        assert passed <= 3 + now * 0.05 + 1e-6


def test_many_keys_take_bounded_memory_and_do_not_free_a_busy_one(monkeypatch):
    monkeypatch.setattr(rates, "MAX_KEYS", 5)
    buckets = rates.Buckets(0.001)
    buckets.wait("busy", 0, take=True)
    for n in range(50):
        assert not buckets.wait(str(n), 0, take=True)
        assert buckets.wait("busy", 0, take=True)
    assert len(buckets._left) == 5


@pytest.mark.parametrize("text", ["fast", "-1", "nan", "inf"])
def test_a_rate_that_is_none_is_refused(monkeypatch, text):
    monkeypatch.setenv("DULY_REQUEST_RATE", text)
    with pytest.raises(duly.Misuse, match="DULY_REQUEST_RATE is a rate"):
        rates.Rates()


async def test_wrong_tokens_at_the_metrics_port_count_as_failures(site, monkeypatch, capsys):
    listen = port.MetricsListener  # asked for every address, it listens on loopback alone
    monkeypatch.setattr(port, "MetricsListener", lambda _, number: listen("127.0.0.1", number))
    monkeypatch.setattr(port.prometheus, "STORE_SECONDS", 30)
    async with (
        port.exporting(site.app, "0.0.0.0", 0, runtime_of(site.app).meters.read),
        httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client,
    ):
        url = capsys.readouterr().out.split()[-1].replace("0.0.0.0", "127.0.0.1")
        answers = [
            await client.get(url, headers={"Authorization": f"Bearer {token}"})
            for token in [*[f"{tokens.PREFIX}wrong"] * 4, site.ann]
        ]
    assert [answer.status_code for answer in answers] == [401, 401, 401, 429, 200]
    assert answers[3].headers["Retry-After"] == "20"
