"""Accepts gRPC's connections, and relays their bytes to the library's port on loopback.

grpcio can neither cap the bytes that it buffers nor close one connection to make room for another.
Its own cap on connections would turn health checks away.
"""

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import Iterator
from typing import cast
from urllib.parse import unquote

MAX_CONNECTIONS = 500
MAX_ARRIVING_BYTES = 64 * 2**20
_CHECK_EVERY_BYTES = 2**20
_BACKLOG = 2048


class _End(asyncio.Protocol):
    """Writes what it reads to the other end, no faster than that takes it."""

    transport: asyncio.Transport
    other: "_End | None" = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other:
            self.other.transport.close()


class RelayedConnection(_End):
    """A client's. It is `trusted` once a call of Duly's own service has succeeded on it."""

    def __init__(self, relay: "Relay") -> None:
        self._relay = relay
        self._received = 0
        self._marks: list[int] = []  # what had been received as each arriving request began
        self.address = ""
        self.port = 0  # of the relay's own connection to the library
        self.trusted = False
        self.working = 0
        self.heard = time.monotonic()

    @property
    def held(self) -> int:
        """At most how many bytes the library holds of requests that are still arriving."""
        return self._received - self._marks[0] if self._marks else 0

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        """Count what comes in during the block as held."""
        self._marks.append(mark := self._received)
        try:
            yield
        finally:
            self._marks.remove(mark)

    def drop(self) -> None:
        """Close both ends now."""
        self._relay.forget(self)
        self._joining.cancel()
        self.transport.abort()
        if self.other:
            self.other.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.address = (transport.get_extra_info("peername") or [""])[0]
        self._early = b""
        self._joining = asyncio.create_task(self._join())
        self._relay.admit(self)

    async def _join(self) -> None:
        inner, loop = _End(), asyncio.get_running_loop()
        inner.other = self
        try:
            await loop.create_connection(lambda: inner, "127.0.0.1", self._relay.inner_port)
        except OSError:
            self.drop()
            return
        self.other, self.port = inner, inner.transport.get_extra_info("sockname")[1]
        self._relay.by_port[self.port] = self
        if not self.transport.is_closing():
            self.transport.resume_reading()
            super().data_received(self._early)
        self._early = b""

    def data_received(self, data: bytes) -> None:
        if self.other is None:
            self._early += data
            self.transport.pause_reading()
        super().data_received(data)
        self._received += len(data)
        self.heard = time.monotonic()
        self._relay.count(len(data))

    def connection_lost(self, exc: Exception | None) -> None:
        self.drop()


class Relay:
    """Keeps connections and arriving bytes under their caps, by closing strangers' first."""

    def __init__(self) -> None:
        self.inner_port = 0
        self.by_port: dict[int, RelayedConnection] = {}
        self._connections: set[RelayedConnection] = set()
        self._unchecked = 0
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # A connection takes three files, and HTTP and the store need most.
        self._affordable = MAX_CONNECTIONS if files == resource.RLIM_INFINITY else files // 12

    async def listen(self, sock: socket.socket) -> asyncio.Server:
        """Accept connections until the server that is returned closes."""
        loop = asyncio.get_running_loop()
        return await loop.create_server(
            lambda: RelayedConnection(self), sock=sock, backlog=_BACKLOG
        )

    def find(self, peer: str) -> RelayedConnection | None:
        """Return the connection behind a peer that the library spells `ipv4:127.0.0.1:5000`."""
        host, _, port = unquote(peer).rpartition(":")
        return self.by_port.get(int(port)) if host.rstrip("]").endswith(":127.0.0.1") else None

    def admit(self, connection: RelayedConnection) -> None:
        if len(self._connections) >= min(MAX_CONNECTIONS, self._affordable):
            min(self._connections, key=lambda it: (it.trusted, it.working > 0, it.heard)).drop()
        self._connections.add(connection)

    def forget(self, connection: RelayedConnection) -> None:
        self._connections.discard(connection)
        if self.by_port.get(connection.port) is connection:
            del self.by_port[connection.port]

    def count(self, size: int) -> None:
        self._unchecked += size
        if self._unchecked < _CHECK_EVERY_BYTES:
            return
        self._unchecked = 0
        holders = [it for it in self._connections if it.held]
        while sum(it.held for it in holders) > MAX_ARRIVING_BYTES:
            holders.remove(largest := max(holders, key=lambda it: (not it.trusted, it.held)))
            largest.drop()

    async def close(self, seconds: float) -> None:
        """Pass on the last replies of a library that has stopped, for so long, and close all."""
        try:
            deadline = time.monotonic() + seconds
            while self._connections and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
        finally:
            for connection in list(self._connections):
                connection.drop()
