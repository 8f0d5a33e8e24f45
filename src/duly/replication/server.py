"""Serves one replica on one event loop: its actor, its listener, its peers and their repair."""

import asyncio
import contextlib
import contextvars
import logging
import os
import random
import secrets
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any

from duly.actors import ActorStopped, ActorSystem
from duly.cluster.port import Member
from duly.crdt import MalformedState
from duly.engine.runtime.session import Session
from duly.model.errors import DulyError
from duly.replication.link import PeerLink
from duly.replication.listener import Listener, bind, count_refusal
from duly.replication.protocol import (
    DIGESTS,
    Compare,
    Fetch,
    Push,
    Traffic,
    Unacceptable,
    cipher,
    decode,
    encode,
    gossip_key,
)
from duly.replication.quorum import Consistency, Peers, Quorum
from duly.replication.replica_actor import (
    Command,
    Delete,
    Differ,
    Digest,
    Read,
    ReplicaActor,
    Summarize,
    Update,
)

log = logging.getLogger("duly.replication")

REPAIR_SECONDS = 1.0
# Digests differ while a delta is on its way, which is no reason to send a whole state. So a key
# that has just changed is spared, until it has differed from a peer's so many times in a row.
_SPARED_ROUNDS = 4
_FLUSH_SECONDS = 0.5
_ASK_SECONDS = 60  # it waits for nobody, so only a blocked loop takes this long


class ReplicaServer:
    """It ends with its session. Only `watching` may be used from another thread."""

    def __init__(self, session: Session, expected: Callable[[], bool]) -> None:
        self.session = session
        self.peers = Peers(expected)
        self.traffic = Traffic()
        self._watchers: dict[str, set[Callable[[], None]]] = {}
        self._watchers_lock = threading.Lock()
        self._pid = os.getpid()
        self._closed = False
        self._key = gossip_key(session.store.hash_key)
        self._system = ActorSystem()
        actor = partial(ReplicaActor, secrets.token_hex(8), self.peers, self._announce)
        self._actor = self._system.spawn(actor, name="replicator", mailbox=100_000)
        self._listener: Listener | None = None
        self._repairs: dict[str, asyncio.Task[None]] = {}
        session.spawn(self._close_with_session())

    @property
    def open(self) -> bool:
        return not (self._closed or self.session.closing.is_set()) and self._pid == os.getpid()

    async def read(self, read: Read, consistency: Consistency, timeout: float) -> Any:
        if consistency != "local":
            fetch = Fetch(read.key, await self._ask(Digest(read.key)))
            quorum = Quorum(self.peers, encode(fetch))
            await self._reach(quorum, consistency, timeout, partial(self._absorb, read.key))
        return await self._ask(read)

    async def write(self, write: Update | Delete, consistency: Consistency, timeout: float) -> None:
        quorum: Quorum | None = await self._ask(write)
        if consistency == "local":
            return
        if quorum is None:  # it changed nothing here, but the others may not have come as far
            whole = await self._ask(Fetch(write.key, None))
            request = Push(write.key, whole) if whole else Compare(b"")
            quorum = Quorum(self.peers, encode(request))
        await self._reach(quorum, consistency, timeout)

    @contextlib.contextmanager
    def watching(self, key: str, watcher: Callable[[], None]) -> Iterator[None]:
        """Call `watcher` when the key changes, and at the end."""
        with self._watchers_lock:
            self._watchers.setdefault(key, set()).add(watcher)
        try:
            yield
        finally:
            with self._watchers_lock:
                self._watchers[key].remove(watcher)
                if not self._watchers[key]:
                    del self._watchers[key]

    async def listen(self, member_id: str, host: str | None) -> str:
        cipher()  # a missing library stops the node now, not at its first peer
        sock, endpoint = bind(host)
        if self._listener:
            self._listener.close()
        self._listener = Listener(self._key, member_id, self._ask, self.traffic)
        await self._listener.start(sock)
        self.peers.seen, self.peers.member = False, True
        return endpoint

    def set_members(self, others: Sequence[Member]) -> None:
        if not self.open:
            return
        links, replicas = self.peers.links, {m.id: m for m in others if m.endpoint}
        for node in links.keys() - (replicas.keys() if self.peers.seen else set()):
            self._forget(node)
        for node in replicas.keys() - links.keys():
            links[node] = link = PeerLink(replicas[node], self._key, self.traffic)
            repair = self._keep_repairing(link)
            self._repairs[node] = asyncio.create_task(repair, context=contextvars.Context())
        self.peers.seen = True

    def leave(self) -> None:
        """The peers are kept, since work that is ending may still write."""
        self.peers.member = False
        for task in self._repairs.values():
            task.cancel()

    def _forget(self, node: str) -> None:
        self.peers.links.pop(node).close()
        self._repairs.pop(node).cancel()

    def _ask(self, message: Command) -> "asyncio.Future[Any]":
        return self._actor.ask(message, _ASK_SECONDS)

    def _announce(self, key: str) -> None:
        for watcher in list(self._watchers.get(key, ())):
            watcher()

    async def _reach(
        self,
        quorum: Quorum,
        consistency: Consistency,
        timeout: float,
        accept: Callable[[bytes], Awaitable[bool]] | None = None,
    ) -> None:
        await quorum.reach(consistency, timeout, accept)
        if self._closed:  # which forgets the peers, and so leaves nobody to wait for
            raise ActorStopped("the app closed before enough nodes had answered")

    async def _absorb(self, key: str, entry: bytes) -> bool:
        try:
            if entry:
                await self._ask(Push(key, entry))
        except MalformedState as error:
            count_refusal(self.traffic, error)
            return False
        return True

    async def _keep_repairing(self, link: PeerLink) -> None:
        """The more peers, the longer the pause: a node compares about once a second in all."""
        await asyncio.sleep(random.uniform(0, max(len(self.peers.links) - 4, 0)))
        spared: dict[str, int] = {}
        while True:
            try:
                await self._repair(link, spared)
            except Unacceptable as error:
                count_refusal(self.traffic, error)
            except DulyError as error:
                log.warning("could not repair with the node %r: %s", link.member.name, error)
            await asyncio.sleep(REPAIR_SECONDS * len(self.peers.links) * random.uniform(0.5, 1))

    async def _repair(self, link: PeerLink, spared: dict[str, int]) -> None:
        reply = await link.send(encode(Compare(await self._ask(Summarize()))))
        differing = await self._ask(Differ(decode(DIGESTS, reply))) if reply else {}
        rounds = {key: spared.get(key, 0) + 1 for key, recent in differing.items() if recent}
        spared.clear()
        spared.update((key, count) for key, count in rounds.items() if count < _SPARED_ROUNDS)
        keys = [key for key in differing if key not in spared]
        random.shuffle(keys)  # so that one which cannot be sent holds up no other for ever
        for key in keys:
            if (theirs := await link.send(encode(Fetch(key, None)))) is None:
                return
            self.traffic.repaired += 1
            await self._absorb(key, theirs)
            if (ours := await self._ask(Fetch(key, None))) not in (b"", theirs):
                await link.send(encode(Push(key, ours)))

    async def _close_with_session(self) -> None:
        try:
            await self.session.closing.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_SECONDS):
                    for link in list(self.peers.links.values()):
                        await link.idle.wait()
        finally:
            self._closed = True
            if self._listener:
                self._listener.close()
            for node in list(self.peers.links):
                self._forget(node)
            for key in list(self._watchers):
                self._announce(key)
            await self._system.close()
