"""Hints between processes, over a server's channel that every store on it sends to and hears."""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from duly.store.announcer import Announcer
from duly.store.port import Hint

log = logging.getLogger("duly.store")

# A dead connection may stay silent for ever, so a quiet one has to answer a question this often.
CHECK_SECONDS = 3
_PAUSE = 0.5
_HINTS = {str(value): Hint(value) for value in range(1, 4)}

# Connects, calls its first argument once it listens and its second with each message, and raises
# when the connection dies.
Subscribe: TypeAlias = Callable[[Callable[[], None], Callable[[str], None]], Awaitable[None]]


class Channel:
    """Signs each hint, so that a store skips its own, and subscribes again after `errors`."""

    def __init__(
        self,
        publish: Callable[[str], Awaitable[None]],
        subscribe: Subscribe,
        errors: tuple[type[Exception], ...],
    ) -> None:
        self._name = name = secrets.token_hex(8)
        self._announcer = Announcer(lambda hint: publish(f"{hint.value} {name}"))
        self._subscribe = subscribe
        self._errors = errors
        self._listening: asyncio.Task[None] | None = None

    def announce(self, hint: Hint) -> None:
        """Send a hint soon."""
        self._announcer.announce(hint)

    def watch(self, listener: Callable[[Hint], None] | None) -> None:
        """Pass others' hints to `listener`, or with `None` stop."""
        if self._listening is not None:
            self._listening.cancel()
        if listener is not None:
            listening = self._listen(listener)
            self._listening = asyncio.create_task(listening, context=contextvars.Context())

    async def close(self) -> None:
        """Stop listening, and send what is still wanted."""
        self.watch(None)
        if self._listening is not None:
            await asyncio.wait([self._listening])
        await self._announcer.close()

    async def _listen(self, listener: Callable[[Hint], None]) -> None:
        def ready() -> None:
            listener(Hint.DUE | Hint.SOON)  # for whatever was missed

        def heard(message: str) -> None:
            hint, _, sender = message.partition(" ")
            if sender != self._name and hint in _HINTS:
                listener(_HINTS[hint])

        while True:
            try:
                await self._subscribe(ready, heard)
            except self._errors as error:
                log.debug("not listening, so only polling: %s", type(error).__name__)
            await asyncio.sleep(_PAUSE)
