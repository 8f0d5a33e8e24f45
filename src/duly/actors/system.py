"""Spawns actors, and ends them together."""

import asyncio
from collections.abc import Callable
from typing import Self, TypeVar

from duly.actors.actor import Actor, Ref
from duly.actors.errors import ActorStopped, Losses
from duly.actors.replies import Asks
from duly.actors.runner import (
    UNWIND_SECONDS,
    OnError,
    Restarts,
    Runner,
    SystemState,
    wait_for_all,
)
from duly.model.errors import Misuse
from duly.model.time import Duration, to_seconds

M = TypeVar("M")
R = TypeVar("R")

MAX_ACTORS = 10_000_000
MAX_MAILBOX = 10_000_000


class ActorSystem:
    """The actors of one event loop. Use it in `async with`, or call `close`."""

    def __init__(self, *, grace: Duration = 1) -> None:
        self.losses = Losses()
        self._grace = to_seconds(grace, "grace")
        self._state: SystemState | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def spawn(
        self,
        factory: Callable[[], Actor[M, R]],
        *,
        name: str | None = None,
        mailbox: int = 10_000,
        on_error: OnError = "resume",
        max_restarts: int = 10,
        restart_window: Duration = 60,
    ) -> Ref[M, R]:
        """Start an actor from its class, or from a function such as `lambda: Counter(start=5)`.

        `mailbox` is how many messages may wait. After an exception the actor resumes with its
        state, restarts from `factory` with its mailbox, or stops. It also stops rather than
        restart more than `max_restarts` times within `restart_window`.
        """
        if self._closed:
            raise ActorStopped("the actor system has closed; spawn in a new one")
        if not callable(factory):
            raise Misuse("spawn takes the actor's class or a function, such as lambda: Counter(5)")
        if type(mailbox) is not int or not 1 <= mailbox <= MAX_MAILBOX:
            raise Misuse(f"mailbox must be a whole number from 1 to {MAX_MAILBOX:,}")
        window = to_seconds(restart_window, "restart_window", positive=True)
        supervisor = Restarts(on_error, max_restarts, window)
        state = self._state = self._state or SystemState(Asks(self.losses))
        state.asks.check_loop()
        if len(state.runners) >= MAX_ACTORS:
            raise Misuse(f"a system holds at most {MAX_ACTORS:,} actors; stop the finished ones")
        return Ref(Runner(state, factory, name, mailbox, supervisor))

    async def close(self) -> None:
        """Let the actors work until all are idle or the grace is over, then stop them.

        Every ask that is still open raises `ActorStopped`.
        """
        state = self._state
        if state is None:
            self._closed = True
            return
        state.asks.check_loop()
        caller, clock = {asyncio.current_task()}, state.asks.loop.time
        deadline = clock() + self._grace
        try:
            while (busy := state.tasks - caller) and clock() < deadline:
                await wait_for_all(busy, deadline - clock())
        finally:
            self._closed = True
            for runner in list(state.runners):
                runner.halt()
            state.asks.close()
        await wait_for_all(state.tasks - caller, UNWIND_SECONDS)
