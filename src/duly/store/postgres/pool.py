"""Connections to PostgreSQL, direct or through a pooler: a pool of them, and one that listens."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import asyncpg

from duly.model.errors import StoreUnavailable
from duly.store.hints import CHECK_SECONDS
from duly.store.postgres.address import Address
from duly.store.postgres.errors import explain
from duly.store.postgres.hosts import CALL_SECONDS, DRIVER_ERRORS, Connection, Hosts
from duly.store.postgres.idle import Idle

T = TypeVar("T")

_UNWATCHED = contextlib.nullcontext()
_FOR_A_WORKER = 4


class Pool:
    """Lends connections, and drops any that comes back in doubt.

    asyncpg's own pool spends a task on each release, and waits on the network to cancel a call,
    which is unbounded when the server has gone silent.
    """

    def __init__(self, hosts: Hosts, size: int, name: str, setup: str = "") -> None:
        self._hosts = hosts
        self._name = name
        self._setup = setup
        self.size = size
        self._lent = 0
        self._surplus = 0  # places in the room that go when they are next taken
        self._room = asyncio.Semaphore(size)
        self._idle: Idle[Connection] = Idle(lambda connection: connection.terminate())
        self._closed = False

    @property
    def direct(self) -> bool:
        """Whether a connection is known to stay with one server process."""
        return self._hosts.pooled is False

    def resize(self, size: int) -> None:
        """Lend up to so many from now on."""
        self._surplus += self.size - size
        self.size = size
        while self._surplus < 0:
            self._surplus += 1
            self._room.release()
        self._idle.trim(size - self._lent)

    def borrow(self) -> "_Loan":
        """Lend a connection. A transaction left open on it is rolled back by closing it."""
        return _Loan(self)

    async def acquire(self) -> Connection:
        """Wait for room, and return a connection that must be released."""
        await self._room.acquire()
        while self._surplus:
            self._surplus -= 1
            await self._room.acquire()
        self._lent += 1
        try:
            return await self._take()
        except BaseException:
            self._lent -= 1
            self._room.release()
            raise

    def release(self, connection: Connection, reusable: bool) -> None:
        """Take a connection back."""
        self._lent -= 1
        self._room.release()
        reusable = reusable and self._lent < self.size
        if connection.is_closed():
            self.forget()  # the server has restarted, most likely
        elif reusable and not self._closed and not connection.is_in_transaction():
            self._idle.put(connection)
        else:
            connection.terminate()

    async def call(
        self, work: Callable[[Connection], Awaitable[T]], repeat: Callable[[], bool] = lambda: True
    ) -> T:
        """Do some work in bounded time, and once more if the connection broke and `repeat` allows."""
        try:
            with self._hosts.watching() if self._hosts.several else _UNWATCHED:
                async with asyncio.timeout(CALL_SECONDS):
                    try:
                        async with self.borrow() as connection:
                            return await work(connection)
                    except DRIVER_ERRORS as error:
                        if not isinstance(explain(error), StoreUnavailable) or not repeat():
                            raise
                    self.forget()
                    async with self.borrow() as connection:
                        return await work(connection)
        except DRIVER_ERRORS as error:
            if isinstance(error, TimeoutError):
                self.forget()
            raise explain(
                error, self._hosts.address.label, pooled=bool(self._hosts.pooled)
            ) from None

    def forget(self) -> None:
        """Close the idle connections."""
        self._idle.trim()

    def close(self) -> None:
        """Close the idle connections, and each other one as it comes back."""
        self._closed = True
        self.forget()

    async def _take(self) -> Connection:
        if self._closed:
            raise StoreUnavailable("the store is closed; use the app inside `async with app`")
        while connection := self._idle.take():
            if not connection.is_closed():
                return connection
        connection = await self._hosts.connect(self._name)
        try:
            if self._setup and self.direct:
                await connection.execute(self._setup)
        except BaseException:
            connection.terminate()
            raise
        return connection


class _Loan:
    """Not a generator, since `asyncio.run` closes those while the last writes are on their way."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def __aenter__(self) -> Connection:
        self._connection = await self._pool.acquire()
        return self._connection

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # After an error from the server, the connection is in a known state.
        self._pool.release(
            self._connection, error is None or isinstance(error, asyncpg.PostgresError)
        )


def channel(address: Address) -> str:
    """Each schema has a channel of its own."""
    return f"{address.schema}_wake"


async def listen(hosts: Hosts, ready: Callable[[], None], heard: Callable[[str], None]) -> None:
    """Pass on what LISTEN hears until the connection dies."""

    def notified(connection: object, pid: int, name: str, payload: object) -> None:
        heard(str(payload))

    connection = await hosts.connect("duly-listen")
    try:
        lost = asyncio.Event()
        connection.add_termination_listener(lambda _: lost.set())
        async with asyncio.timeout(CHECK_SECONDS):
            await connection.add_listener(channel(hosts.address), notified)
        ready()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(lost.wait(), CHECK_SECONDS)
            async with asyncio.timeout(CHECK_SECONDS):
                await connection.execute("SELECT 1")
    finally:
        connection.terminate()


class Budget:
    """Shares an app's connections among its pool, its listener and the heartbeat's own store."""

    def __init__(self, pool: Pool) -> None:
        self.most: int | None = None
        self._pool = pool

    def share(self, *, working: bool) -> bool:
        """Fit the pool to whether a worker runs, and return whether that may listen."""
        most = self.most or (_FOR_A_WORKER if working else 1)
        listens = working and self._pool.direct and most > 2  # a pooler keeps no LISTEN
        self._pool.resize(max(most - 1 - listens, 1))
        return listens
