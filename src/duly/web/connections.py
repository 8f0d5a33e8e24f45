"""Bounds what HTTP clients can hold of the server: time, connections and buffered bytes.

A connection either waits for its client or is being worked for, as in a long poll. Only one that
waits runs out of time, and at a cap the one that has waited longest makes room. So stalled clients
displace each other, and a prompt client or a probe gets through.
"""

import asyncio
import contextlib
import logging
import resource
import ssl
from asyncio.sslproto import SSLProtocol
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from duly.model.errors import DulyError
from duly.web.core.problems import Busy, TooSlow, problem

log = logging.getLogger("duly.web")

MAX_CONNECTIONS = 2048
MAX_BUFFERED = 128 * 2**20
MAX_HEAD = 64 * 1024
HEAD_SECONDS = 20  # for the handshake and the headers together, however they trickle
SILENT_SECONDS = 30  # in a body or an answer
MIN_RATE = 4096  # bytes that earn a body or an answer one more second
_SMALL = 16 * 1024  # a connection that holds no more is never refused for bytes
_PIECE = 32 * 1024  # read or written at once
_TLS_PIECE = 8 * 1024  # read at once; each connection keeps two buffers of this size
_MAX_PIPELINED = 2**20
_REPORT_SECONDS = 60
_PROBES = ("/health", "/ready")
_KEY = "duly.connection"


