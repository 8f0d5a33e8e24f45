"""What Duly needs from a user's connection, whichever driver or ORM it belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from duly.store.sql.script import Script

T = TypeVar("T")

ALREADY_BEGUN = (
    "this connection is already inside a transaction block, which Duly could not commit; "
    "call ctx.transaction first, and open such blocks after it"
)


class BlockingRunner(Protocol):
    """Runs a blocking function on the thread, or in the greenlet, that a connection belongs to."""

    def __call__(self, function: Callable[[], T], /) -> Awaitable[T]: ...


class Link(ABC):
    """A user's connection. Only a handler's transaction is ever begun or ended through it."""

    dialect = "postgresql"
    # What owns the transaction, however it was wrapped. Two links to it share this object.
    identity: object
    # Keeps other writers out during a commit. An ORM's commit goes without, as its hooks may write.
    around_commit: Callable[[], AbstractContextManager[None]] = nullcontext

    @abstractmethod
    async def run(self, script: Script[T]) -> T:
        """Run a script, in whatever transaction is open."""

    @abstractmethod
    async def join(self) -> bool:
        """Open a transaction if a write would. False if each statement commits by itself."""

    @abstractmethod
    async def begin(self) -> None:
        """Open a transaction for `commit` or `rollback` to end."""

    async def has_begun(self) -> bool:
        """Whether the server has a transaction open for it already."""
        return False

    async def flush(self) -> None:  # noqa: B027
        """Send the writes that an ORM holds back."""

    @abstractmethod
    async def commit(self) -> None:
        """Commit what `begin` opened."""

    @abstractmethod
    async def rollback(self) -> None:
        """Roll back what `begin` opened."""

    def cut(self) -> None:  # noqa: B027
        """From any thread, give up SQLite's write lock and refuse writes until `rollback`."""
