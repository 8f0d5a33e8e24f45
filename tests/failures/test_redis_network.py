"""The network between Duly and Redis loses replies, or falls silent."""

import asyncio

import pytest

import duly
from tests.failures.scene import ONE_ATTEMPT, reaches, story
from tests.support.backends import RedisBackend
from tests.support.proxy import Proxy
from tests.support.waiting import PATIENCE, until


@pytest.fixture
async def proxy(redis_server):
    async with Proxy(redis_server.port) as proxy:
        yield proxy


@pytest.fixture
def backend(redis_server, proxy):
    backend = RedisBackend(redis_server.url)
    backend.url = backend.url_through(f"redis://127.0.0.1:{proxy.port}/0")
    yield backend
    backend.drop()


def stored(scene, text):
    return lambda: text in repr(scene.backend.contents())


async def test_lost_reply_to_a_defer_makes_one_operation(scene, proxy):
    proxy.lose_reply(stored(scene, "accepted"))
    handle = await scene.defer("loop")

    assert proxy.lost_replies == 1
    assert [status.id for status in await scene.app.search()] == [handle.id]
    assert await story(handle) == "accepted"


async def test_lost_reply_to_an_inline_completion_is_not_taken_for_a_stale_write(scene, proxy):
    proxy.lose_reply(stored(scene, "completed"))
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
    proxy.lose_reply(stored(scene, state))
    async with scene.app.worker():
        await reaches(handle, state)

    assert proxy.lost_replies == 1
    assert await story(handle) == expected
    assert "no longer holds its lease" not in caplog.text


async def test_work_is_found_while_the_subscription_is_silent(scene, proxy):
    worker = scene.worker()
    [link] = await until(
        lambda: [link for link in proxy.links if b"SUBSCRIBE" in link.sent], "a subscription"
    )
    link.silent = True

    await scene.serves()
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
