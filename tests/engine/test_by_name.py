"""Enqueueing by name, from an app that has none of the code."""

import asyncio
import json
import random
from datetime import UTC, datetime
from decimal import Decimal

import httpx
import pytest
from pydantic import BaseModel, SecretStr, field_validator

import duly
from duly.audit.retention import erase
from duly.delivery import Delivery
from duly.engine.app import runtime_of
from duly.engine.worker import intake
from duly.engine.worker.tending import warn_of_stubs
from duly.seasons import Seasons
from duly.store.port import Served
from duly.testing import FakeProvider
from duly.web import asgi
from tests.support.commands import run_duly
from tests.support.waiting import PATIENCE

SECRET = "hunter2-hunter2"
# For a test of what happens above the store, or of a translation.
one_store = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


class Entry(BaseModel):
    account: str
    n: int = 0
    amount: Decimal = Decimal(0)
    at: datetime | None = None
    word: SecretStr | None = None

    @field_validator("n")
    @classmethod
    def _breaks(cls, n):
        if n == -1:
            raise KeyError(SECRET)
        return n


def may(caller, value):
    if value.account == "flaky":
        raise ConnectionError
    return caller.id != "mallory"


@pytest.fixture
async def bank(app):
    """The app with the code, whose worker has run once. `ran` has the values in their order."""
    app.ran, app.ended = [], []

    @app.operation("noted")
    async def noted(value: duly.Ended) -> None:
        app.ended.append((str(value.id), value.state))

    async def book(value: Entry) -> int:
        app.ran.append(value)
        return value.n

    def account(value):
        return value.account

    app.operation(
        "deposit", serial_by=account, authorize=may, queue="money", priority=2, retry=None,
        tags=lambda value: {"account": value.account}, on_end=noted,
        deferred=True, route="POST /deposits",
    )(book)  # fmt: skip
    app.operation("withdraw", serial_by=account, fair_by=account)(book)
    app.operation("audit", expires=60, limit=duly.Limit(running=1, by=account))(book)
    app.operation("peek", ephemeral=True, route="POST /peek")(book)
    await drain(app)
    return app


@pytest.fixture
async def shop(bank, store_url):
    async with duly.App(store_url) as shop:
        yield shop


async def drain(app, **options):
    async with app.worker(**options) as worker:
        await worker.drain()


async def test_the_value_is_hidden_until_a_worker_has_applied_its_type(bank, shop, backend):
    value = {"account": "a", "n": 7, "word": SecretStr(SECRET), "at": datetime.now(UTC)}
    handle = await shop.defer("deposit", value, delay=3600, tags={"via": "shop"})
    before = await handle.inspect()
    assert SECRET not in json.dumps(before.to_dict()) and "hidden" in before.value
    assert "by name" in before.held_by[0].message

    await drain(bank)
    after = await handle.inspect()
    assert (after.state, after.queue, after.value["account"]) == ("accepted", "money", "a")
    assert SECRET not in json.dumps(after.to_dict()) and not bank.ran
    assert [it.id for it in await shop.search(tags={"account": "a", "via": "shop"})] == [handle.id]

    await backend.advance(3601)
    await drain(bank)
    assert await handle.result(0) == 7
    assert bank.ran == [Entry(**value)]
    events = [record.event for record in await handle.journal()]
    assert events == ["operation.accepted", "attempt.started", "operation.completed"]


async def test_a_refusal_ends_it_rejected_with_no_attempt(bank, shop, monkeypatch):
    monkeypatch.setattr(intake, "_AUTHORIZE_SECONDS", PATIENCE)
    values = [{"n": SECRET}, {"account": "a", "typo": 1}, {"account": "a", "n": -1}]
    refused = await shop.defer_many("deposit", values)
    flaky, good = await shop.defer_many("deposit", [{"account": "flaky"}, {"account": "a"}])
    # The hook is still asked about this one, after it broke on another.
    refused.append(await shop.defer("deposit", {"account": "a"}, caller="mallory", delay=3600))
    await drain(bank)

    found = [await each.inspect() for each in refused]
    assert {(each.state, each.attempts) for each in found} == {("rejected", 0)}
    assert [each.error.code for each in found] == [*["value.invalid"] * 3, "request.forbidden"]
    assert SECRET not in json.dumps([each.to_dict() for each in found])
    assert {(each.id, "rejected") for each in refused} <= set(bank.ended)
    # A hook that breaks has allowed nothing: it is asked again before the attempt.
    assert (await flaky.status()).state == "dead_lettered"
    assert (await good.status()).state == "completed" and len(bank.ran) == 1

    copy = await bank.handle(refused[0].id).replay(again=True)
    assert SECRET not in json.dumps((await copy.inspect()).to_dict())
    await drain(bank)
    assert (await copy.status()).state == "rejected"
    await erase(shop, copy.id, confirm=True)
    with pytest.raises(duly.NotFound):
        await copy.status()


