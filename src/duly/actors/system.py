"""Spawns actors, and ends them together."""

import asyncio
from collections.abc import Callable
from typing import Self, TypeVar

from duly.actors.actor import Actor
from duly.actors.cell import CLEAN_UP, Cell, Stage, wait_for_all
from duly.actors.errors import ActorStopped
from duly.actors.losses import Losses
from duly.actors.ref import Ref
from duly.actors.replies import Asks
from duly.actors.supervision import OnError, Supervisor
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
        self._stage: Stage | None = None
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
        supervisor = Supervisor(on_error, max_restarts, window)
        stage = self._stage = self._stage or Stage(Asks(self.losses))
        stage.asks.check_loop()
        if len(stage.cells) >= MAX_ACTORS:
            raise Misuse(f"a system holds at most {MAX_ACTORS:,} actors; stop the finished ones")
        return Ref(Cell(stage, factory, name, mailbox, supervisor))

    async def close(self) -> None:
        """Let the actors work until all are idle or the grace is over, then stop them.

        Every ask that is still open raises `ActorStopped`.
        """
        stage = self._stage
        if stage is None:
            self._closed = True
            return
        stage.asks.check_loop()
        caller, clock = {asyncio.current_task()}, stage.asks.loop.time
        deadline = clock() + self._grace
        try:
            while (busy := stage.tasks - caller) and clock() < deadline:
                await wait_for_all(busy, deadline - clock())
        finally:
            self._closed = True
            for cell in list(stage.cells):
                cell.halt()
            stage.asks.close()
        await wait_for_all(stage.tasks - caller, CLEAN_UP)
