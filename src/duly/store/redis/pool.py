"""Connections to Redis, opened when they are needed."""

import asyncio
import contextlib
from typing import Any

from redis import exceptions
from redis.asyncio import Connection

from duly.model.errors import StoreUnavailable
from duly.store.redis.address import Address
from duly.store.redis.fitness import check_server

CALL_SECONDS = 5
_SIZE = 8


class Pool:
    """Sends commands in bounded time, and drops any connection that is left in doubt.

    redis-py's own client sends any command again when its reply is lost, which would turn a document
    that was written into one that was refused.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._room = asyncio.Semaphore(_SIZE)
        self._idle: list[Connection] = []
        self._closed = False

    async def send(self, *command: str | bytes | int, repeat: bool = False) -> Any:
        """Return a command's reply, or raise the driver's error or `TimeoutError`.

        With `repeat`, it is sent once more if the connection breaks.
        """
        try:
            async with asyncio.timeout(CALL_SECONDS), self._room:
                try:
                    return await self._exchange(await self._take(), command)
                except exceptions.ConnectionError:
                    if not repeat:
                        raise
                await self._forget()
                return await self._exchange(await self._take(), command)
        except (exceptions.ConnectionError, exceptions.ReadOnlyError, TimeoutError):
            await self._forget()  # the address may lead to another server by now
            raise

    async def close(self) -> None:
        """Close the idle connections, and each other one as it comes back."""
        self._closed = True
        await self._forget()

    async def _exchange(self, connection: Connection, command: tuple[Any, ...]) -> Any:
        answered = False
        try:
            await connection.send_command(*command)
            try:
                reply = await connection.read_response()
            except exceptions.ResponseError:
                answered = True
                raise
            answered = True
            return reply
        finally:
            if answered and not self._closed:
                self._idle.append(connection)
            else:
                await connection.disconnect(nowait=True)

    async def _take(self) -> Connection:
        if self._closed:
            raise StoreUnavailable("the store is closed; use the app inside `async with app`")
        while self._idle:
            connection = self._idle.pop()
            with contextlib.suppress(exceptions.ConnectionError):  # the server has hung up
                if not await connection.can_read():
                    return connection
            await connection.disconnect(nowait=True)
        return await self._connect()

    async def _connect(self) -> Connection:
        """Each connection checks the server, which may have come back with other settings."""
        connection = self._address.connection()
        try:
            await connection.send_command("INFO")
            info = await connection.read_response()
            check_server(info.decode(errors="replace"), self._address.label)
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return connection

    async def _forget(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)