async def test_order_is_that_of_enqueueing_across_types_and_ways(bank, shop, monkeypatch):
    monkeypatch.setattr(intake, "PAGE", 4)
    chance = random.Random(21)
    for n in range(30):
        value = {"account": chance.choice("ab"), "n": n}
        await chance.choice([shop, shop, bank]).defer(chance.choice(["deposit", "withdraw"]), value)
    async with bank.worker(), bank.worker() as worker:
        for each in await shop.search(type="withdraw") + await shop.search(type="deposit"):
            await shop.handle(each.id).result(PATIENCE)
        await worker.drain()
    assert len(bank.ran) == 30
    for account in "ab":
        order = [each.n for each in bank.ran if each.account == account]
        assert order == sorted(order)


async def test_it_never_runs_beside_a_later_one_that_has_started(app, store_url):
    started, release, ran = asyncio.Event(), asyncio.Event(), []

    async def step(value: Entry) -> None:
        ran.append(value.n)
        started.set()
        await release.wait()

    async with duly.App(store_url) as other, duly.App(store_url) as shop:
        app.operation("here", serial_by=lambda value: value.account)(step)
        other.operation("there", serial_by=lambda value: value.account)(step)
        await drain(other)
        early = await shop.defer("there", {"account": "a", "n": 1})
        await app.defer("here", {"account": "a", "n": 2})
        last = await app.defer("here", {"account": "a", "n": 3})
        async with app.worker():
            await started.wait()
            await drain(other)
            await last.cancel()  # which has the lane look for its first again
            await drain(other)
            assert ran == [2]
            release.set()
            async with other.worker():
                await early.result(PATIENCE)
    assert ran == [2, 1]


async def test_pauses_and_expiry_of_the_type_hold(bank, shop, backend):
    await bank.pause("audit", key="a")
    held, free = await shop.defer_many("audit", [{"account": "a"}, {"account": "b"}])
    await drain(bank)
    assert [(await it.status()).state for it in (held, free)] == ["accepted", "completed"]

    late = await shop.defer("audit", {"account": "b"})
    await backend.advance(61)
    await drain(bank)
    assert (await late.status()).error.code == "operation.expired"


async def test_an_unchecked_one_is_cancelled_moved_and_run_anew_like_any(bank, shop):
    first, second = await shop.defer_many("deposit", [{"account": "a", "n": n} for n in (1, 2)])
    assert await first.cancel()
    await second.reschedule()
    assert await bank.handle(second.id).value() == {"account": "a", "n": 2}
    again = await bank.handle(first.id).replay(again=True)
    store = await runtime_of(bank).store()
    assert not await store.claim([Served("deposit")], 10, 10**7, "{}", True)

    await drain(bank)
    assert [each.n for each in bank.ran] == [2, 1] and await again.result(0) == 1
    assert (first.id, "cancelled") in bank.ended


async def test_a_key_is_shared_with_a_typed_defer(bank, shop):
    value = {"account": "a", "amount": "1.5", "at": "2040-01-01T00:00:00Z", "n": 0}
    for key, (one, other) in enumerate([(shop, bank), (bank, shop), (shop, shop)]):
        first = await one.defer("deposit", value, key=str(key))
        for _ in ("unchecked", "checked"):
            repeat = await other.defer("deposit", value, key=str(key))
            assert (repeat.id, repeat.replayed) == (first.id, True)
            assert await other.defer_many("deposit", [value], keys=[str(key)]) == [first]
            for different in (value | {"n": 1}, {"account": "a"}):
                with pytest.raises(duly.KeyConflict):
                    await other.defer("deposit", different, key=str(key))
            await drain(bank)
    assert len(bank.ran) == 3
    assert not (await shop.defer("deposit", value, key="0", caller="eve")).replayed


@one_store
async def test_what_cannot_be_asked_for_is_refused_at_once(bank, shop):
    with pytest.raises(duly.NotFound, match='did you mean "deposit"'):
        await shop.defer("deposti", {})
    with pytest.raises(duly.Misuse, match="ephemeral"):
        await shop.defer("peek", {"account": "a"})
    with pytest.raises(duly.InvalidValue, match=r"1: must be data"):
        await shop.defer_many("deposit", [{}, {"account": object()}])
    with pytest.raises(duly.InvalidValue, match="1 MiB"):
        await shop.defer("deposit", {"account": "a" * 2**21})
    with pytest.raises(duly.InvalidValue, match="account"):
        await bank.defer("deposit", {})
    assert not await shop.search()


@one_store
async def test_no_type_of_dulys_own_is_reached(store_url):
    async with duly.App(store_url) as app, duly.App(store_url) as shop:
        with pytest.raises(duly.NotFound, match="start a worker"):
            await shop.defer("anything")
        Delivery(app), Seasons(app, provider=FakeProvider())
        await drain(app)
        assert len(app.operations) >= 2
        for name in app.operations:
            for asker in (app, shop):
                with pytest.raises(duly.NotFound, match="Duly's own"):
                    await asker.defer(name, {})


