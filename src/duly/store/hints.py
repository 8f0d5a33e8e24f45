"""Passes hints between processes: throttles those sent, and listens on a server's channel."""

import asyncio
import contextvars
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from duly.store.port import Hint
from duly.timing.rate import Rate

log = logging.getLogger("duly.store")

# A dead connection may stay silent for ever, so a quiet one has to answer a question this often.
CHECK_SECONDS = 3
_PAUSE = 0.5
_HINTS = {str(value): Hint(value) for value in range(1, 2 ** len(Hint))}

# Connects, calls its first argument once it listens and its second with each message, and raises
# when the connection dies.
Subscribe: TypeAlias = Callable[[Callable[[], None], Callable[[str], None]], Awaitable[None]]
_FIRST_GAP = 0.001
_LONGEST_GAP = 0.016


class HintChannel:
    """Signs each hint, so that a store skips its own, and subscribes again after `errors`."""

    def __init__(
        self,
        publish: Callable[[str], Awaitable[None]],
        subscribe: Subscribe,
        errors: tuple[type[Exception], ...],
    ) -> None:
        self._name = name = secrets.token_hex(8)
        self._throttle = HintThrottle(lambda hint: publish(f"{hint.value} {name}"))
        self._subscribe = subscribe
        self._errors = errors
        self._listening: asyncio.Task[None] | None = None

    def announce(self, hint: Hint) -> None:
        """Send a hint soon."""
        self._throttle.announce(hint)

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
        await self._throttle.close()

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


class HintThrottle:
    """Sends the first hint at once, then one in each gap, which widens while hints keep coming."""

    def __init__(self, send: Callable[[Hint], Awaitable[None]]) -> None:
        self._send = send
        self._wanted = Hint(0)
        self._stream = Rate(16, 0.05)  # which may leave the first gap empty every time
        self._task: asyncio.Task[None] | None = None

    def announce(self, hint: Hint) -> None:
        """Send a hint soon."""
        if hint is not self._wanted:
            self._wanted |= hint
        self._stream.note(time.monotonic())
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    async def close(self) -> None:
        """Send what is still wanted, so that a short script's operation starts at once too."""
        if self._task is not None:
            await asyncio.wait([self._task])
        await self._flush()

    async def _run(self) -> None:
        gap = _LONGEST_GAP if self._stream.reached(time.monotonic()) else _FIRST_GAP
        while await self._flush():
            await asyncio.sleep(gap)
            gap = min(gap * 2, _LONGEST_GAP)

    async def _flush(self) -> bool:
        hint, self._wanted = self._wanted, Hint(0)
        if hint:
            try:
                await self._send(hint)
            except asyncio.CancelledError:  # as `asyncio.run` ends, which is before `close`
                self._wanted |= hint
                raise
        return bool(hint)
