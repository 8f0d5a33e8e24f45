"""Hears hints through SUBSCRIBE, on a connection that is checked and reopened when it dies."""

import asyncio
import logging
from collections.abc import Callable

from redis.asyncio import Connection

from duly.store.port import Hint
from duly.store.redis.address import Address
from duly.store.redis.errors import DRIVER_ERRORS

log = logging.getLogger("duly.store")

# A dead connection may stay silent for ever, so a quiet one has to answer a question this often.
CHECK_SECONDS = 3
_PAUSE = 0.5
_HINTS = {b"%d" % value: Hint(value) for value in range(1, 4)}


async def listen(address: Address, own: bytes, listener: Callable[[Hint], None]) -> None:
    """Pass on the hints that do not come from the store `own`, until cancelled."""
    while True:
        connection = address.connection()
        try:
            await _ask(connection, "SUBSCRIBE", address.channel)
            listener(Hint.DUE | Hint.SOON)  # for whatever was missed
            while True:
                heard = await connection.read_response(timeout=CHECK_SECONDS)
                kind, *_, payload = heard or await _ask(connection, "PING")
                hint, _, sender = payload.partition(b" ")
                if kind == b"message" and sender != own and hint in _HINTS:
                    listener(_HINTS[hint])
        except DRIVER_ERRORS as error:
            log.debug("not listening, so only polling: %s", type(error).__name__)
        finally:
            await connection.disconnect(nowait=True)
        await asyncio.sleep(_PAUSE)


async def _ask(connection: Connection, *command: str) -> list[bytes]:
    async with asyncio.timeout(CHECK_SECONDS):
        await connection.send_command(*command)
        reply: list[bytes] = await connection.read_response()
        return reply
