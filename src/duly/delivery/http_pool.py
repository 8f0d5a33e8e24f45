"""The HTTP sink's connections: pooled, held to the address guard, and bounded in what they read.

aiohttp dials, pools and parses, but the request is written here. Through `ClientSession`, with
redirects, cookies and decompression off, a request takes 256 microseconds of CPU instead of 138
(aiohttp 3.14, 32 at once on loopback). Nor has it a setting that bounds unrequested answers.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import lru_cache, partial
from typing import NamedTuple

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from duly.delivery.addresses import PLAINTEXT, Denied, check_literal, is_listed, resolve
from duly.delivery.replies import READ_BYTES
from duly.delivery.sinks import Undelivered

MAX_DRAIN_BYTES = 64 * 1024
MAX_DRAIN_SECONDS = 0.5
MAX_INTERIM_ANSWERS = 100
MAX_ANSWER_HEADER_BYTES = 64 * 1024  # for one; aiohttp allows 128 of them
# Many servers close a connection after 5 idle seconds, and a request that races that is lost.
_KEEP_ALIVE = 4
_NO_TIMEOUT = aiohttp.ClientTimeout()
_UNGUARDED = (
    f"aiohttp {aiohttp.__version__} does not let Duly bound what a receiver sends, so nothing is "
    "sent; upgrade Duly, or go back to an earlier aiohttp"
)


class HttpAnswer(NamedTuple):
    """`text` is the start of the body, as UTF-8."""

    status: int
    retry_after: str | None
    text: str


class _GuardedResolver(AbstractResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in await resolve(host, port)
        ]

    async def close(self) -> None:
        pass


class _OneAnswerProtocol(ResponseHandler):
    """Takes one answer for each request, and hangs up on any other.

    aiohttp would queue them without limit, even on an idle connection, where the first would pass
    for the next request's answer.
    """

    room = 0

    def feed_data(
        self, data: tuple[RawResponseMessage, aiohttp.StreamReader], size: int = 0
    ) -> None:
        if self.room:
            self.room = self.room - 1 if _is_interim(data[0]) else 0
            super().feed_data(data, size)
        elif self.transport and not self.transport.is_closing():
            self.set_exception(HttpProcessingError())  # raised after those that were taken
            self.transport.close()


def _is_interim(answer: RawResponseMessage) -> bool:
    return 100 <= answer.code < 200 and answer.code != 101


@lru_cache(maxsize=1)
def _trust(paths: ssl.DefaultVerifyPaths) -> ssl.SSLContext:
    """Loading the system's certificates takes 40 ms, so all pools with the same `paths` share them."""
    return ssl.create_default_context()


@asynccontextmanager
async def connect() -> AsyncIterator[aiohttp.BaseConnector]:
    """A pool with no cap on connections, so that a hung receiver cannot use them up."""
    tls = await asyncio.to_thread(_trust, ssl.get_default_verify_paths())
    async with aiohttp.TCPConnector(
        limit=0, resolver=_GuardedResolver(), ssl=tls, keepalive_timeout=_KEEP_ALIVE
    ) as pool:
        protocol: type[ResponseHandler] = _OneAnswerProtocol  # for which aiohttp has no argument
        pool._factory = partial(protocol, loop=asyncio.get_running_loop())
        yield pool


