"""Messages on default settings: retries, redeliveries, owners of destinations, and secrets."""

import asyncio
import json
import logging
import random
import subprocess
import sys
from typing import Literal

import grpc
import httpx
import pytest
from aiohttp import web

import duly
import duly.web
from duly.access import tokens
from duly.audit import Journal
from duly.delivery import Delivery, Sink, Undelivered
from duly.engine.app import runtime_of
from duly.model.caller import dump_roles
from duly.model.ids import new_id
from duly.model.keys import fingerprint
from duly.rpc import delivery_pb2 as pb
from duly.rpc.delivery_pb2_grpc import DeliveryStub
from duly.rpc.server import Server
from duly.store.audit_log import AuditEntry
from duly.store.port import Admission, Document
from tests.delivery.cluster import TOPIC, Cluster, SaslFront
from tests.delivery.receiver import Receiver
from tests.engine.kit import Job, drain
from tests.support.sizes import size
from tests.support.waiting import until

HOUR, DAY = 3600, 86_400
ACME, BOLT = (duly.Caller("ada", tenant, {"operator", "client"}) for tenant in ("acme", "bolt"))
on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


@pytest.fixture
def delivery(app, monkeypatch):
    monkeypatch.setenv("DULY_ALLOW_HOSTS", "127.0.0.1")
    return Delivery(app)


@pytest.fixture
async def receiver():
    async with Receiver() as receiver:
        yield receiver


@pytest.fixture
def cluster():
    cluster = Cluster()
    yield cluster
    cluster.close()


def message(to, **fields):
    where = "destination" if isinstance(to, str) else "sink"
    return {"delay_seconds": 0, "payload": 1, where: to, **fields}


def endpoint(receiver, path):
    return {"type": "http", "url": f"{receiver.origin}/{path}"}


async def attempt(delivery, message_id):
    """Run what is due. Return the message's status, and the seconds until its next attempt."""
    await drain(delivery.app)
    status = await delivery.query(message_id)
    due = status.next_attempt_at
    return status, due and (due - status.history[-1].started_at).total_seconds()


def compact(data):
    return json.dumps(data, separators=(",", ":"))


async def format_1_destination(app, name, sink, shown):
    saved = {"type": sink["type"], "sink": compact(sink), "shown": shown, "updated_at": 1}
    audited = {"name": name, "sink_type": sink["type"], "sink": shown, "version": 1}
    store = await runtime_of(app).store()
    await store.write_document(Document("registry.duly.destinations", name, compact(saved), 0))
    await store.audit([AuditEntry("destination.added", "local", None, audited)])


async def format_1_message(app, to, caller=ACME, attempts=6):
    sink = None if isinstance(to, str) else to
    view = {"delay_seconds": 0.0, "deliver_at": None, "tag": None, "reference": None}
    view |= {"sink_type": "http", "shown": sink and f"POST {sink['url']}"}
    view |= {"destination": None if sink else to, "is_json": True}
    view |= {"retry": {"attempts": attempts, "delay": 30.0}}
    value = view | {"body": "1", "sink": sink and compact(sink)}
    head = new_id(), "duly.message", "messages", 1, caller.owner, dump_roles(caller.roles)
    await (await runtime_of(app).store()).admit([Admission(*head, compact(value), compact(view))])
    return head[0]


async def test_a_receiver_that_is_down_for_an_hour_gets_its_message(delivery, receiver, backend):
    receiver.status, waited = 503, 0
    sent = (await delivery.submit(message(receiver.sink))).message_id
    while waited < HOUR:
        status, wait = await attempt(delivery, sent)
        assert status.state == "PENDING"
        await backend.advance(wait)
        waited += wait
    receiver.status = 200
    assert (await attempt(delivery, sent))[0].state == "DELIVERED"


