"""Coalesces hints to other processes: the first goes at once, and a flood becomes a trickle."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable

from duly.store.port import Hint

_FIRST_GAP = 0.001
_LONGEST_GAP = 0.016


class Announcer:
    """Sends at most one hint in each gap, which widens for as long as hints keep coming."""

    def __init__(self, send: Callable[[Hint], Awaitable[None]]) -> None:
        self._send = send
        self._wanted = Hint(0)
        self._task: asyncio.Task[None] | None = None

    def announce(self, hint: Hint) -> None:
        """Send a hint soon."""
        self._wanted |= hint
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    async def close(self) -> None:
        """Send what is still wanted, so that a short script's operation starts at once too."""
        if self._task is not None:
            await asyncio.wait([self._task])
        await self._flush()

    async def _run(self) -> None:
        gap = _FIRST_GAP
        while await self._flush():
            await asyncio.sleep(gap)
            gap = min(gap * 2, _LONGEST_GAP)

    async def _flush(self) -> bool:
        hint, self._wanted = self._wanted, Hint(0)
        if hint:
            await self._send(hint)
        return bool(hint)
