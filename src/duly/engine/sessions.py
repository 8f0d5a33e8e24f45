"""Gives each event loop of each process a session of its own, opened on first use."""

import asyncio
import contextvars
import os
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable

from duly.engine.session import Session


class Sessions:
    """Connections belong to a loop, and a loop to a process, so neither is ever shared."""

    def __init__(self, open_session: Callable[[], Awaitable[Session]]) -> None:
        self._open_session = open_session
        self._open: dict[asyncio.AbstractEventLoop, tuple[Session, AsyncGenerator[None, None]]] = {}
        self._opening: dict[asyncio.AbstractEventLoop, asyncio.Task[Session]] = {}
        _everyone.add(self)

    async def get(self) -> Session:
        """Return the running loop's session."""
        loop = asyncio.get_running_loop()
        if entry := self._open.get(loop):
            return entry[0]
        if loop not in self._opening:
            self._opening[loop] = loop.create_task(self._start(loop), context=contextvars.Context())
        return await asyncio.shield(self._opening[loop])

    async def close(self) -> None:
        """Close the running loop's session, if it has one."""
        if entry := self._open.get(asyncio.get_running_loop()):
            await entry[1].aclose()

    async def _start(self, loop: asyncio.AbstractEventLoop) -> Session:
        for other in list(self._open):
            if other.is_closed() and (entry := self._open.pop(other, None)):
                entry[0].heartbeat.stop()
        try:
            session = await self._open_session()
        finally:
            del self._opening[loop]
        keeper = self._keep(loop, session)
        await anext(keeper)
        self._open[loop] = session, keeper
        return session

    async def _keep(
        self, loop: asyncio.AbstractEventLoop, session: Session
    ) -> AsyncGenerator[None, None]:
        """`asyncio.run` closes a loop's async generators last, which is the one hook at its end."""
        try:
            yield
        finally:
            self._open.pop(loop, None)
            await session.close()

    def _leave_to_parent(self) -> None:
        _inherited.append((self._open, self._opening))
        self._open, self._opening = {}, {}


_everyone: weakref.WeakSet[Sessions] = weakref.WeakSet()
# What a child of `fork` inherits stays referenced: collecting it would close the parent's sockets.
_inherited: list[object] = []


def _after_fork() -> None:
    for sessions in _everyone:
        sessions._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