@on_sqlite
@pytest.mark.parametrize("stored_in_format_1", [False, True])
async def test_a_message_is_tried_for_three_days_even_if_asked_back_each_second(
    delivery, receiver, backend, stored_in_format_1
):
    receiver.answers = [web.Response(status=429, headers={"Retry-After": "1"}) for _ in range(100)]
    if stored_in_format_1:
        sent = await format_1_message(delivery.app, receiver.sink)
    else:
        sent = (await delivery.submit(message(receiver.sink))).message_id
    waits = []
    while wait := (await attempt(delivery, sent))[1]:
        waits.append(wait)
        await backend.advance(wait)
    assert (await delivery.query(sent)).state == "FAILED"
    assert waits == sorted(waits[:7]) + waits[7:] and min(waits) > 28
    assert 2.8 * DAY < sum(waits) < 3.2 * DAY


@on_sqlite
@pytest.mark.parametrize("answer", [301, 400, 401, 403, 404])
async def test_one_bad_answer_during_a_deploy_is_retried(delivery, receiver, backend, answer):
    receiver.answers = [answer]
    sent = (await delivery.submit(message(receiver.sink))).message_id
    await drain(delivery.app)
    await backend.advance(60)
    status, _ = await attempt(delivery, sent)
    assert [each.status for each in status.history] == [answer, 200]


@on_sqlite
async def test_a_long_retry_after_is_kept_and_410_ends_the_message(delivery, receiver, backend):
    receiver.answers = [web.Response(status=404, headers={"Retry-After": str(5 * HOUR)}), 410]
    sent = (await delivery.submit(message(receiver.sink))).message_id
    assert (await attempt(delivery, sent))[1] == pytest.approx(5 * HOUR, abs=60)
    await backend.advance(6 * HOUR)
    status, _ = await attempt(delivery, sent)
    assert (status.state, status.attempts) == ("FAILED", 2)


@on_sqlite
async def test_a_number_of_attempts_that_was_chosen_stays(delivery, receiver, backend):
    receiver.status = 503
    new = await delivery.submit(message(receiver.sink, retry={"attempts": 6}))
    old = await format_1_message(delivery.app, receiver.sink, attempts=2)
    for _ in range(7):
        await drain(delivery.app)
        await backend.advance(HOUR)
    ended = [await delivery.query(each) for each in (new.message_id, old)]
    assert [(it.state, it.attempts) for it in ended] == [("FAILED", 6), ("FAILED", 2)]


@on_sqlite
async def test_a_key_that_was_used_in_format_1_still_matches_its_message(delivery):
    sink = {"type": "http", "url": "https://shop.example/T0/hush"}
    await delivery.destinations.put("shop", sink, caller=ACME)
    envelopes = await delivery._submitter.envelopes([message(sink), message("shop")], ACME)
    assert [fingerprint(each.canonical(), b"k") for each in envelopes] == [
        "d5f7139f0f8576165252365aaa8a597c",
        "29adb80320ead666c7dfbe9f8d0c5647",
    ]


async def test_a_webhook_that_timed_out_after_arriving_is_redelivered_under_its_id(
    delivery, receiver
):
    receiver.open.clear()
    await delivery.destinations.put("out", receiver.sink | {"timeout_seconds": 1})
    first = (await delivery.submit(message("out", retry={"attempts": 1}))).message_id
    assert (await attempt(delivery, first))[0].history[0].error == "http.timeout"
    await until(lambda: receiver.arrivals, "the first arrival")
    await delivery.destinations.put("out", receiver.sink)  # so that no other attempt times out
    receiver.answers = [400]
    receiver.open.set()
    latest = first
    for _ in range(2):
        latest = (await delivery.redeliver(latest)).message_id
        status, _ = await attempt(delivery, latest)
    assert status.state == "DELIVERED"
    assert [arrival.id for arrival in receiver.arrivals] == [first] * 3


