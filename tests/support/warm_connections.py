"""Hands the PostgreSQL process behind a connection that Duly has ended to its next connection.

A new process costs the server 20 ms, to start and to plan Duly's functions, which is more than most
tests ask of it. One goes on only if Duly said goodbye outside a transaction, and it keeps nothing
but its caches. Processes that a test starts always get new ones.
"""

import asyncio
import os
import re
import socket
import struct
from collections import defaultdict
from contextlib import suppress
from contextvars import ContextVar
from functools import cache

import asyncpg

from tests.support.waiting import PATIENCE

SPARE = "spare"  # the application's name between two connections
_SYNC, _GOODBYE, _READY, _NOTIFICATION = b"S\0\0\0\4", b"X\0\0\0\4", b"Z\0\0\0\5I", b"A"
_ERROR = b"\0VERROR\0"  # a field of that message
# DISCARD ALL would drop the plans too.
_FORGET = f"""
    CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; DEALLOCATE ALL; UNLISTEN *; DISCARD TEMP;
    DISCARD SEQUENCES; SELECT pg_advisory_unlock_all(); SET application_name = {SPARE}
"""
_WOULD_NOTICE = re.compile(r"pg_(stat_|locks|\w*backend)|ALTER (DATABASE|ROLE|SYSTEM)")
_for_duly = ContextVar("for_duly", default=False)


@cache
def would_notice(test_file):
    """Whether its tests look at the server's processes, or set what only new ones read."""
    return bool(_WOULD_NOTICE.search(test_file.read_text()))


def _ask(connection, sql):
    connection.settimeout(PATIENCE)
    connection.sendall(struct.pack(f"!ci{len(sql) + 1}s", b"Q", len(sql) + 5, sql.encode()))
    answer = b""
    while not answer.endswith(_READY):
        if not (more := connection.recv(4096)):
            raise ConnectionResetError
        answer += more
    if _ERROR in answer:
        raise ConnectionAbortedError


class WarmConnections:
    """The idle processes of the server at `address`."""

    def __init__(self, address):
        self.address, self._owner = address, os.getpid()
        self._spares = defaultdict(list)  # with the server's greeting, by the client's

    def serve(self, monkeypatch):
        """Give them to Duly alone, since other clients wait for a hang-up. TLS must be off."""
        connect, dial = asyncpg.connect, asyncio.SelectorEventLoop.create_connection

        async def connect_by_name(*dsn, **options):
            name = (options.get("server_settings") or {}).get("application_name", "")
            asked = _for_duly.set(name.startswith("duly") and self.here)
            try:
                return await connect(*dsn, **options)
            finally:
                _for_duly.reset(asked)

        def dial_warm(loop, protocol, *address, **options):
            if _for_duly.get() and address == self.address and not options:
                return dial(loop, protocol, sock=_Socket(self))
            return dial(loop, protocol, *address, **options)

        monkeypatch.setattr(asyncpg, "connect", connect_by_name)
        monkeypatch.setattr(asyncio.SelectorEventLoop, "create_connection", dial_warm)

    @property
    def here(self):
        """A fork must leave its parent's sockets alone."""
        return os.getpid() == self._owner

    def keep(self, hello, greeting, connection):
        try:
            _ask(connection, _FORGET)
            self._spares[hello].append((greeting, connection))
        except OSError:
            connection.close()

    def take(self, hello):
        """Return a greeting and its connection, or `None` if no process is idle and alive."""
        with suppress(IndexError):
            while True:
                greeting, connection = self._spares[hello].pop()
                with suppress(OSError):
                    _ask(connection, "RESET ALL")
                    return greeting, connection
                connection.close()
        return None

    def close(self):
        for spares in list(self._spares.values()):
            while spares:
                spares.pop()[1].close()


class _Socket(socket.socket):
    """Connects as the client says hello, which is before its event loop watches the descriptor."""

    def __init__(self, warm):
        super().__init__()
        self._warm, self._hello, self._idle = warm, None, False
        self._greeting = self._unread = b""

    def send(self, data):
        idle, self._idle = self._idle, False
        if self._hello is None:
            return self._begin(bytes(data))
        if idle and data == _GOODBYE and self._warm.here:
            connection = socket.fromfd(self.fileno(), self.family, self.type)
            self._warm.keep(self._hello, self._greeting, connection)
            return len(data)
        return super().send(data)

    def sendmsg(self, *arguments):
        self._idle = False
        return super().sendmsg(*arguments)

    def recv(self, size):
        data, self._unread = self._unread + super().recv(size), b""
        if not self._greeting.endswith(_READY):
            self._greeting += data
        self._idle = data.endswith(_READY) or (self._idle and data.startswith(_NOTIFICATION))
        return data

    def _begin(self, hello):
        self._hello = hello
        greeting, connection = self._warm.take(hello) or (b"", None)
        with connection or socket.create_connection(self._warm.address) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.sendall(_SYNC if greeting else hello)
            connection.setblocking(False)
            os.dup2(connection.fileno(), self.fileno(), inheritable=False)
        self._unread = greeting.removesuffix(_READY)  # which is the answer to a sync
        return len(hello)
