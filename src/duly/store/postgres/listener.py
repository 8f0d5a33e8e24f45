"""Hears hints through LISTEN, on a connection that is checked and reopened when it dies."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from duly.store.port import Hint
from duly.store.postgres.address import Address
from duly.store.postgres.pool import DRIVER_ERRORS, connect

log = logging.getLogger("duly.store")

# A dead connection may stay silent for ever, so it has to answer a question this often.
CHECK_SECONDS = 3
_PAUSE = 0.5
_HINTS = {str(value): Hint(value) for value in range(1, 4)}


def channel(address: Address) -> str:
    """Each schema has a channel of its own."""
    return f"{address.schema}_wake"


async def listen(address: Address, own: str, listener: Callable[[Hint], None]) -> None:
    """Pass on the hints that do not come from the store `own`, until cancelled."""

    def heard(connection: object, pid: int, name: str, payload: object) -> None:
        hint, _, sender = str(payload).partition(" ")
        if sender != own and hint in _HINTS:
            listener(_HINTS[hint])

    while True:
        try:
            connection = await connect(address, "duly-listen", prepared=True)
            try:
                lost = asyncio.Event()
                connection.add_termination_listener(lambda _, lost=lost: lost.set())
                async with asyncio.timeout(CHECK_SECONDS):
                    await connection.add_listener(channel(address), heard)
                listener(Hint.DUE | Hint.SOON)  # for whatever was missed
                while True:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(lost.wait(), CHECK_SECONDS)
                    async with asyncio.timeout(CHECK_SECONDS):
                        await connection.execute("SELECT 1")
            finally:
                connection.terminate()
        except DRIVER_ERRORS as error:
            log.debug("not listening, so only polling: %s", type(error).__name__)
        await asyncio.sleep(_PAUSE)