async def exchange(
    pool: aiohttp.BaseConnector,
    method: str,
    url: URL,
    headers: dict[str, str],
    body: bytes,
    timeout: float,
    listed_only: bool,
) -> HttpAnswer:
    """Send a request, and return its answer. Raises `Undelivered` if there is none.

    `listed_only` keeps the request to the hosts that the operator has listed as its own.
    `headers` are written as they are, so they must have been checked.
    """
    try:
        check_literal(url.raw_host or "")  # aiohttp does not ask the resolver about these
        route, host = _route(url.origin(), asyncio.get_running_loop())
        start = f"{method} {url.raw_path_qs} HTTP/1.1\r\nHost: {host}\r\n"
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        request = f"{start}{lines}Content-Length: {len(body)}\r\n\r\n".encode("ascii") + body
        with ExitStack() as cleanup:
            async with asyncio.timeout(timeout):
                if listed_only and not await is_listed(url.raw_host or "", url.port or 0):
                    raise Undelivered("http.plaintext", PLAINTEXT, retry=True)
                connection = await pool.connect(route, [], _NO_TIMEOUT)
                cleanup.callback(_close, connection, url, timeout)
                answer, content = await _ask(connection, request)
            start_of_body = b"" if content.at_eof() else await _drain(content)
            transport = connection.transport
            if transport and not transport.is_closing() and not transport.get_write_buffer_size():
                connection.release()
    except Denied as denied:
        raise Undelivered("http.denied", str(denied), retry=False) from None
    except TimeoutError:
        raise Undelivered("http.timeout", f"no answer within {timeout:g} s", retry=True) from None
    except (aiohttp.ClientError, HttpProcessingError, aiohttp.EofStream, OSError) as error:
        raise Undelivered(*_describe(error), retry=True) from None
    # Compressed bytes are no text, and could hide a secret from the scrubbing.
    text = "" if answer.compression else start_of_body.decode(errors="replace")
    return HttpAnswer(answer.code, answer.headers.get("Retry-After"), text)


@lru_cache(maxsize=512)
def _route(origin: URL, loop: asyncio.AbstractEventLoop) -> tuple[aiohttp.ClientRequest, str]:
    """What tells the pool where to dial, and the `Host` of each request there."""
    route = aiohttp.ClientRequest("POST", origin, loop=loop)
    return route, route.headers["Host"]


def _close(connection: Connection, url: URL, linger: float) -> None:
    """Closing waits for ever on a receiver that does not read. Only TLS has a limit of its own."""
    transport = connection.transport
    if transport and url.scheme == "http" and transport.get_write_buffer_size():
        asyncio.get_running_loop().call_later(linger, _drop_unsent, transport)
    connection.close()


def _drop_unsent(transport: asyncio.Transport) -> None:
    if transport.get_write_buffer_size():
        transport.abort()


async def _ask(
    connection: Connection, request: bytes
) -> tuple[RawResponseMessage, aiohttp.StreamReader]:
    protocol, transport = connection.protocol, connection.transport
    if transport is None or transport.is_closing():
        raise ConnectionResetError
    if not isinstance(protocol, _OneAnswerProtocol):
        raise Undelivered("http.unguarded", _UNGUARDED, retry=True)
    protocol.room = MAX_INTERIM_ANSWERS + 1
    protocol.set_response_params(
        read_until_eof=True, auto_decompress=False, max_field_size=MAX_ANSWER_HEADER_BYTES
    )
    transport.write(request)
    while True:
        answer, content = await protocol.read()
        if not _is_interim(answer):
            return answer, content


async def _drain(content: aiohttp.StreamReader) -> bytes:
    """Read a short body to its end, which keeps the connection, and return its start.

    The status has decided already.
    """
    start = b""
    with suppress(Exception):
        if content.is_eof():
            return content.read_nowait()[:READ_BYTES]
        async with asyncio.timeout(MAX_DRAIN_SECONDS):
            left = MAX_DRAIN_BYTES
            while left > 0 and (chunk := await content.readany()):
                left -= len(chunk)
                start += chunk[: READ_BYTES - len(start)]
    return start


def _describe(error: Exception) -> tuple[str, str]:
    """A code and a message. aiohttp's own messages quote the URL and the receiver's bytes."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            reason = getattr(error.certificate_error, "verify_message", "not verified")
            return "http.tls", f"the receiver's certificate is refused: {reason}"
        case aiohttp.ClientSSLError():
            return "http.tls", "the TLS handshake failed; does the receiver speak https?"
        case aiohttp.ClientConnectorDNSError():
            return "http.dns", "the host's name does not resolve"
        case aiohttp.ClientConnectorError():
            reason = os.strerror(error.errno) if error.errno else "no address answers"
            return "http.unreachable", f"cannot connect: {reason}"
        case HttpProcessingError():
            return "http.malformed", "the answer is not HTTP, or its headers are too large"
        case _:
            return "http.disconnected", "the connection closed before an answer came"
