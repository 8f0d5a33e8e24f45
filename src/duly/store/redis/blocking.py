"""A connection for a lone caller's own thread, which spares it the way to the loop and back."""

import math
import threading
import time
from typing import Any

from redis import Connection, UnixDomainSocketConnection

from duly.store.redis.address import Address
from duly.store.redis.errors import DRIVER_ERRORS
from duly.store.redis.server import Server, packed

_PATIENCE = 1  # seconds


class BlockingConnection:
    """Serves only while all is well. The pool checks the server, and deals with every failure."""

    def __init__(self, address: Address, server: Server) -> None:
        self._address = address
        self._server = server
        self._lock = threading.Lock()
        self._connection: Any = None
        self._opened_at = -math.inf
        self._closed = bool(address.tls or address.sentinels)

    def send(self, *command: str | bytes | int) -> Any:
        """Return the reply to a write that is safe to repeat, or `None` to leave it to the pool."""
        if self._closed or self._lock.locked():
            return None
        reply = None
        with self._lock:
            if not self._server.takes_plain_writes(self._opened_at):
                return None
            connection, self._connection = self._connection, None  # until it is in no doubt
            try:
                if connection is None:
                    connection = self._open()
                else:
                    connection.send_packed_command(packed(command))
                    reply = connection.read_response()
            except DRIVER_ERRORS:
                if connection:
                    connection.disconnect()
                return None
            self._connection = connection
        if self._closed:
            self.close()
        return reply

    def close(self) -> None:
        """Close it, or have the thread that is using it do so."""
        self._closed = True
        if self._lock.acquire(blocking=False):
            connection, self._connection = self._connection, None
            self._lock.release()
            if connection:
                connection.disconnect()

    def _open(self) -> Any:
        """It may lead to a server that has come back with other settings, so a check comes first."""
        kind: Any = UnixDomainSocketConnection if "path" in self._address.options else Connection
        connection = kind(**self._address.options, protocol=2, socket_timeout=_PATIENCE)
        connection.connect()
        self._opened_at = time.monotonic()
        self._server.distrust()
        return connection
