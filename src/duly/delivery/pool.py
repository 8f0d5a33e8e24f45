"""The HTTP sink's connections: guarded, pooled, and wary of what a receiver sends back."""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from duly.delivery.addresses import Denied, check_literal, resolve
from duly.delivery.sinks import Undelivered

MAX_DRAIN_BYTES = 64 * 1024
MAX_DRAIN_SECONDS = 0.5
# Many servers close a connection after 5 idle seconds, and a request that races that is lost.
_KEEP_ALIVE = 4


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


@asynccontextmanager
async def connect() -> AsyncIterator[aiohttp.ClientSession]:
    """A session with no cap on connections, so that a hung receiver cannot use them up."""
    tls = await asyncio.to_thread(ssl.create_default_context)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, resolver=_GuardedResolver(), ssl=tls, keepalive_timeout=_KEEP_ALIVE
        ),
        headers={"User-Agent": "Duly", "Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        trust_env=False,
    ) as session:
        yield session


async def exchange(
    session: aiohttp.ClientSession,
    method: str,
    url: URL,
    headers: dict[str, str],
    body: bytes,
    timeout: float,
) -> tuple[int, str | None]:
    """The status and `Retry-After` of the answer. Raises `Undelivered` if there is none."""
    try:
        check_literal(url.raw_host or "")  # aiohttp does not ask the resolver about these
        async with asyncio.timeout(timeout):
            response = await session.request(
                method, url, headers=headers, data=body, allow_redirects=False
            )
    except Denied as denied:
        raise Undelivered("http.denied", str(denied), retry=False) from None
    except TimeoutError:
        raise Undelivered("http.timeout", f"no answer within {timeout:g} s", retry=True) from None
    except (aiohttp.ClientError, OSError) as error:
        raise Undelivered(*_describe(error), retry=True) from None
    try:
        if not response.content.is_eof():
            await _drain(response.content)
    finally:
        response.release()
    return response.status, response.headers.get("Retry-After")


async def _drain(content: aiohttp.StreamReader) -> None:
    """Read a short body to its end, which keeps the connection. The status has decided already."""
    with suppress(Exception):
        async with asyncio.timeout(MAX_DRAIN_SECONDS):
            left = MAX_DRAIN_BYTES
            while left > 0 and (chunk := await content.readany()):
                left -= len(chunk)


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
        case aiohttp.ClientResponseError():
            return "http.malformed", "the answer is not HTTP, or its headers are too large"
        case _:
            return "http.disconnected", "the connection closed before an answer came"
