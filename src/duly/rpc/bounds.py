"""Bounds gRPC's calls: how long a request or a reply may take, and how many are under way.

The library would read a request before any of our code runs, for as long as the client likes. So
every method is served as a stream, which is the same on the wire, and its request is read here.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from duly.rpc.relay import Relay, RelayedConnection
from duly.rpc.service import SERVICE, Context

TRANSFER_SECONDS = 30
MAX_ARRIVING = 1024
MAX_CALLS = 1024
MAX_WATCHES = 128
MAX_WORKING_BYTES = 64 * 2**20
SMALL_REQUEST = 64 * 1024
_BUSY = (("duly-code", "server.busy"), ("retry-after", "1"))


class CallCaps(grpc.aio.ServerInterceptor):
    """A health check counts against no cap that others can fill."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._arriving: dict[asyncio.Timeout, RelayedConnection] = {}  # oldest first
        self._calls = self._watches = self._bytes = 0

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if (method := await continuation(handler_call_details)) is None:
            return None
        own = handler_call_details.method.startswith(f"/{SERVICE}/")
        return grpc.stream_stream_rpc_method_handler(
            partial(self._serve, method, own), response_serializer=method.response_serializer
        )

    async def _serve(self, method: Any, own: bool, _: object, context: Context) -> None:
        if (connection := self._relay.find(context.peer())) is None:
            await context.abort(StatusCode.UNAVAILABLE, "connect to the port of --grpc-port")
        if method.stream_stream:  # reflection, whose whole conversation has the time of a request
            async with self._receiving(connection, context):
                async for reply in method.stream_stream(_requests(method, context), context):
                    await context.write(reply)
            return
        async with self._receiving(connection, context):
            data = await context.read()
        if own:
            await self._call(method, data, connection, context)
        elif method.unary_unary:
            request = await _parse(method, data, context, SMALL_REQUEST)
            await _reply(await method.unary_unary(request, context), connection, context)
        else:
            await self._watch(method, await _parse(method, data, context, SMALL_REQUEST), context)

    @contextlib.asynccontextmanager
    async def _receiving(
        self, connection: RelayedConnection, context: Context
    ) -> AsyncIterator[None]:
        """At the cap, the request that has been arriving the longest gives way."""
        if len(self._arriving) >= MAX_ARRIVING:
            slowest = self._arriving.pop(oldest := next(iter(self._arriving)))
            if not oldest.expired():
                oldest.reschedule(0)
            if not slowest.trusted:  # its other calls would fill the library's queue
                slowest.drop()
        try:
            async with asyncio.timeout(TRANSFER_SECONDS) as limit:
                self._arriving[limit] = connection
                try:
                    with connection.receiving():
                        yield
                finally:
                    self._arriving.pop(limit, None)
        except TimeoutError:
            detail = "the request did not arrive in time; send it again"
            await context.abort(StatusCode.DEADLINE_EXCEEDED, detail)

    async def _call(
        self, method: Any, data: Any, connection: RelayedConnection, context: Context
    ) -> None:
        size = len(data) if data and len(data) > SMALL_REQUEST else 0
        if self._calls >= MAX_CALLS or self._bytes + size > MAX_WORKING_BYTES:
            detail = "the server has all the calls that it can hold; try again"
            await context.abort(StatusCode.RESOURCE_EXHAUSTED, detail, _BUSY)
        self._calls += 1
        self._bytes += size
        connection.working += 1
        try:
            reply = await method.unary_unary(await _parse(method, data, context), context)
            connection.trusted = True
            await _reply(reply, connection, context)
        finally:
            self._calls -= 1
            self._bytes -= size
            connection.working -= 1

    async def _watch(self, method: Any, request: Any, context: Context) -> None:
        if self._watches >= MAX_WATCHES:
            detail = "too many clients watch this server's health; use Check"
            await context.abort(StatusCode.RESOURCE_EXHAUSTED, detail, _BUSY)
        self._watches += 1
        try:
            await method.unary_stream(request, context)
        finally:
            self._watches -= 1


async def _requests(method: Any, context: Context) -> AsyncIterator[Any]:
    while isinstance(data := await context.read(), bytes):
        yield await _parse(method, data, context, SMALL_REQUEST)


async def _parse(method: Any, data: Any, context: Context, most: int | None = None) -> Any:
    if not isinstance(data, bytes):
        await context.abort(StatusCode.INVALID_ARGUMENT, "the call has no request; send one")
    if most and len(data) > most:
        await context.abort(StatusCode.RESOURCE_EXHAUSTED, f"the request is over {most >> 10} KiB")
    try:
        return method.request_deserializer(data)
    except DecodeError:
        await context.abort(StatusCode.INVALID_ARGUMENT, "the request is not this method's message")


async def _reply(reply: Any, connection: RelayedConnection, context: Context) -> None:
    try:
        async with asyncio.timeout(TRANSFER_SECONDS):
            await context.write(reply)
    except TimeoutError:  # a client that takes no reply takes no status either
        connection.drop()