async def test_a_stub_that_drops_serial_by_is_noticed(bank, shop, caplog):
    session = await runtime_of(bank).session()
    await shop.defer("deposit", {"account": "a"})
    await warn_of_stubs(session, runtime_of(bank).specs)
    assert "serial_by" not in caplog.text

    @shop.operation("withdraw")
    async def stub(value: Entry) -> None: ...

    handle = await stub.defer(Entry(account="a"))
    await warn_of_stubs(session, runtime_of(bank).specs)
    assert f"withdraw {handle.id} was stored without its serial_by key" in caplog.text


CALLERS = {
    "client": duly.Caller("client"),
    "tenant": duly.Caller("tenant", "acme", {"operator", "client"}),
    "operator": duly.Caller("operator", roles={"operator"}),
    "auditor": duly.Caller("auditor", roles={"auditor"}),
    "stranger": duly.anyone(None),
}


def client_of(app):
    app.authenticate = lambda request: CALLERS[request.headers.get("who", "client")]
    return httpx.AsyncClient(transport=httpx.ASGITransport(asgi(app)), base_url="http://duly")


@one_store
async def test_over_http_only_an_operator_reaches_a_type_with_no_deferred_route(bank, shop):
    allowed = {
        "deposit": {"client": 202, "tenant": 202, "operator": 202, "auditor": 403, "stranger": 401},
        "withdraw": {"client": 404, "tenant": 404, "operator": 202},
        "peek": {"client": 404, "operator": 400},
    }
    for app in (shop, bank):
        async with client_of(app) as http:
            for name, statuses in allowed.items():
                for who, status in statuses.items():
                    one, headers = {"account": "a"}, {"who": who}
                    for path, rest in (("", {"value": one}), ("/batch", {"values": [one]})):
                        url, body = f"/api/v1/operations{path}", {"type": name} | rest
                        answer = await http.post(url, json=body, headers=headers)
                        assert answer.status_code == status, (name, who, answer.text)
                        if location := answer.headers.get("Location"):
                            assert (await http.get(location, headers=headers)).status_code == 200
            answer = await http.post("/api/v1/operations", json={"type": "withdra"})
            assert "withdraw" not in answer.text and "deposit" in answer.text


@one_store
async def test_over_http_keys_and_delays_work(bank, shop):
    async with client_of(shop) as http, client_of(bank) as own:
        body = {"type": "deposit", "value": {"account": "a"}, "delay_seconds": 3600}
        keyed = {"Idempotency-Key": "k"}
        first = await http.post("/api/v1/operations", json=body, headers=keyed)
        repeat = await own.post("/deposits", json=body["value"], headers=keyed)
        assert repeat.json() == first.json() and repeat.headers["Idempotency-Replayed"]
        batch = {
            "type": "deposit",
            "values": [{"account": "a"}, {"account": "b"}],
            "keys": ["k", None],
        }
        made = (await http.post("/api/v1/operations/batch", json=batch)).json()["operations"]
        assert [each["replayed"] for each in made] == [True, False]
        both = await http.post("/api/v1/operations", json=body | {"at": "2040-01-01T00:00:00Z"})
        assert both.status_code == 400

        at = {"Duly-At": "2040-01-01T00:00:00Z"}
        timed = (await own.post("/deposits", json={"account": "c"}, headers=at)).json()
        assert (await bank.handle(timed["id"]).status()).due_at.year == 2040
        for path, delay, status in (
            ("/deposits", "60", 202),
            ("/deposits", "x", 422),
            ("/peek", "1", 400),
        ):
            answer = await own.post(path, json={"account": "d"}, headers={"Duly-Delay": delay})
            assert answer.status_code == status
    await drain(bank)
    assert [each.account for each in bank.ran] == ["b"]


@one_store
async def test_the_command_line_needs_no_app(bank, store_url, tmp_path):
    def cli(*words):
        return asyncio.to_thread(run_duly, "defer", *words, "--store", store_url)

    one = await cli("deposit", "--value", '{"account": "a", "n": 1}')
    (lines := tmp_path / "values").write_text(
        '{"account": "a", "n": 2}\n\n{"account": "a", "n": 3}'
    )
    many = [await cli("withdraw", "--values-from", str(lines), "--key", "k") for _ in range(2)]
    assert many[0].stdout == many[1].stdout and len(many[0].stdout.split()) == 2
    lines.write_text("{}\n{")
    assert "line 2" in (await cli("withdraw", "--values-from", str(lines))).stderr
    assert 'did you mean "deposit"' in (await cli("deposti")).stderr
    assert "--value JSON" in (await cli("deposit", "--account", "a")).stderr

    await drain(bank)
    assert await bank.handle(one.stdout.strip()).result(0) == 1
    assert [each.n for each in bank.ran] == [1, 2, 3]
