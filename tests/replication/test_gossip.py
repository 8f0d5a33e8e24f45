"""Bad gossip, sent on loopback to a node of this test, and peers that misbehave."""

import asyncio
import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import duly
from duly.cluster import Cluster
from duly.cluster.port import Member
from duly.crdt import ORSet
from duly.engine.app import runtime_of
from duly.replication import Replicator, link, listener, protocol
from duly.replication.link import PeerLink
from duly.replication.protocol import Channel, Push, Traffic, encode, gossip_key
from duly.replication.replica import Replica
from tests.support.waiting import PATIENCE, until

ENTRY = Replica("other").update("s", ORSet, lambda s: s.add("x")).dumps()
PUSH = encode(Push("s", ENTRY))
LARGE = Replica("other").update("s", ORSet, lambda s: list(map(s.add, range(2000)))).dumps()


@pytest.fixture
async def node(sqlite_backend):
    async with duly.App(sqlite_backend.url) as app, contextlib.AsyncExitStack() as stack:
        replicator = Replicator(app)
        member = (await stack.enter_async_context(Cluster(app).node())).member
        secret = (await runtime_of(app).store()).hash_key

        async def dial():
            reader, writer = await asyncio.open_connection(
                *listener.split_endpoint(member.endpoint)
            )
            stack.callback(writer.close)
            return reader, writer

        async def refused():
            async def counted():
                return (await replicator.status()).refused

            assert await until(counted, "a refusal") == 1
            assert not list(await replicator.get("s", ORSet))

        yield SimpleNamespace(
            replicator=replicator,
            member=member,
            secret=secret,
            key=gossip_key(secret),
            dial=dial,
            refused=refused,
        )


class Tap:
    """Stands before a writer, and keeps what passes."""

    def __init__(self, writer):
        self.writer, self.heard, self.alter = writer, b"", lambda data: data

    def write(self, data):
        self.heard += data
        self.writer.write(self.alter(data))


async def as_peer(node):
    reader, writer = await node.dial()
    tap = Tap(writer)
    return await Channel.open(reader, tap, node.key, node.member.id, dialled=True), tap


@contextlib.asynccontextmanager
async def linked_to(serve, key=b"key"):
    writers = []

    async def keep(reader, writer):
        writers.append(writer)
        await serve(reader, writer)

    server, traffic = await asyncio.start_server(keep, "127.0.0.1", 0), Traffic()
    endpoint = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    way = PeerLink(Member("peer", "peer", endpoint=endpoint), key, traffic)
    try:
        yield way, traffic
    finally:
        way.close()
        server.close()
        for writer in writers:
            writer.close()


async def test_a_peer_is_heard_and_no_key_travels(node):
    peer, tap = await as_peer(node)
    peer.send(PUSH)
    assert await peer.receive() == b""
    assert list(await node.replicator.get("s", ORSet)) == ["x"]
    assert node.key not in tap.heard
    assert node.secret not in tap.heard


async def test_no_value_or_name_can_be_read_on_the_wire_in_either_direction(node):
    planted = Replica("other").update("plans", ORSet, lambda s: s.add("hunter2-planted")).dumps()
    reader, writer = await node.dial()
    answers, feed = bytearray(), reader.feed_data
    reader.feed_data = lambda data: (answers.extend(data), feed(data))
    peer = await Channel.open(reader, tap := Tap(writer), node.key, node.member.id, dialled=True)
    sizes = [peer.send(encode(Push("plans", planted))) for _ in range(2)]
    first, second = tap.heard[-sum(sizes) : -sizes[1]], tap.heard[-sizes[1] :]
    peer.send(encode(protocol.Fetch("plans", None)))
    assert b"hunter2-planted" in [await peer.receive() for _ in range(3)][-1]
    assert len(answers) > len(planted)
    for word in (b"hunter2", b"plans"):
        assert word not in tap.heard + answers
    assert first[20:-16] != second[20:-16], "a nonce was used twice"


async def test_without_the_cipher_values_are_local_and_a_node_is_refused(
    sqlite_backend, monkeypatch
):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers.aead", None)
    async with duly.App(sqlite_backend.url) as app:
        await Replicator(app).update("s", ORSet, lambda s: s.add("x"))
        with pytest.raises(duly.Misuse, match="needs cryptography; run pip install"):
            async with Cluster(app).node():
                pass


