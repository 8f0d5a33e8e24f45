"""What only Redis can do to a store, and the shape of its keys."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, closing

import pytest

from duly.model.errors import Misuse, StoreError, StoreUnavailable
from duly.model.retention import Part
from duly.model.states import State
from duly.model.time import SECOND
from duly.store import open_store
from duly.store.port import LAST_TRY, Document, Hint, Key, Query, Served
from duly.store.redis import pool, retention
from duly.store.redis.address import Address
from duly.store.redis.safety import check_server
from duly.store.retention import Swept, Tally
from tests.store.driver import (
    HOUR,
    admission,
    admit,
    claim,
    ids,
    read,
    settle,
    settlement,
    start,
    sweep,
)
from tests.support.postgres import free_port
from tests.support.redis import RedisServer, SentinelServer
from tests.support.waiting import until

ALL_DUE = dict.fromkeys(Part, 2**62)
PASSWORD = "hunter2"
VERIFIED = {"ssl_cert_reqs": "required", "ssl_check_hostname": True}


@asynccontextmanager
async def opened(url, **options):
    store = await open_store(url, **options)
    try:
        yield store
    finally:
        await store.close()


@pytest.fixture
def backend(redis_backend):
    return redis_backend


@pytest.fixture
def server(redis_program):
    with RedisServer(requirepass=PASSWORD) as server:
        yield server


@pytest.fixture
def client(server):
    with closing(server.client()) as client:
        yield client


@pytest.fixture
async def own(server):
    """A store on a server that the test may mistreat."""
    async with opened(server.url) as store:
        yield store


def names(backend, pattern):
    return [key.decode() for key in backend.client.scan_iter(f"{backend.prefix}:{pattern}", 10_000)]


def commands(client):
    return sum(each["calls"] for each in client.info("commandstats").values())


async def test_nul_and_sixteen_digit_times_come_back_exactly(store):
    at = await store.now() // SECOND * SECOND + 10 * HOUR + 1
    [name] = await admit(store, value="a\0b", lane="\0", reference="\0", at=at)
    assert ((await read(store, name)).due, await store.referenced("\0")) == (at, name)
    assert list((await store.upcoming(["job"], 11 * HOUR, 5)).timers) == [(name, at, "job")]
    assert (await store.payloads([name]))[name].value == "a\0b"


async def test_waiting_operations_are_spread_over_buckets_and_counted(store, backend):
    await store.admit([admission(delay=(1 + n // 2) * HOUR) for n in range(100)])
    await admit(store, 3, lane="a", priority=2)
    await claim(store)
    assert [backend.client.zcard(key) for key in names(backend, "bucket:*:waiting:*")] == [2] * 50
    counts = backend.client.hgetall(f"{backend.prefix}:type:job")
    assert counts == {b"0": b"100", b"2": b"0", b"parked": b"2", b"running": b"1"}


async def test_a_claim_does_no_more_for_work_that_lies_ahead(own, client):
    async def cost():
        await admit(own, 5)
        before = commands(client)
        assert len(await claim(own)) == 5
        return commands(client) - before

    await start(own)
    alone = await cost()
    await own.admit([admission(delay=n * HOUR) for n in range(1, 2000)])
    assert await cost() < 2 * alone


async def test_calls_larger_than_one_script_are_done_whole(store):
    admitted = await admit(store, 2100)
    held = await claim(store, 2050)
    assert ids(held) == admitted[:2050]
    assert await store.renew([(each.id, each.fence) for each in held], HOUR) == [True] * 2050
    assert await store.settle([settlement(each) for each in held]) == [True] * 2050
    assert list(await store.read(admitted)) == list(await store.payloads(admitted)) == admitted
    assert ids(await store.search(Query(limit=5000))) == admitted[::-1]
    assert len({each.cursor for each in await store.feed(None, 10_000)}) == 2100 + 2 * 2050
    assert (await store.purge(admitted, ALL_DUE, "me")).tally == Tally(2050, 2050, 2050)
    assert [each.record.operation.id for each in await store.feed(None, 99)] == admitted[2050:]


async def test_large_values_are_split_by_size(store):
    value = json.dumps("x" * 2**20)
    admitted = await admit(store, 12, value=value)
    assert [(each.id, each.value) for each in await claim(store)] == [(a, value) for a in admitted]
    assert [each.value for each in (await store.payloads(admitted)).values()] == [value] * 12


async def test_a_split_claim_takes_one_last_try_and_one_burst(store):
    await admit(store, 2)
    for held in await claim(store):
        await settle(store, held, State.RETRY_SCHEDULED, rank=LAST_TRY, losses=4)
    await admit(store, 1100)
    await admit(store, 4, type="paced", priority=3)
    held = await claim(store, 2000, ["job", Served("paced", burst=2)])
    assert (len(held), sum(each.losses == 4 for each in held)) == (1103, 1)


async def test_a_long_journal_and_many_buckets_are_read_in_pages(store, backend):
    found = await read(store, *await admit(store))
    first = settlement(found, State.ACCEPTED)
    moves = [first._replace(fence=n, sequence=n + 1) for n in range(1100)]
    assert all(await store.settle(moves))
    assert [each.sequence for each in await store.journal(found.id)] == list(range(1, 1102))
    await store.admit([admission(key=Key(str(n), "", n * HOUR)) for n in range(1100)])
    await store.settle([settlement(each) for each in await claim(store, 2000)])
    await backend.advance(1100 * 3600)
    assert await store.count_expired_keys() == 1100


@pytest.mark.parametrize("interrupted", [False, True])
async def test_long_journals_are_purged_a_part_to_a_script(
    store, backend, monkeypatch, interrupted
):
    def records():
        keys = names(backend, "journal:*") + names(backend, "discarded:*")
        return sum(map(backend.client.llen, keys))

    for length, state in [(250, State.CANCELLED), *[(40, State.DEAD_LETTERED)] * 5]:
        first = settlement(await read(store, *await admit(store)), State.ACCEPTED)
        await store.settle([first._replace(fence=n, sequence=n + 1) for n in range(length)])
        await settle(store, *await claim(store), state)
    left, run, ended = [records()], store._runner.run, ids(await store.search(Query()))

    async def counting(script, *given, **how):
        if script == "purge" and interrupted and len(left) == 2:
            left.append(left[-1])
            raise StoreUnavailable("gone")
        answer = await run(script, *given, **how)
        if script == "purge":
            left.append(records())
        return answer

    monkeypatch.setattr(retention, "MOST_RECORDS", 100)
    monkeypatch.setattr(store._runner, "run", counting)
    if interrupted:
        with pytest.raises(StoreUnavailable):
            await store.purge(ended, ALL_DUE, "me")
        assert await store.feed(None, 10) == []
    swept = await store.purge([] if interrupted else ended, ALL_DUE, "me")
    assert swept == (Swept() if interrupted else Swept(6, 6, Tally(1, 1, 1, dead_letters=5)))
    assert sorted(set(left)) == [0, 68, 168, 268, 368, 468]
    assert [entry.data["dead_letters"] for entry in await store.audit_log()] == [5]
    assert names(backend, "feed*") == names(backend, "discarded*") == []


async def test_a_purge_leaves_only_tombstones_the_audit_log_and_counts(store, backend):
    [root] = await admit(store, key=Key("k", "", 0), lane="l", reference="r")
    await admit(store, correlation_id=root, lane="l")
    await settle(store, *await claim(store), outcome="1", answer="1")
    await settle(store, *await claim(store), State.DEAD_LETTERED)
    await store.purge(ids(await store.search(Query())), ALL_DUE, "me")
    await store.purge_keys(10, "me")
    left = {key.split(":")[1] for key in names(backend, "*") if "audit" not in key}
    indexes = {key.split(":")[-1] for key in names(backend, "index:*") + names(backend, "bucket:*")}
    assert indexes == {"audit", "purged", "purges"}
    assert left - {"index", "bucket"} == {"meta", "purged", "tombstone", "type", "types"}


async def test_prefixes_keep_stores_apart(server, own):
    await admit(own)
    async with opened(f"{server.url}?prefix=other") as other:
        assert await claim(other) == []
        assert other.hash_key != own.hash_key


@pytest.mark.parametrize("write", ["SET {} 1", "HSET {} a 1", "HSET {} version 1.2.3"])
async def test_a_prefix_that_another_program_uses_is_refused(backend, write):
    key = f"{backend.prefix}:meta"
    backend.client.execute_command(*write.format(key).split())
    before = backend.client.dump(key)
    with pytest.raises(StoreError, match="another prefix"):
        await open_store(backend.url)
    assert backend.client.dump(key) == before


async def test_without_create_nothing_is_made(backend):
    with pytest.raises(StoreError, match="holds no Duly store"):
        await open_store(backend.url, create=False)
    assert backend.keys() == []


async def test_forgotten_scripts_and_a_restart_go_unnoticed(own, server, client):
    admitted = await admit(own)
    client.script_flush()
    admitted += await admit(own)
    await asyncio.to_thread(server.restart)
    assert await own.write_document(Document("kind", "name", ""))
    assert ids(await claim(own)) == admitted


async def test_a_server_that_refuses_writes_changes_nothing(own, client):
    held = await start(own)
    await admit(own)
    before = {key: client.dump(key) for key in client.scan_iter()}
    client.config_set("min-replicas-to-write", 1)
    for call in (admit(own), claim(own), settle(own, held), own.check_writable()):
        with pytest.raises(StoreUnavailable, match="replicas"):
            await call
    assert {key: client.dump(key) for key in client.scan_iter()} == before
    assert (await read(own, held.id)).state is State.RUNNING


async def test_a_batch_that_fills_the_memory_is_whole_and_a_purge_still_works(own, client):
    await settle(own, done := await start(own))
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 700_000)
    admitted = await admit(own, 1000)
    with pytest.raises(StoreUnavailable, match="maxmemory"):
        await admit(own)
    assert ids(await own.search(Query(State.ACCEPTED, limit=2000))) == admitted[::-1]
    assert (await own.purge([done.id], ALL_DUE, "me")).taken == 1


async def test_a_purge_goes_on_past_an_operation_that_has_lost_its_head(own, client):
    await admit(own, 3)
    await own.settle([settlement(each) for each in await claim(own)])
    client.delete(min(client.keys("duly:op:*")))
    await sweep(own, {Part.PAYLOAD: 2**62})
    assert [each.purged for each in await own.search(Query())] == [Part.PAYLOAD] * 2


async def test_a_replica_is_unavailable_until_it_is_the_primary(own, client):
    with RedisServer(requirepass="other") as primary:
        client.replicaof("127.0.0.1", primary.port)
        with pytest.raises(StoreUnavailable, match="replica"):
            await admit(own)
        client.replicaof("NO", "ONE")
    await admit(own)


async def test_a_frozen_or_stopped_server_is_unavailable_in_bounded_time(own, server, monkeypatch):
    monkeypatch.setattr(pool, "CALL_SECONDS", 0.2)
    os.kill(server.pid, signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    try:
        errors = await asyncio.gather(*(own.now() for _ in range(20)), return_exceptions=True)
    finally:
        os.kill(server.pid, signal.SIGCONT)
    monkeypatch.undo()
    assert await own.referenced("late answers are not taken for this one") is None
    server.stop()
    errors += await asyncio.gather(own.now(), open_store(server.url), return_exceptions=True)
    assert {type(error) for error in errors} == {StoreUnavailable}
    assert PASSWORD not in repr(errors)


async def test_a_store_that_comes_back_empty_is_made_again_loudly(own, server, client, caplog):
    async with opened(server.url, create=False) as reader:
        await admit(own)
        client.flushall()
        with pytest.raises(StoreError, match="holds no Duly store"):
            await reader.now()
        assert await admit(own) == ids(await reader.search(Query()))
    assert "EMPTY" in caplog.text and PASSWORD not in caplog.text


async def test_a_store_made_anew_by_another_process_is_refused(own, server, client):
    client.flushall()
    await (await open_store(server.url)).close()
    with pytest.raises(StoreError, match="restart this process"):
        await admit(own)


async def test_lost_writes_are_reported_and_a_cursor_skips_nothing_after_them(own, client, caplog):
    await admit(own)
    snapshot = {key: client.dump(key) for key in client.scan_iter()}
    await admit(own)
    await admit(own)
    *_, last = await own.feed(None, 10)
    client.flushall()
    for key, dump in snapshot.items():
        client.restore(key, 0, dump)
    assert await own.feed(last.cursor, 10) == []
    new = await admit(own)
    assert [each.record.operation.id for each in await own.feed(last.cursor, 10)] == new
    assert caplog.text.count("LOST at least its last 2 commits") == 1


async def test_hints_come_again_after_a_restart(own, server):
    hints = []
    own.watch(hints.append)
    await until(lambda: hints, "the listener")
    hints.clear()
    await asyncio.to_thread(server.restart)
    await until(lambda: hints, "the listener to come back")
    async with opened(server.url) as other:  # closing would give up on a slow announcement
        await until(lambda: Hint.SOON in hints or other.announce(Hint.SOON), "the hint")


async def test_only_a_policy_that_can_take_dulys_keys_is_refused(server, client):
    client.config_set("maxmemory-policy", "volatile-lru")
    await (await open_store(server.url)).close()
    client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(StoreError, match="maxmemory-policy noeviction"):
        await open_store(server.url)


async def test_redis_cluster_is_refused(redis_program):
    with RedisServer(cluster_enabled="yes", cluster_port=free_port()) as server:
        for url in (server.url, server.url.replace("/0", "/1")):
            with pytest.raises(StoreError, match=r"Redis Cluster.*fail halfway.*Sentinel"):
                await open_store(url)


@pytest.mark.parametrize(
    ("url", "tls", "expected"),
    [
        ("redis://", False, {"host": "localhost", "port": 6379, "db": 0}),
        ("REDISS+async://h:1/2?prefix=p", True, {"host": "h", "port": 1, "db": 2}),
        ("redis://a%40b:c%2F@[::1]/", False, {"host": "::1", "username": "a@b", "password": "c/"}),
        ("redis://:a,b@h?db=2&socket_timeout=5", False, {"password": "a,b", "db": 2}),
        ("valkey://h/2?db=2", False, {"host": "h", "db": 2}),
        ("valkeys://default:p@h:1", True, {"port": 1, **VERIFIED}),
        ("rediss://h?ssl_cert_reqs=CERT_REQUIRED", True, VERIFIED),
        ("rediss://h?ssl_cert_reqs=optional", True, VERIFIED),
        ("rediss://h?ssl_cert_reqs=CERT_NONE", True, {"ssl_cert_reqs": "none"}),
        ("rediss://h?ssl_check_hostname=False", True, VERIFIED | {"ssl_check_hostname": False}),
        ("redis://h?ssl=true", True, VERIFIED),
        ("redis+tls://h", True, VERIFIED),
        ("unix://me@/a%20b?db=1&password=p", False, {"path": "/a b", "db": 1, "password": "p"}),
        ("redis://h?password=a+b%2Bc", False, {"password": "a b+c"}),  # as redis-py reads it
        ("redis://:a+b@h", False, {"password": "a+b"}),
        ("redis+socket:///a", False, {"path": "/a", "db": 0}),
        ("valkeys+sentinel://:p@a,[::1]:2/name/3", True, {"password": "p", "db": 3, **VERIFIED}),
    ],
)
def test_a_url_is_read(url, tls, expected):
    address = Address.parse(url)
    assert address.tls == tls and address.options.items() >= expected.items()


@pytest.mark.parametrize(
    "url",
    [
        "rediss://h?ssl=false",
        "rediss://h?ssl_cert_reqs=required&ssl_cert_reqs=none",
        "rediss://h?ssl_cert_reqs=",
        "rediss://h?ssl_cert_reqs=none&ssl_check_hostname=true",
        "rediss://h?ssl_min_version=772",
        "redis://h?ssl_cert_reqs=required",
        "unix:///a?ssl=true",
        "unix://relative/path",
        "redis://a,b/0",
        "redis://h?sentinel_password=hunter2",
        "redis+cluster://h",
        "redis+sentinel://:hunter2@a:1,b:2",
        "redis+sentinel://:1/hunter2@a/name",
        "redis+sentinel://a,,b/name",
        "redis+sentinel://a:hunter2/name",
    ],
)
def test_a_url_that_could_be_misread_or_protect_less_than_it_asks_is_refused(url):
    with pytest.raises(Misuse, match="store URL") as caught:
        Address.parse(url)
    assert PASSWORD not in str(caught.value)


async def test_a_unix_socket_leads_to_the_database_that_the_url_names(redis_program):
    with RedisServer(unixsocket="socket", requirepass=PASSWORD) as server:
        async with opened(f"unix://{server.folder}/socket?db=2&password={PASSWORD}") as store:
            admitted = await admit(store)
        async with opened(f"valkey://:{PASSWORD}@127.0.0.1:{server.port}/2") as store:
            assert ids(await claim(store)) == admitted


def test_an_old_redis_is_refused():
    with pytest.raises(StoreError, match=r"6\.2\.14; upgrade"):
        check_server({"redis_version": "6.2.14"}, Address.parse("redis://localhost"))


def test_a_server_that_is_loading_is_not_said_to_lack_its_append_only_file():
    facts = {"redis_version": "8.0.0", "loading": "1", "aof_enabled": "0"}
    with pytest.raises(StoreUnavailable, match="loaded its data"):
        check_server(facts, Address.parse("redis://localhost"))


async def test_a_user_needs_only_its_prefix_and_a_wrong_password_is_not_shown(server, client):
    rights = ("on", ">p@ss/word", "~duly:*", "&duly:*", "+@all", "-@dangerous", "+info")
    client.execute_command("ACL", "SETUSER", "me", *rights)
    url = f"redis://me:{{}}@127.0.0.1:{server.port}/3"
    async with opened(url.format("p%40ss%2Fword")) as store:
        assert await settle(store, await start(store))
    with pytest.raises(StoreError, match="user and password") as caught:
        await open_store(url.format("hunter3"))
    assert type(caught.value) is StoreError and "hunter3" not in str(caught.value)


@pytest.mark.parametrize(
    "rest",
    [
        "/x",
        "x/0",
        "/0?prefix=a:b",
        "/0?prefix=",
        "/0?prefx=a",
        "/0?ssl_ca_certs=a",
        "/0#a",
        "?volatile=y",
        "/0/1",
        "/-1",
        "/0?db=1",
        "/0?password=other",
        "?db=",
        "/0?volatile=",
    ],
)
async def test_an_unusable_url_is_refused_without_its_password(server, rest):
    with pytest.raises(Misuse, match="store URL") as caught:
        await open_store(server.url.removesuffix("/0") + rest)
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize("option", ["ssl_ca_certs", "ssl_certfile", "ssl_keyfile"])
async def test_an_unusable_tls_file_is_named_and_the_server_not_blamed(
    redis_server, tmp_path, option
):
    (tmp_path / "garbled").write_text("not PEM")
    for name in ("missing", "garbled"):
        with pytest.raises(Misuse, match=option):
            await open_store(f"rediss://127.0.0.1:{redis_server.port}?{option}={tmp_path / name}")


@pytest.fixture
def certificate():
    """With its key, in a file that the server's own user can read."""
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /O=Duly "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    with tempfile.NamedTemporaryFile() as file:
        command = [*request.split(), "-keyout", "-"]
        file.write(subprocess.run(command, check=True, capture_output=True).stdout)
        file.flush()
        os.fchmod(file.fileno(), 0o644)
        yield file.name


