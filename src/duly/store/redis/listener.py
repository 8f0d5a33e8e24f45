"""Hears messages through SUBSCRIBE, on a connection that is checked."""

import asyncio
from collections.abc import Callable

from redis.asyncio import Connection

from duly.store.channel import CHECK_SECONDS
from duly.store.redis.address import Address


async def listen(address: Address, ready: Callable[[], None], heard: Callable[[str], None]) -> None:
    """Pass on messages until the connection dies."""
    connection = address.connection()
    try:
        await _ask(connection, "SUBSCRIBE", address.channel)
        ready()
        while True:
            reply = await connection.read_response(timeout=CHECK_SECONDS)
            kind, *_, payload = reply or await _ask(connection, "PING")
            if kind == b"message":
                heard(payload.decode(errors="replace"))
    finally:
        await connection.disconnect(nowait=True)


async def _ask(connection: Connection, *command: str) -> list[bytes]:
    async with asyncio.timeout(CHECK_SECONDS):
        await connection.send_command(*command)
        reply: list[bytes] = await connection.read_response()
        return reply