@on_sqlite
async def test_kafka_and_a_users_sink_get_the_same_id_in_a_redelivery(delivery, cluster):
    seen = []

    @delivery.register
    class Sms(Sink):
        type: Literal["sms"] = "sms"

        async def send(self, parcel, shared):
            seen.append(parcel.message_id)
            raise Undelivered("sms.refused", retry=False)

    await delivery.destinations.put("out", Sms())
    first = latest = (await delivery.submit(message("out"))).message_id
    for sink in (Sms(), {"type": "kafka", "servers": cluster.servers, "topic": TOPIC}):
        await drain(delivery.app)
        await delivery.destinations.put("out", sink)
        latest = (await delivery.redeliver(latest)).message_id
    await drain(delivery.app)
    [record] = cluster.records()
    assert [*seen, dict(record.headers())["webhook-id"].decode()] == [first] * 3


async def test_a_tenant_cannot_tell_anothers_destination_from_none(delivery, receiver):
    saved = delivery.destinations

    async def refusals():
        found = []
        for call in (
            delivery.submit(message("orders"), caller=BOLT),
            delivery.submit_many([message("orders")], caller=BOLT),
            saved.put("orders", receiver.sink, exists=True, caller=BOLT),
            saved.delete("orders", caller=BOLT),
        ):
            with pytest.raises(duly.DulyError) as caught:
                await call
            found.append((type(caught.value), str(caught.value)))
        return found, await saved.list(caller=BOLT)

    before = await refusals()
    for owner in (None, ACME):
        await saved.put("orders", receiver.sink, caller=owner)
        assert await refusals() == before
    assert (await saved.put("orders", receiver.sink, exists=False, caller=BOLT)).version == 1
    assert [it.tenant for it in await saved.list()] == [None, "acme", "bolt"]
    with pytest.raises(duly.Forbidden, match="without a tenant"):
        await saved.put("orders", receiver.sink, shared=True, caller=BOLT)


@on_sqlite
async def test_a_destinations_name_in_the_store_does_not_reach_it(delivery, receiver):
    await delivery.destinations.put("orders", receiver.sink, caller=ACME)
    [stored] = await (await runtime_of(delivery.app).store()).documents(
        "registry.duly.destinations"
    )
    with pytest.raises(duly.InvalidValue):
        await delivery.submit(message(stored.name))
    with pytest.raises(duly.NotFound):
        await delivery.destinations.delete(stored.name)


@on_sqlite
@pytest.mark.parametrize("seed", range(3))
async def test_a_message_reaches_the_owner_that_it_was_submitted_to_or_nobody(
    delivery, receiver, seed
):
    chance, callers = random.Random(seed), {None: None, "acme": ACME, "bolt": BOLT}
    shared_by_owner, waiting = {}, []

    def serves(owner, tenant):
        return owner in shared_by_owner and (owner == tenant or shared_by_owner[owner])

    for step in range(1, size(60, drill=120) + 1):
        tenant, action = chance.choice(list(callers)), chance.choice(["change", "send"])
        caller = callers[tenant]
        if action == "change" and tenant in shared_by_owner and chance.random() < 0.6:
            await delivery.destinations.delete("orders", caller=caller)
            del shared_by_owner[tenant]
        elif action == "change":
            shared = shared_by_owner[tenant] = tenant is None and chance.random() < 0.7
            sink = endpoint(receiver, tenant)
            await delivery.destinations.put("orders", sink, shared=shared, caller=caller)
        elif owners := [owner for owner in (tenant, None) if serves(owner, tenant)]:
            receipt = await delivery.submit(message("orders"), caller=caller)
            waiting.append((receipt.message_id, owners[0], tenant))
        else:
            with pytest.raises(duly.InvalidValue):
                await delivery.submit(message("orders"), caller=caller)
        if step % 15 == 0:
            await drain(delivery.app)
            expected = {sent: f"/{owner}" for sent, owner, by in waiting if serves(owner, by)}
            assert {it.id: it.path for it in receiver.arrivals} == expected
            waiting.clear()
            receiver.arrivals.clear()


