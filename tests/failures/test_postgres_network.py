"""The network between Duly and PostgreSQL loses replies, or falls silent."""

import asyncio

import pytest

import duly
from tests.failures.scene import ONE_ATTEMPT, Scene, reaches, story
from tests.support.backends import PostgresBackend
from tests.support.processes import Processes
from tests.support.proxy import Proxy
from tests.support.waiting import PATIENCE, until


@pytest.fixture
async def proxy(postgres_server):
    async with Proxy(postgres_server.port) as proxy:
        yield proxy


@pytest.fixture
async def scene(postgres_server, proxy, tmp_path):
    backend = PostgresBackend(postgres_server.url)
    backend.url = backend.url_through(f"postgresql://postgres@127.0.0.1:{proxy.port}/postgres")
    with Processes(tmp_path) as processes:
        scene = Scene(backend, processes, tmp_path)
        async with scene.app:
            await scene.app.search()
            yield scene
    backend.drop()


async def test_lost_reply_to_a_defer_makes_one_operation(scene, proxy):
    proxy.lose_reply(lambda: scene.backend.sql("SELECT 1 FROM operations"))
    handle = await scene.defer("loop")

    assert proxy.lost_replies == 1
    assert [status.id for status in await scene.app.search()] == [handle.id]
    assert await story(handle) == "accepted"


async def test_lost_reply_to_an_inline_completion_is_not_taken_for_a_stale_write(scene, proxy):
    proxy.lose_reply(lambda: scene.backend.sql("SELECT 1 FROM endings"))
    outcome = await scene.app.named("loop").run(scene.plan())

    assert (proxy.lost_replies, outcome.attempt) == (1, 1)
    assert [status.state for status in await scene.app.search()] == ["completed"]


@pytest.mark.parametrize(
    ("plan", "state", "expected"),
    [
        ("", "completed", ONE_ATTEMPT),
        ("raise", "retry_scheduled", "accepted started failed retry_scheduled"),
    ],
    ids=["completion", "retry"],
)
async def test_worker_that_loses_a_reply_settles_once(scene, proxy, caplog, plan, state, expected):
    handle = await scene.defer("loop.patient", plan)
    proxy.lose_reply(lambda: scene.backend.sql("SELECT 1 FROM journal WHERE event ~ %s", state))
    async with scene.app.worker():
        await reaches(handle, state)

    assert proxy.lost_replies == 1
    assert await story(handle) == expected
    assert "no longer holds its lease" not in caplog.text


async def test_silent_listener_is_replaced_and_work_is_found_meanwhile(scene, proxy):
    def listeners():
        return [link for link in proxy.links if b"LISTEN" in link.sent and not link.silent]

    worker = scene.worker()
    [first] = await until(listeners, "the worker to listen")
    first.silent = True

    await scene.serves()
    await until(listeners, "the worker to listen again")
    assert await worker.stop() == 0


async def test_connections_that_fall_silent_are_replaced(scene, proxy):
    handle = await scene.defer("loop")
    for link in proxy.links:
        link.silent = True

    async def answered():
        try:
            return await asyncio.wait_for(handle.status(), PATIENCE)
        except duly.StoreUnavailable:
            return None

    assert (await until(answered, "an answer")).id == handle.id
