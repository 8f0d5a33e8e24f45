"""An actor's address: all that its senders may do."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from duly.model.time import Duration, to_seconds

if TYPE_CHECKING:
    from duly.actors.cell import Cell

M = TypeVar("M")
R = TypeVar("R")


@dataclass(frozen=True, repr=False)
class Ref(Generic[M, R]):
    """Sends `M` to one actor, which answers with `R`. It stays valid through restarts."""

    _cell: "Cell[M, R]"

    def __repr__(self) -> str:
        return f"<Ref {self._cell.name!r}>"

    @property
    def stopped(self) -> bool:
        """Whether the actor has ceased to take messages."""
        return self._cell.stopped

    def tell(self, message: M) -> None:
        """Send without waiting, or raise `MailboxFull`. A stopped actor drops the message."""
        self._cell.tell(message)

    def ask(self, message: M, timeout: Duration = 5) -> asyncio.Future[R]:
        """Send at once, or raise `MailboxFull`, and return the future answer.

        The future raises the handler's exception, `AskTimeout` or `ActorStopped`.
        Neither a timeout nor a cancel takes the message back.
        """
        return self._cell.ask(message, to_seconds(timeout, "timeout", positive=True))

    async def send(self, message: M) -> None:
        """Send as soon as the mailbox has room, or raise `ActorStopped`."""
        await self._cell.send(message)

    async def stop(self, grace: Duration = 1) -> None:
        """Take no more messages, work off the mailbox for at most `grace`, then cancel the rest.

        In the actor's own `receive` it returns at once, and the mailbox is dropped.
        """
        await self._cell.stop(to_seconds(grace, "grace"))
