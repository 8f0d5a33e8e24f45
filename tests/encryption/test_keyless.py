"""A process that lacks a key leaves that work alone, and one with none stores no clear text."""

import asyncio
import re
import sqlite3
from contextlib import closing

import grpc
import httpx
import psycopg
import pytest

import duly
from duly.access import tokens
from duly.delivery import Delivery
from duly.doctor import workers
from duly.engine.app import runtime_of
from duly.engine.runtime import lacks
from duly.model.caller import ROLES
from duly.model.ids import new_id
from duly.model.keyring import new_key
from duly.model.states import State
from duly.rpc import delivery_pb2 as wire
from duly.rpc.delivery_pb2_grpc import DeliveryStub
from duly.rpc.server import Server
from duly.store.clear_text import ClearTextRefused
from duly.store.inbox import StoredSignal
from duly.store.port import Document, Key, ScheduleChange
from duly.store.schedules import ScheduleRow
from duly.store.unchecked import Placement, unchecked_lane
from duly.web import asgi
from tests.delivery.receiver import Receiver
from tests.engine.kit import Done, Job, doubler, drain, events
from tests.rotation.vault import Note, Vault
from tests.store.driver import admission, admit, claim, settle, start
from tests.support.waiting import until

OLD, NEW = new_key(), new_key()


@pytest.fixture
async def apps(store_url):
    """Makes apps with these keys, which all declare the same types."""
    made = []

    def make(*keys):
        made.append(app := duly.App(store_url, encryption_keys=keys or None))
        doubler(app)

        @app.workflow("wait", signals={"go": Job})
        async def wait(value: Job, flow: duly.Flow) -> int:
            return (await flow.receive(Job)).n

        return app

    yield make
    for app in made:
        await app.close()


@pytest.mark.parametrize("keys", [(), (OLD,)], ids=["none", "another"])
async def test_a_worker_says_which_key_it_lacks_and_leaves_that_work(apps, keys, caplog):
    lacking, whole = apps(*keys), apps(NEW, OLD)
    store = await runtime_of(lacking).store()
    handle = await whole.named("double").defer(Job(n=2))
    own = await apps(OLD).named("double").defer(Job(n=1))

    async with lacking.worker() as worker:
        await worker.drain()
        await worker.drain()
        await until(lambda: lacks.reports(store))
    said = "lacks the key" if keys else "has no encryption keys"
    assert caplog.text.count(said) == 1
    assert said in (await handle.inspect()).held_by[0].message
    assert said in (await workers.check(whole)).found
    assert await events(handle) == ["operation.accepted"]
    assert (await own.status()).state == ("completed" if keys else "accepted")

    await drain(whole)
    assert await handle.result() == Done(n=4)


async def test_a_server_without_keys_tells_an_operator_which_it_lacks(apps):
    whole, lacking = apps(NEW), apps()
    await Delivery(whole).destinations.put("billing", {"type": "http", "url": "https://a.example"})
    Delivery(lacking)
    _, token = await tokens.create(whole, duly.Caller("eve", roles=ROLES))
    headers = {"Sec-Fetch-Site": "same-origin", "Authorization": f"Bearer {token}"}
    transport = httpx.ASGITransport(asgi(lacking))
    async with httpx.AsyncClient(transport=transport, base_url="http://d", headers=headers) as http:
        page = "/console/destinations/billing"
        question = await http.post(f"{page}/disable")
        [once] = re.findall(r'name="once" value="(.*?)"', question.text)
        confirmed = await http.post(f"{page}/disable", data={"confirmed": "yes", "once": once})
        for it in (await http.get(page), await http.post(f"{page}/delete"), confirmed):
            assert it.status_code == 503
            assert re.search(r"with the key \w{8}, .* DULY_ENCRYPTION_KEYS", it.text)

        answer = (await http.get("/api/v1/destinations/billing")).json()
        assert (answer["status"], answer["code"]) == (503, "encryption.missing_key")
        assert "detail" not in answer


async def test_a_grpc_server_without_keys_is_unavailable_for_what_needs_one(apps):
    whole, lacking = apps(NEW), apps()
    await Delivery(whole).destinations.put("billing", {"type": "http", "url": "https://a.example"})
    Delivery(lacking)
    request = wire.SubmitRequest(message={"destination": "billing", "payload_json": "1"})
    server, stop = Server(lacking, "127.0.0.1", 0, no_auth=True), asyncio.Event()
    serving = asyncio.create_task(server.serve(stop, 1))
    async with grpc.aio.insecure_channel(server.address) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await DeliveryStub(channel).Submit(request, wait_for_ready=True)
    stop.set()
    await serving
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
    assert refusal.value.trailing_metadata()["duly-code"] == "encryption.missing_key"


async def test_a_workflow_whose_signal_needs_the_key_is_left_too(apps):
    lacking, whole = apps(OLD), apps(NEW, OLD)
    handle = await lacking.named("wait").defer(Job())
    async with lacking.worker() as worker:
        await worker.drain()
        await whole.handle(handle.id).signal(Job(n=7))
        await worker.drain()
        await worker.drain()
        assert worker.started == 2
        await drain(whole)
    assert await whole.handle(handle.id).result() == 7
    assert "attempt.failed" not in await events(handle)


