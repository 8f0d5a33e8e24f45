"""On default settings, Redis loses nothing that Duly has acknowledged."""

import asyncio
import contextlib
import os
import signal
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import duly
from duly.engine.app import runtime_of
from duly.store.port import Document
from tests.store.driver import claim
from tests.support.proxy import Proxy
from tests.support.redis import RedisServer, replica_of
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.usefixtures("redis_program")


class Job(BaseModel):
    text: str = ""


@contextlib.asynccontextmanager
async def opened(url, handler=None):
    """Yield an app and its one operation."""
    app = duly.App(url)

    @app.operation("job")
    async def job(value: Job) -> Job:
        if handler:
            await handler()
        return value

    try:
        await app.search()
        yield app, job
    finally:
        await app.close()


async def stored(url):
    async with opened(url) as (app, _):
        return {status.id: status.state for status in await app.search(limit=1000)}


async def accepted(job):
    """Return the handle of a new operation, or None if it is refused."""
    with contextlib.suppress(duly.StoreUnavailable):
        return await job.defer(Job())
    return None


def run(server, *command):
    with server.client() as client:
        return client.execute_command(*command)


def calls(server, command):
    return run(server, "INFO", "commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


async def pass_a_second():
    """The time within which every process notices a change to the server."""
    began = time.monotonic()
    await until(lambda: time.monotonic() - began >= 1)


@contextlib.contextmanager
def frozen(server):
    os.kill(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


@pytest.fixture
def primary():
    with RedisServer() as server:
        yield server


@pytest.fixture
def replica(primary):
    with replica_of(primary) as server:
        yield server


@pytest.fixture
def short_wait(monkeypatch):
    """Call it once only writes that are meant to time out are left."""
    return lambda seconds=0.1: monkeypatch.setattr(
        "duly.store.redis.replicas.WAIT_SECONDS", seconds
    )


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"appendonly": "no"}, "appendonly yes"),
        ({"appendonly": "no", "rename_command": ("CONFIG", "hidden")}, "appendonly yes"),
        ({"appendfsync": "no"}, "appendfsync always"),
    ],
    ids=["as installed", "hosted", "never synced"],
)
async def test_a_server_that_forgets_is_refused_unless_the_url_accepts_it(config, remedy):
    with RedisServer(**config) as server:
        with pytest.raises(duly.StoreError, match=f"{remedy}.*volatile=true"):
            await stored(server.url)
        assert run(server, "DBSIZE") == 0
        async with opened(f"{server.url}?volatile=true") as (app, job), app.worker():
            assert await (await job.defer(Job(text="a"))).result(PATIENCE) == Job(text="a")


async def test_a_server_that_hides_config_is_accepted_and_a_kill_loses_nothing():
    with RedisServer(appendfsync="always", rename_command=("CONFIG", "hidden")) as server:
        async with opened(server.url) as (_, job):
            handles = [await job.defer(Job()) for _ in range(200)]
            server.restart(immediate=True)
        assert (await stored(server.url)).keys() == {handle.id for handle in handles}


@pytest.mark.parametrize(
    ("setting", "bad", "good", "query"),
    [
        ("maxmemory-policy", "allkeys-lru", "noeviction", ""),
        ("maxmemory-policy", "allkeys-random", "noeviction", "?volatile=true"),
        ("appendonly", "no", "yes", ""),
    ],
)
async def test_a_switch_is_noticed_by_a_process_that_only_defers(
    primary, setting, bad, good, query
):
    async with opened(primary.url + query) as (app, job):
        before = await job.defer(Job())
        run(primary, "CONFIG", "SET", setting, bad)
        await pass_a_second()
        for _ in range(3):
            with pytest.raises(duly.StoreUnavailable, match=f"{setting} {good}"):
                await job.defer(Job())
        run(primary, "CONFIG", "SET", setting, good)
        after = await job.defer(Job())
        assert {status.id for status in await app.search()} == {before.id, after.id}


@pytest.mark.parametrize(("policy", "reported"), [("allkeys-lru", True), ("volatile-lru", False)])
async def test_evictions_that_may_have_taken_dulys_keys_are_reported(caplog, policy, reported):
    with RedisServer(maxmemory_policy="volatile-lru") as server:
        async with opened(server.url) as (_, job):
            await job.defer_many([Job()] * 10)
            run(server, "SET", "a cache entry", "x", "EX", 600)
            run(server, "CONFIG", "SET", "maxmemory-policy", policy, "maxmemory", 1)
            await until(lambda: run(server, "INFO", "stats")["evicted_keys"])
            run(server, "CONFIG", "SET", "maxmemory", 0)
            evicted = run(server, "INFO", "stats")["evicted_keys"]
            await pass_a_second()
            assert bool(await accepted(job)) != reported
    assert (f"EVICTED {evicted} keys" in caplog.text) == reported


@pytest.mark.parametrize("fault", ["silent", "cut"])
async def test_a_promoted_replica_has_every_acknowledged_operation(primary, fault):
    async with Proxy(primary.port) as proxy, contextlib.AsyncExitStack() as stack:
        replica = await asyncio.to_thread(stack.enter_context, replica_of(primary, proxy.port))
        async with opened(primary.url) as (_, job):
            handles = [await job.defer(Job()) for _ in range(100)]
            if fault == "silent":
                for link in proxy.links:
                    link.silent = True
            else:
                await proxy.__aexit__()
            handles += [await accepted(job) for _ in range(100)]
            primary.kill()
        run(replica, "REPLICAOF", "NO", "ONE")

        assert (await stored(replica.url)).keys() == {handle.id for handle in handles if handle}
        async with opened(replica.url) as (app, job), app.worker():  # it has no replica of its own
            await (await job.defer(Job())).result(PATIENCE)