class Connections:
    """The connections of one server."""

    def __init__(self, app: ASGIApp, tls: ssl.SSLContext | None) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # the store and handlers need some
        self.cap = min(MAX_CONNECTIONS, files // 2) if files > 0 else MAX_CONNECTIONS
        self.tls = tls
        self.open: set[HttpConnection] = set()
        self.waiting: OrderedDict[HttpConnection, None] = OrderedDict()  # the longest wait first
        self.large: set[HttpConnection] = set()
        self.working = 0  # requests, also of clients that have left
        self.buffered = 0
        self.refused: Counter[str] = Counter()
        self.scratch = memoryview(bytearray(_PIECE))
        self._app = app
        self._quiet = 0

    @property
    def crowded(self) -> bool:
        """Whether work has taken all but the eighth of the connections that is kept for probes."""
        return self.working > self.cap - self.cap // 8

    def protocol(self, app_state: dict[str, Any], **arguments: Any) -> "HttpConnection":
        """Make the protocol for a new connection, as uvicorn asks for it."""
        return HttpConnection(self, lambda own: H11Protocol(app_state={_KEY: own}, **arguments))

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The ASGI app, within the bounds."""
        await _Exchange(self, scope["state"].pop(_KEY), receive, send).run(self._app, scope)

    def admit(self, connection: "HttpConnection") -> None:
        """Count a new connection, which at the cap takes the place of another."""
        self.open.add(connection)
        self.waiting[connection] = None
        if len(self.open) > self.cap:
            self.refused["over the cap on connections"] += 1
            next(iter(self.waiting)).drop()

    def make_room(self, asking: "HttpConnection") -> bool:
        """Turn away those that have stalled longest until the bytes fit. Says whether they do."""
        while self.buffered > MAX_BUFFERED:
            stalled = (it for it in self.waiting if it in self.large and it is not asking)
            if (oldest := next(stalled, None)) is None:
                return False
            self.refused["over the cap on buffered bytes"] += 1
            oldest.turn_away(Busy())
        return True

    def tick(self) -> None:
        """Let a second pass. Time in which a handler blocks the loop is not held against clients."""
        for connection in list(self.waiting):
            connection.seconds -= 1
            if connection.finished:
                connection.drop()
            elif connection.seconds < 0:
                self.refused["too slow"] += 1
                connection.turn_away(TooSlow())
        self._quiet -= 1
        if self.refused and self._quiet <= 0:
            counts = ", ".join(f"{count} {why}" for why, count in self.refused.items())
            log.warning("turned away HTTP clients: %s", counts)
            self.refused.clear()
            self._quiet = _REPORT_SECONDS

    def filter(self, record: logging.LogRecord) -> bool:
        """As a filter of uvicorn's log, count the warnings that any client can cause at will."""
        if record.levelno != logging.WARNING or record.module != "h11_impl":
            return True
        if record.funcName == "handle_events":
            self.refused["not speaking HTTP"] += 1
        return False


class _SmallTls(SSLProtocol):
    max_size = _TLS_PIECE  # asyncio's own 256 KiB for each connection would be 512 MiB at the cap


class HttpConnection(asyncio.BufferedProtocol):
    """Stands between a socket and uvicorn, below TLS, so that a handshake is bounded too."""

    def __init__(self, among: Connections, http: Callable[["HttpConnection"], H11Protocol]) -> None:
        self.seconds: float = HEAD_SECONDS  # for which it may still wait
        self.exchange: _Exchange | None = None
        self._among = among
        self._held = 0
        self._http = http(self)
        self._tls = among.tls and _SmallTls(
            asyncio.get_running_loop(), self._http, among.tls, cast(Any, None), server_side=True
        )
        self._next: asyncio.BaseProtocol = self._tls or self._http

    @property
    def shaking_hands(self) -> bool:
        """Whether uvicorn has yet to hear of it."""
        return self._http.transport is None

    @property
    def closing(self) -> bool:
        """Whether nothing more can be sent."""
        return self._transport.is_closing()

    @property
    def finished(self) -> bool:
        """Whether all is sent, and only a TLS farewell is awaited, which idle clients never send."""
        closed = not self.shaking_hands and self._http.transport.is_closing()
        return closed and not self._transport.get_write_buffer_size()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._next.connection_made(transport)
        self._among.admit(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._tls.get_buffer(_TLS_PIECE) if self._tls else self._among.scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self._tls:
            shaking_hands = self.shaking_hands
            self._tls.buffer_updated(nbytes)
            if shaking_hands and not self.shaking_hands and not self._http.transport.is_closing():
                cast(Any, self._http.transport).set_read_buffer_limits(_TLS_PIECE)
                self._http.transport.set_write_buffer_limits(_PIECE)
        else:
            self._http.data_received(bytes(self._among.scratch[:nbytes]))
        if self.weigh() > _MAX_PIPELINED:
            self.drop()
        self._among.make_room(self)

    def eof_received(self) -> None:
        if self._tls:
            self._tls.eof_received()

    def pause_writing(self) -> None:
        self._next.pause_writing()

    def resume_writing(self) -> None:
        self._next.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._next.connection_lost(exc)
        self._http.app_state.clear()  # a cycle would keep the buffers until the next collection

    def weigh(self) -> int:
        """Count what it holds against the cap, and return the part that the app has not read."""
        unread = held = 0
        if self in self._among.open and not self.shaking_hands:
            http = self._http
            unread = len(http.conn.trailing_data[0]) + (len(http.cycle.body) if http.cycle else 0)
            held = unread + self._transport.get_write_buffer_size()
            if self._tls and not http.transport.is_closing():
                held += http.transport.get_write_buffer_size()
        if self.exchange:
            held += self.exchange.size
        self._among.buffered += held - self._held
        self._held = held
        (self._among.large.add if held > _SMALL else self._among.large.discard)(self)
        return unread

    def wait(self, seconds: float) -> None:
        """Start to wait for the client."""
        self.seconds = seconds
        if self in self._among.open:
            self._among.waiting[self] = None

    def turn_away(self, why: DulyError) -> None:
        """End its wait: with an answer if it is in a body, and else by closing."""
        self._among.waiting.pop(self, None)
        if not (self.exchange and self.exchange.interrupt(why)):
            self.drop()
        self.weigh()

    def drop(self) -> None:
        """Close at once."""
        if self.exchange and self in self._among.waiting:
            self.exchange.interrupt(Busy())
        self._forget()
        self._transport.abort()

    def _forget(self) -> None:
        self._among.open.discard(self)
        self._among.waiting.pop(self, None)
        self.weigh()


class _Refused(BaseException):
    """Unwinds the app from its read of a body, past its own handling and logging of errors."""

    def __init__(self, why: DulyError) -> None:
        self.why = why


class _Exchange:
    """One request and its answer."""

    def __init__(
        self, among: Connections, connection: HttpConnection, receive: Receive, send: Send
    ) -> None:
        self.size = 0  # of the body and the answer, which the app holds until it returns
        self._among, self._connection = among, connection
        self._receive, self._send = receive, send
        self._more_body = True
        self._reading: asyncio.Timeout | None = None
        self._why: DulyError | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        among, connection = self._among, self._connection
        among.waiting.pop(connection, None)
        among.working += 1
        connection.exchange, connection.seconds = self, SILENT_SECONDS
        self.size = len(scope["raw_path"]) + len(scope["query_string"])
        self.size += sum(len(name) + len(text) for name, text in scope["headers"])
        try:
            if scope["path"] not in _PROBES:
                self._check_room()
            await app(scope, self._read, self._write)
        except _Refused as refused:
            self.size = 0
            refusal = problem(refused.why)
            if isinstance(refused.why, TooSlow):
                refusal.headers["Connection"] = "close"
        else:
            return
        finally:
            among.working -= 1
            if connection.exchange is self:  # or a pipelined request has begun
                connection.exchange = None
                connection.weigh()
                connection.wait(HEAD_SECONDS)
        await refusal(scope, self._receive, self._send)

    def interrupt(self, why: DulyError) -> bool:
        """Give up its bytes, and end a read of the body. Says whether there was one."""
        self.size = 0
        if self._reading is None:
            return False
        if self._why is None:
            self._why = why
            self._reading.reschedule(0)
        return True

    def _check_room(self) -> None:
        among, connection = self._among, self._connection
        connection.weigh()
        if among.crowded or (connection in among.large and not among.make_room(connection)):
            among.refused["while the server was full"] += 1
            raise _Refused(Busy())

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._among.working -= 1
        self._connection.wait(self._connection.seconds)
        try:
            yield
        finally:
            self._among.working += 1
            self._among.waiting.pop(self._connection, None)

    def _earn(self, size: int) -> None:
        self._connection.seconds = min(SILENT_SECONDS, self._connection.seconds + size / MIN_RATE)

    async def _read(self) -> Message:
        if not self._more_body:  # the app listens for a disconnect, which no client owes
            return await self._receive()
        try:
            with self._waiting(), contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as self._reading:
                    message = await self._receive()
        finally:
            self._reading = None
        if self._why:
            raise _Refused(self._why)
        if message["type"] == "http.disconnect":  # nobody is left to answer, so nothing is logged
            raise _Refused(TooSlow())
        self._more_body = message.get("more_body", False)
        size = len(message.get("body", b""))
        self.size += size
        self._earn(size)
        self._check_room()
        return message

    async def _write(self, message: Message) -> None:
        """Send in pieces, so that no buffer takes a copy of it all, and progress can be seen."""
        body = message.get("body", b"")
        if len(body) <= _PIECE:
            with self._waiting():
                await self._send(message)
            return
        self.size += len(body)
        self._connection.weigh()
        self._among.make_room(self._connection)
        for start in range(0, len(body), _PIECE):
            more = message.get("more_body", False) or start + _PIECE < len(body)
            with self._waiting():
                await self._send(
                    {**message, "body": body[start : start + _PIECE], "more_body": more}
                )
            self._earn(_PIECE)
            if self._connection.closing:
                await asyncio.sleep(0)  # uvicorn hears of it, and takes no more pieces