async def test_a_worker_without_the_label_key_leaves_workflows_since_it_seeds_them(apps):
    whole = apps(NEW, OLD)
    await runtime_of(whole).store()
    lacking = apps(OLD)
    handle = await lacking.named("wait").defer(Job())
    await drain(lacking)
    assert (await handle.status()).state != "waiting"
    await drain(whole)
    assert (await handle.status()).state == "waiting"
    assert "attempt.failed" not in await events(handle)


async def test_a_process_that_ran_before_the_keys_came_stores_no_clear_text(apps):
    keyless = apps()
    store = await runtime_of(keyless).store()
    held = await start(store, key=Key("digest", "print", None))
    [asked] = await admit(store, lane=unchecked_lane("job"))
    row = ScheduleRow("daily", "job", 1, "stamp", "{}", "1")
    await store.change_schedules([ScheduleChange(row.id, None, row)])
    await runtime_of(apps(NEW)).store()

    for write in (
        lambda: keyless.named("double").defer(Job()),
        lambda: store.admit_with([admission()], Document("other", "name", "1")),
        lambda: store.place([Placement(asked, "default", 0, "1", *[None] * 7)]),
        lambda: settle(store, held, outcome="1"),
        lambda: settle(store, held, answer="1"),
        lambda: settle(store, held, admissions=[admission()]),
        lambda: settle(store, held, cause="attempt.failed", cause_data='{"reply":1}'),
        lambda: store.save(held.id, 1, "1"),
        lambda: store.note_progress([(held.id, 1, "1")]),
        lambda: store.send(
            [StoredSignal(held.id, new_id(), "go", "k", "p", "me", None, "1", None)]
        ),
        lambda: store.write_document(Document("registry.r", "name", "1")),
        lambda: store.change_schedules([ScheduleChange("new", None, row._replace(id="new"))]),
        lambda: store.change_schedules([ScheduleChange(row.id, row, row._replace(value="2"))]),
    ):
        with pytest.raises(ClearTextRefused, match="DULY_ENCRYPTION_KEYS"):
            await write()

    assert await store.change_schedules([ScheduleChange(row.id, row, row._replace(due=2))]) == [
        True
    ]
    assert await settle(store, held)


async def test_a_step_a_saved_value_and_a_destination_that_need_the_key_are_left_too(
    store_url, monkeypatch
):
    monkeypatch.setenv("DULY_ALLOW_HOSTS", "127.0.0.1")
    async with Vault(store_url, OLD) as lacking, Vault(store_url, NEW, OLD) as whole:
        store = await runtime_of(whole.app).store()
        saving = await lacking.resume.defer(Note())
        [held] = await claim(store, served=["resume"])
        await store.save(saving.id, 1, '"kept"')
        await settle(store, held, State.RETRY_SCHEDULED)

        flow = await lacking.listen.defer(Note())
        await flow.signal(Note())
        await lacking.app.pause("echo")
        await drain(lacking.app)
        await lacking.app.resume("echo")
        async with duly.App(store_url, encryption_keys=[NEW, OLD]) as only_steps:

            @only_steps.operation("echo")
            async def echo(value: Note) -> Note:
                return Note(text="step")

            await drain(only_steps)

        async with Receiver() as receiver:
            await lacking.delivery.destinations.put("shop", receiver.sink)
            once = {"payload": 1, "delay_seconds": 0, "retry": {"attempts": 1}}
            sent = await lacking.delivery.submit(once | {"destination": "shop"})
            await whole.delivery.destinations.put("shop", receiver.sink)
            [listed] = await lacking.delivery.destinations.list()
            assert (listed.sink, listed.updated_at) == ("encrypted", None)

            handles = [whole.app.handle(it) for it in (saving.id, flow.id, sent.message_id)]
            async with Vault(store_url, OLD) as fresh:  # which has not cached the destination
                await drain(fresh.app)
            for each in handles:
                assert not (await each.status()).state.terminal
                assert "attempt.failed" not in await events(each)
            await drain(whole.app)
        assert [(await each.status()).state for each in handles] == ["completed"] * 3
        assert (await handles[0].result()).text == "kept"
        assert (await handles[1].result())[0] == "step"


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_users_transaction_outlives_the_refusal_of_clear_text(kind, request):
    backend = request.getfixturevalue(f"{kind}_backend")
    async with Vault(backend.url, OLD) as keyed, Vault(backend.url) as keyless:
        db = sqlite3.connect(backend.path) if kind == "sqlite" else psycopg.connect(backend.dsn)
        with closing(db):
            db.execute("CREATE TEMPORARY TABLE mine (n int)")
            db.execute("INSERT INTO mine VALUES (1)")
            with pytest.raises(ClearTextRefused, match="DULY_ENCRYPTION_KEYS"):
                await keyless.echo.defer(Note(), connection=db)
            assert db.execute("SELECT n FROM mine").fetchall() == [(1,)]
            db.commit()
        assert await keyed.app.search() == []