async def test_one_wait_serves_a_batch_and_a_lone_server_gets_none(primary):
    async with opened(primary.url) as (_, job):
        await job.defer(Job())
        assert calls(primary, "wait") == 0
        with replica_of(primary):
            await pass_a_second()
            await job.defer_many([Job()] * 2)  # loads the script for batches
            before = calls(primary, "wait")
            await job.defer_many([Job()] * 500)
            assert calls(primary, "wait") == before + 1
            await asyncio.gather(*(job.defer(Job()) for _ in range(64)))
            assert calls(primary, "wait") <= before + 5


async def test_a_repeat_of_an_unconfirmed_key_is_not_acknowledged(primary, replica, short_wait):
    async with opened(primary.url) as (_, job), opened(primary.url) as (_, elsewhere):
        short_wait()
        with frozen(replica):
            for caller in (job, elsewhere):
                with pytest.raises(duly.StoreUnavailable, match="confirmed a write within"):
                    await caller.defer(Job(), key="once")
            with pytest.raises(duly.StoreUnavailable, match="until one catches up"):
                await job.defer(Job())
        short_wait(4)
        after = await until(lambda: accepted(job), "the replica to catch up")
        first = await job.defer(Job(), key="once")
    assert first.replayed
    assert (await stored(primary.url)).keys() == {first.id, after.id}


@pytest.mark.parametrize("write", ["cancel", "hold", "document", "claim"])
async def test_other_writes_wait_for_a_replica_too(primary, replica, short_wait, write):
    async with opened(primary.url) as (app, job):
        handle = await job.defer(Job())
        store = await runtime_of(app).store()
        writes = {
            "cancel": handle.cancel,
            "hold": lambda: store.place_hold(handle.id, "a dispute", "me"),
            "document": lambda: store.write_document(Document("kind", "name", "")),
            "claim": lambda: claim(store),
        }
        short_wait()
        with frozen(replica):
            with pytest.raises(duly.StoreUnavailable, match="confirmed a write within"):
                await writes[write]()
            assert (await handle.status()).id == handle.id


@pytest.mark.parametrize("restart", [False, True], ids=["same primary", "restarted primary"])
async def test_a_new_process_waits_a_while_for_a_replica_that_has_gone(
    primary, replica, monkeypatch, caplog, restart
):
    await stored(primary.url)
    replica.kill()
    if restart:
        primary.restart()
    await until(lambda: not run(primary, "INFO", "replication")["connected_slaves"])
    async with opened(primary.url) as (app, job):
        with pytest.raises(duly.StoreUnavailable, match=r"lost its replica.*30 s at most"):
            await job.defer(Job())
        assert await app.search() == []
        monkeypatch.setattr("duly.store.redis.replicas.MISSING_SECONDS", 1)
        await until(lambda: accepted(job), "the primary to go on alone")
    assert "goes on without a replica" in caplog.text


async def test_an_attempt_outlasts_a_replicas_restart_and_runs_once(primary, replica):
    attempts, finish = [], asyncio.Event()

    async def handler():
        attempts.append(1)
        await finish.wait()

    async with opened(primary.url, handler) as (app, job), app.worker():
        handle = await job.defer(Job())
        await until(lambda: attempts)
        replica.kill()
        await pass_a_second()
        finish.set()
        await pass_a_second()
        assert (await handle.status()).state is duly.State.RUNNING
        await asyncio.to_thread(replica.start)
        await handle.result(PATIENCE)
    assert attempts == [1]


async def test_a_backup_is_not_taken_for_a_replica(primary, redis_program, tmp_path):
    run(primary, "CONFIG", "SET", "repl-diskless-sync-delay", 1)
    command = ["-p", str(primary.port), "--rdb", tmp_path / "dump.rdb"]
    async with opened(primary.url) as (_, job):
        backup = await asyncio.create_subprocess_exec(
            redis_program.with_name("redis-cli"), *command
        )
        while backup.returncode is None:
            await job.defer(Job())
        await pass_a_second()
        await job.defer(Job())
    assert (backup.returncode, calls(primary, "wait")) == (0, 0)


async def test_a_volatile_store_waits_for_no_replica(primary, replica):
    async with opened(f"{primary.url}?volatile=true") as (_, job):
        with frozen(replica):
            assert await accepted(job)


async def test_replicas_without_the_wait_command_are_refused(primary, replica):
    run(primary, "ACL", "SETUSER", "default", "-wait")
    with pytest.raises(duly.StoreError, match="allow the user INFO, WAIT"):
        await stored(primary.url)


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.integers(0, 20)), max_size=30))
def test_no_process_writes_alone_until_a_replica_has_been_missed_for_30_seconds(checks):
    from duly.store.redis.replicas import Replicas

    processes = [Replicas("the store") for _ in range(3)]
    note, now, had_replica, missed_at = "", 1, False, None
    for which, online, seconds in checks:
        now += seconds
        facts = {"role": "master", "master_replid": "a", "server_time_usec": str(now * 10**6)}
        if online:
            facts["slave0"] = "ip=127.0.0.1,port=1,state=online,offset=1,lag=0"
        had_replica, missed_at = had_replica or online, None if online else missed_at or now
        process = processes[which]
        note = process.observe(facts, note)
        assert process.online == online
        assert bool(process.refusal) == (had_replica and not online and now - missed_at < 30)