@on_sqlite
async def test_a_handler_sends_to_the_destination_of_its_own_tenant(app, delivery, receiver):
    @app.operation("order.paid")
    async def paid(value: Job) -> None:
        await delivery.submit(message("orders"))

    for owner, path in ((None, "ours"), (ACME, "acme")):
        await delivery.destinations.put("orders", endpoint(receiver, path), caller=owner)
    await paid.defer(Job(), caller=ACME)
    await drain(app)
    assert [it.path for it in receiver.arrivals] == ["/acme"]


async def test_a_destination_of_format_1_is_shared_and_keeps_its_waiting_messages(
    app, delivery, receiver
):
    await format_1_destination(app, "orders", endpoint(receiver, "old"), "POST")
    old = await format_1_message(app, "orders", ACME)
    await delivery.destinations.put("orders", endpoint(receiver, "acme"), caller=ACME)
    await delivery.destinations.put("orders", endpoint(receiver, "moved"))
    own, other = [await delivery.submit(message("orders"), caller=by) for by in (ACME, BOLT)]
    await drain(app)
    expected = {old: "/moved", own.message_id: "/acme", other.message_id: "/moved"}
    assert {it.id: it.path for it in receiver.arrivals} == expected


@on_sqlite
async def test_http_and_grpc_keep_each_tenant_to_its_own_destinations(app, delivery, receiver):
    root = duly.Caller("root", roles={"operator"})
    acme, bolt, root = [
        {"authorization": f"Bearer {(await tokens.create(app, it))[1]}"}
        for it in (ACME, BOLT, root)
    ]
    every, one = "/api/v1/destinations", "/api/v1/destinations/orders"
    transport, stop = httpx.ASGITransport(duly.web.asgi(app)), asyncio.Event()
    server = Server(app, "127.0.0.1", 0)
    serving = asyncio.create_task(server.serve(stop, 1))
    async with (
        httpx.AsyncClient(transport=transport, base_url="http://localhost") as client,
        grpc.aio.insecure_channel(server.address) as channel,
    ):

        async def ask(status, method, path, by, body=None):
            answer = await client.request(method, path, headers=by, json=body)
            assert answer.status_code == status, answer.text
            return answer

        def submit(by):
            sent = pb.Message(delay_seconds=0, payload_json="1", destination="orders")
            return DeliveryStub(channel).Submit(
                pb.SubmitRequest(message=sent), metadata=[*by.items()]
            )

        try:
            await ask(200, "PUT", one, acme, endpoint(receiver, "acme"))
            assert (await ask(200, "GET", every, bolt)).json()["destinations"] == []
            await ask(422, "POST", "/api/v1/messages", bolt, message("orders"))
            with pytest.raises(grpc.aio.AioRpcError, match="none of this name"):
                await submit(bolt)
            for method in ("GET", "DELETE"):
                await ask(404, method, one, bolt)
                await ask(404, method, one, root)
            for method in ("GET", "PUT", "DELETE"):
                await ask(403, method, f"{one}?tenant=acme", bolt, receiver.sink)
            await ask(403, "PUT", f"{one}?shared=true", bolt, receiver.sink)
            await ask(422, "PUT", f"{one}?tenent=acme", root, receiver.sink)
            await ask(200, "PUT", f"{one}?shared=true", root, endpoint(receiver, "shared"))
            for by in (acme, bolt):
                await submit(by)
                await ask(201, "POST", "/api/v1/messages", by, message("orders"))
            await drain(app)
            assert sorted(it.path for it in receiver.arrivals) == ["/acme"] * 2 + ["/shared"] * 2
            await ask(204, "DELETE", f"{one}?tenant=acme", root)
            assert (await ask(200, "GET", one, root)).json()["shared"]
        finally:
            stop.set()
    await serving


