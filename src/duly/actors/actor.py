"""The class that users subclass."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Generic, TypeVar

from duly.actors.ref import Ref
from duly.actors.replies import Reply
from duly.model.errors import Misuse

if TYPE_CHECKING:
    from duly.actors.cell import Cell

M = TypeVar("M")
R = TypeVar("R")


class Actor(ABC, Generic[M, R]):
    """Private state that takes messages of type `M`, one at a time, and answers with `R`."""

    _duly_cell: "Cell[M, R] | None" = None

    @abstractmethod
    async def receive(self, message: M) -> R | None:
        """Handle one message. What it returns or raises answers an ask.

        Once it has read `self.reply_to`, returning `None` leaves the ask open.
        """

    @property
    def reply_to(self) -> Reply[R]:
        """The asker of the current message. Read it in `receive`, to answer later or elsewhere."""
        return self._spawned().take_reply()

    @property
    def ref(self) -> Ref[M, R]:
        """This actor's own address."""
        return Ref(self._spawned())

    def _spawned(self) -> "Cell[M, R]":
        if self._duly_cell is None:
            raise Misuse("ref and reply_to exist once the actor is spawned; use them in receive")
        return self._duly_cell
