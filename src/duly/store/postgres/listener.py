"""Hears messages through LISTEN, on a connection that is checked."""

import asyncio
import contextlib
from collections.abc import Callable

from duly.store.channel import CHECK_SECONDS
from duly.store.postgres.address import Address
from duly.store.postgres.pool import connect


def channel(address: Address) -> str:
    """Each schema has a channel of its own."""
    return f"{address.schema}_wake"


async def listen(address: Address, ready: Callable[[], None], heard: Callable[[str], None]) -> None:
    """Pass on messages until the connection dies."""

    def notified(connection: object, pid: int, name: str, payload: object) -> None:
        heard(str(payload))

    connection = await connect(address, "duly-listen", prepared=True)
    try:
        lost = asyncio.Event()
        connection.add_termination_listener(lambda _: lost.set())
        async with asyncio.timeout(CHECK_SECONDS):
            await connection.add_listener(channel(address), notified)
        ready()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(lost.wait(), CHECK_SECONDS)
            async with asyncio.timeout(CHECK_SECONDS):
                await connection.execute("SELECT 1")
    finally:
        connection.terminate()
