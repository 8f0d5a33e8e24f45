"""Lets a lone caller's own thread use an idle connection, which spares it the way to the loop and back.

A second connection would break the budget, and asyncpg works only on its loop. So the loop stops
reading from the socket for a while, and the thread sends the protocol's messages itself. It
understands one answer, "done, with no rows", and leaves every other to the pool.
"""

import asyncio
import contextlib
import socket
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from duly.store.postgres.hosts import Connection
from duly.store.sql.script import Rows

PATIENCE = 1  # seconds
_MOST_STATEMENTS = 100
_MOST_BYTES = 64 * 1024  # a socket takes so much at once, and beside more the loop costs little
_LENGTH = struct.Struct("!i")
_NULL = _LENGTH.pack(-1)
_EXECUTE_AND_SYNC = b"E\0\0\0\x09\0\0\0\0\0" + b"S\0\0\0\x04"
_READY, _ROW, _ERROR = b"ZDE"
# The name of each statement that threads have prepared on a connection.
_prepared: weakref.WeakKeyDictionary[Any, dict[str, bytes]] = weakref.WeakKeyDictionary()


class Declined(Exception):
    """The statement is left to the pool. It may have been committed all the same."""


class BlockingConnection:
    """A connection from when its loop lets go of it until `end`. One thread at a time may use it."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._names = _prepared.setdefault(connection, {})
        self._loop = asyncio.get_running_loop()
        self._transport = _transport_of(connection)
        self._socket: socket.socket = self._transport.get_extra_info("socket").dup()
        self._socket.settimeout(PATIENCE)
        self._transport.pause_reading()
        self._lock = threading.Lock()
        self._free = asyncio.Event()
        self._ended = self._in_doubt = False

    @staticmethod
    def suits(connection: Connection) -> bool:
        """Whether its bytes are plain. With TLS, only the loop has the keys."""
        return _transport_of(connection).get_extra_info("sslcontext") is None

    def execute(self, sql: str, parameters: Sequence[object]) -> Rows:
        """From any thread, run and commit a statement that is safe to repeat."""
        if not self._lock.acquire(blocking=False):
            raise Declined
        try:
            if self._ended or self._in_doubt or self.connection.is_closed():
                raise Declined
            request = self._request(sql, parameters)
            self._in_doubt = True
            self._socket.sendall(request)
            kinds = self._read_reply()
            self._in_doubt = _ERROR in kinds
            if self._in_doubt or _ROW in kinds:
                raise Declined
            return ()
        except (OSError, UnicodeError):
            raise Declined from None
        finally:
            self._lock.release()
            if self._ended and self._let_go():
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._free.set)

    def end(self) -> None:
        """Let no thread begin another statement."""
        self._ended = True
        if self._let_go():
            self._free.set()

    async def take_back(self) -> None:
        """Give the connection back to its loop, or close it if it is in any doubt."""
        self.end()
        try:
            if not self._free.is_set():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PATIENCE):
                        await self._free.wait()
        finally:
            if self._in_doubt or not self._free.is_set():
                self.connection.terminate()
            elif not self.connection.is_closed():
                self._transport.resume_reading()

    def _let_go(self) -> bool:
        """Unless a thread is using the socket, close it, and keep the lock for good."""
        if unused := self._lock.acquire(blocking=False):
            self._socket.close()
        return unused

    def _request(self, sql: str, parameters: Sequence[object]) -> bytes:
        """Parse if need be, Bind with each parameter as text, Execute and Sync."""
        texts = [None if each is None else str(each).encode() for each in parameters]
        values = b"".join([_NULL if t is None else _LENGTH.pack(len(t)) + t for t in texts])
        name, parse = self._names.get(sql), b""
        if len(values) > _MOST_BYTES or (name is None and len(self._names) >= _MOST_STATEMENTS):
            raise Declined
        if name is None:
            name = self._names[sql] = b"duly_%d\0" % len(self._names)
            parse = _message(b"P", name + sql.encode() + b"\0" + b"\0\0")
        bind = b"\0" + name + struct.pack("!hh", 0, len(texts)) + values + b"\0\0"
        return parse + _message(b"B", bind) + _EXECUTE_AND_SYNC

    def _read_reply(self) -> bytearray:
        """Return the kind of each message, up to the server's word that it is ready again."""
        kinds, data = bytearray(), b""
        while _READY not in kinds or data:
            if len(data) > 4 and len(data) > (length := _LENGTH.unpack_from(data, 1)[0]):
                kinds.append(data[0])
                data = data[1 + length :]
            elif more := self._socket.recv(4096):
                data += more
            else:
                raise Declined
        return kinds


def _message(kind: bytes, body: bytes) -> bytes:
    return kind + _LENGTH.pack(4 + len(body)) + body


def _transport_of(connection: Any) -> asyncio.Transport:
    transport: asyncio.Transport = connection._transport
    return transport
