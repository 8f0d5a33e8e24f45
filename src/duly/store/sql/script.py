"""Scripts: database logic written once, for any driver, synchronous or not.

A script is a generator that yields statements and is sent their rows. Whoever runs it owns the
connection and the transaction. Shared statements are written for PostgreSQL, with `$1`
parameters and tables under `duly.`; the SQLite store translates them.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Rows: TypeAlias = Sequence[Sequence[Any]]


class Statement(NamedTuple):
    """SQL and its parameters."""

    sql: str
    parameters: Sequence[Any] = ()


Script: TypeAlias = Generator[Statement, Rows, T]


class Database(ABC):
    """How a dialect runs SQL. The parts of `SqlStore` build on this."""

    @abstractmethod
    async def transact(self, script: Script[T]) -> T:
        """Run a script in one transaction that may write."""

    @abstractmethod
    async def snapshot(self, script: Script[T]) -> T:
        """Run a script that only reads, and whose statements all see the store at one moment."""

    @abstractmethod
    async def select(self, sql: str, *parameters: Any) -> Rows:
        """Run one statement that only reads."""

    async def select_many(self, sql: str, width: int, *parameters: Any) -> Rows:
        """As `select`, for thousands of rows of `width` texts or integers, in no set order."""
        return await self.select(sql, *parameters)


def fetch(sql: str, *parameters: Any) -> Script[Rows]:
    """The script of one statement."""
    return (yield Statement(sql, parameters))


def drive(script: Script[T], execute: Callable[[Statement], Rows]) -> T:
    """Run a script on a synchronous driver."""
    try:
        statement = next(script)
        while True:
            statement = script.send(execute(statement))
    except StopIteration as end:
        result: T = end.value
        return result


async def drive_async(script: Script[T], execute: Callable[[Statement], Awaitable[Rows]]) -> T:
    """Run a script on an asynchronous driver."""
    try:
        statement = next(script)
        while True:
            statement = script.send(await execute(statement))
    except StopIteration as end:
        result: T = end.value
        return result


def load(package: str, filename: str) -> dict[str, str]:
    """Read a file of statements, each under a `-- name: ...` line."""
    text = files(package).joinpath(filename).read_text(encoding="utf-8")
    _, *parts = re.split(r"^-- name: (.+)\n", text, flags=re.MULTILINE)
    return {name: sql.strip() for name, sql in zip(parts[::2], parts[1::2], strict=True)}