@on_sqlite
async def test_the_console_lists_and_deletes_by_tenant(app, delivery, receiver):
    for owner in (None, ACME, BOLT):
        await delivery.destinations.put("orders", endpoint(receiver, "hush"), caller=owner)
    root, transport = (
        duly.Caller("root", roles={"operator"}),
        httpx.ASGITransport(duly.web.asgi(app)),
    )
    for caller, status, left in ((BOLT, 403, [None, "acme", "bolt"]), (root, 303, [None, "bolt"])):
        headers = {"authorization": f"Bearer {(await tokens.create(app, caller))[1]}"}
        headers |= {"origin": "http://duly", "sec-fetch-site": "same-origin"}
        async with httpx.AsyncClient(transport=transport, headers=headers) as client:
            page = (await client.get("http://duly/console/destinations")).text
            assert "tenant bolt" in page and "hush" not in page
            assert ('name="tenant" value="acme"' in page) == (caller is root)
            form = {"tenant": "acme", "confirmed": "yes"}
            answer = await client.post("http://duly/console/destinations/orders/delete", data=form)
        assert answer.status_code == status
        assert [it.tenant for it in await delivery.destinations.list()] == left


@on_sqlite
async def test_the_command_line_saves_and_sends_for_a_tenant(app, delivery, receiver, store_url):
    def duly_says(line, code=0):
        command = [sys.executable, "-m", "duly", *line.split(), "--store", store_url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    send = "send --destination orders --payload 1 --tenant"
    duly_says(f"destination add orders --url {receiver.origin}/acme --tenant acme")
    assert "--shared" in duly_says(f"{send} bolt", code=1)
    duly_says(f"destination add orders --url {receiver.origin}/shared --shared")
    sent = {
        duly_says(f"{send} acme").strip(): "/acme",
        duly_says(f"{send} bolt").strip(): "/shared",
    }
    await drain(app)
    assert {it.id: it.path for it in receiver.arrivals} == sent
    listed = duly_says("destination list --tenant acme")
    assert "tenant acme" in listed and "every caller" not in listed
    duly_says("destination delete orders --tenant acme")
    assert [it.shared for it in await delivery.destinations.list()] == [True]


@on_sqlite
async def test_a_plain_kafka_password_needs_tls_or_consent(app, delivery, cluster, backend):
    async with SaslFront(cluster, "PLAIN", "ada", "hush") as front:
        clear = front.sink() | {"sasl": {"username": "ada", "password": "hush"}}
        with pytest.raises(duly.InvalidValue, match="allow_plaintext"):
            await delivery.destinations.put("new", clear)
        await format_1_destination(app, "orders", clear, "kafka")
        sent = await format_1_message(app, "orders")
        status, _ = await attempt(delivery, sent)
        assert (status.state, status.history[0].error) == ("PENDING", "kafka.plaintext")
        assert "allow_plaintext" in status.history[0].detail and front.sign_ins == 0
        await delivery.destinations.put("orders", front.sink(allow_plaintext=True))
        await backend.advance(60)
        assert (await attempt(delivery, sent))[0].state == "DELIVERED"
    assert len(cluster.records()) == 1


async def _accepted(app, message_id):
    return any(record.operation.id == message_id for record in await Journal(app).read())


async def test_a_webhooks_path_is_shown_nowhere(app, delivery, receiver, caplog):
    caplog.set_level(logging.DEBUG, "duly")
    sink, receiver.status = endpoint(receiver, "T0/hush"), 404
    await format_1_destination(app, "old", sink, f"POST {sink['url']}")
    shown = [await delivery.destinations.put("new", sink), await delivery.destinations.list()]
    sent = [await format_1_message(app, sink), (await delivery.submit(message(sink))).message_id]
    await drain(app)
    for each in sent:
        assert (await delivery.query(each)).sink == f"POST {receiver.origin}/****"
        shown.append((await app.handle(each).inspect()).to_dict())
    shown += [await delivery.search(), await Journal(app).audit_log(), caplog.text]
    await until(lambda: _accepted(app, sent[-1]), "the feed to reach the last message")
    shown.append(await Journal(app).read())
    assert [it.path for it in receiver.arrivals] == ["/T0/hush"] * 2
    assert "hush" not in repr(shown)