async def test_a_large_state_is_merged_while_the_loop_runs_and_is_seen_whole(node, monkeypatch):
    begun, gate, absorb = threading.Event(), threading.Event(), Replica.absorb

    def held(*arguments):
        begun.set()
        assert gate.wait(PATIENCE), "the loop stood still"
        return absorb(*arguments)

    monkeypatch.setattr(Replica, "absorb", held)
    peer, _ = await as_peer(node)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    crowding = asyncio.create_task(asyncio.to_thread(gate.wait, PATIENCE))
    peer.send(encode(Push("s", LARGE)))
    await until(begun.is_set, "the merge to begin")
    reading = asyncio.create_task(node.replicator.get("s", ORSet))
    assert not (await asyncio.wait([reading], timeout=0.05))[0]
    gate.set()
    assert set(await reading) == set(range(2000))
    assert await peer.receive() == b""
    assert await crowding


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", b"duly-gossip/2\n" + b"\x01" * 36])
async def test_a_stranger_is_refused_before_any_body(node, monkeypatch, data):
    monkeypatch.setattr(listener, "GREETING_SECONDS", 3600)
    (await node.dial())[1].write(data)
    await node.refused()


@pytest.mark.parametrize("wrong", ["key", "node"])
async def test_another_stores_key_or_another_nodes_id_is_refused(node, wrong):
    key, to = (b"other", node.member.id) if wrong == "key" else (node.key, "other")
    with pytest.raises((EOFError, OSError)):
        await Channel.open(*await node.dial(), key, to, dialled=True)
    await node.refused()


@pytest.mark.parametrize(
    "body",
    [
        b"",
        PUSH[:-1],
        encode(["Shout", "s"]),
        encode(Push("s", ENTRY[:-5])),
        encode(Push("s", ENTRY.replace(b'"v":1', b'"v":2'))),
        encode(Push("s" * 100_000, ENTRY)),
        encode(Push("s", LARGE.replace(b'"1999"', b'"19x9"'))),
    ],
    ids=["empty", "cut", "unknown", "cut state", "later version", "long key", "large"],
)
async def test_a_malformed_message_is_refused(node, body):
    peer, _ = await as_peer(node)
    peer.send(body)
    await node.refused()


async def test_an_altered_message_is_refused(node):
    peer, tap = await as_peer(node)
    tap.alter = lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:]
    peer.send(PUSH)
    await node.refused()


async def test_an_oversized_message_is_refused_by_its_header(node):
    peer, tap = await as_peer(node)
    tap.alter = lambda data: data[:20]
    peer.send(bytes(protocol.MAX_FRAME + 1))
    await node.refused()


async def test_a_recorded_conversation_is_refused(node):
    peer, tap = await as_peer(node)
    tap.alter = lambda _: b""
    peer.send(PUSH)
    (await node.dial())[1].write(tap.heard)
    await node.refused()


async def test_silent_strangers_make_way_for_a_peer(node, monkeypatch):
    monkeypatch.setattr(listener, "MAX_STRANGERS", 2)
    monkeypatch.setattr(listener, "GREETING_SECONDS", 3600)
    for _ in range(2):
        await (await node.dial())[0].read(1)
    peer, _ = await as_peer(node)
    await node.refused()
    peer.send(PUSH)
    assert await peer.receive() == b""


async def test_a_recorded_acknowledgement_acknowledges_nothing():
    async def repeating(reader, writer):
        tap = Tap(writer)
        peer = await Channel.open(reader, tap, b"key", "peer", dialled=False)
        await peer.receive()
        tap.heard = b""
        peer.send(b"")
        await peer.receive()
        writer.write(tap.heard)

    async with linked_to(repeating) as (way, traffic):
        assert await way.send(PUSH) == b""
        assert await way.send(PUSH) is None
        assert traffic.refused == 1


async def test_the_queue_of_a_frozen_peer_is_bounded():
    async with linked_to(lambda *_: asyncio.sleep(0)) as (way, traffic):
        answers = [way.send(PUSH) for _ in range(link.MAX_QUEUED + 10)]
        assert sum(answer.done() for answer in answers) == traffic.dropped == 10


async def test_an_unreachable_peer_is_logged_once_with_the_remedy(monkeypatch, caplog):
    monkeypatch.setattr(link, "_WARN_SECONDS", 0)
    monkeypatch.setattr(link, "_REDIAL_SECONDS", 0)

    async def hang_up(_, writer):
        writer.close()

    async with linked_to(hang_up) as (way, _):
        assert [await way.send(PUSH) for _ in range(3)] == [None] * 3
    assert caplog.text.count("DULY_GOSSIP") == 1