async def test_tls_is_used_only_with_a_trusted_certificate(redis_program, certificate):
    port = free_port()
    url = f"rediss://127.0.0.1:{port}/0"
    with RedisServer(
        tls_port=port, tls_cert_file=certificate, tls_key_file=certificate, tls_auth_clients="no"
    ):
        with pytest.raises(StoreError, match=r"not trusted \(self.signed certificate\)"):
            await open_store(f"{url}?ssl_cert_reqs=CERT_REQUIRED")
        by_name = f"valkeys://localhost:{port}?ssl_ca_certs={certificate}"
        with pytest.raises(StoreError, match=r"not trusted \(Hostname mismatch"):
            await open_store(by_name)
        for unchecked in (f"{by_name}&ssl_check_hostname=false", f"{url}?ssl_cert_reqs=none"):
            await (await open_store(unchecked)).close()
        async with opened(f"{url}?ssl_ca_certs={certificate}&ssl_certfile={certificate}") as store:
            assert await claim(store) == []
        async with opened(f"{url}?ssl_ca_certs={certificate}") as store:
            assert await settle(store, await start(store))


async def test_sentinels_and_their_primary_are_both_reached_over_tls(redis_program, certificate):
    ports = free_port(), free_port()
    tls = {"tls_cert_file": certificate, "tls_key_file": certificate, "tls_auth_clients": "no"}
    tls |= {"tls_ca_cert_file": certificate, "tls_replication": "yes"}
    url = f"rediss+sentinel://127.0.0.1:{ports[1]}/duly"
    with (
        RedisServer(tls_port=ports[0], **tls) as primary,
        SentinelServer(primary, port=ports[0], tls_port=ports[1], **tls),
    ):
        with pytest.raises(StoreError, match=r"a Sentinel .* not trusted \(self.signed"):
            await open_store(url)
        async with opened(f"{url}?ssl_ca_certs={certificate}") as store:
            assert await settle(store, await start(store))


@pytest.mark.parametrize("missing", ["redis", "hiredis"])
async def test_a_missing_driver_is_named_with_its_remedy(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(Misuse, match=r"run pip install 'redis\[hiredis\]"):
        await open_store("redis://127.0.0.1:1")
