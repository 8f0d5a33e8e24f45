"""The metrics port's server: a thread for each connection, bounded in number, time and bytes."""

import contextlib
import io
import socket
import threading
import time
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

MAX_CONNECTIONS = 64
MAX_HEAD = 16 * 1024
SECONDS = 20  # for a whole scrape


class MetricsListener(ThreadingMixIn, WSGIServer):
    """At the cap, the oldest connection that has yet to send its request makes room."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int) -> None:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        self.address_family = found[0][0]
        self.asking: set[socket.socket] = set()
        self._since: dict[socket.socket, float] = {}
        self._lock = threading.Lock()  # so that no socket is shut down while it is being closed
        super().__init__((str(found[0][4][0]), port), _Scrape)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._lock:
            if len(self._since) >= MAX_CONNECTIONS:
                if (
                    oldest := next((it for it in self._since if it not in self.asking), None)
                ) is None:
                    return False
                self._drop(oldest)
            self._since[request] = time.monotonic()
        return True

    def service_actions(self) -> None:
        with self._lock:
            for connection, since in list(self._since.items()):
                if time.monotonic() - since > SECONDS:
                    self._drop(connection)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._since.pop(request, None)
            self.asking.discard(request)
            request.close()

    def _drop(self, connection: socket.socket) -> None:
        del self._since[connection]
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)  # which wakes its thread


class _Scrape(WSGIRequestHandler):
    server: MetricsListener

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the client has left
            head = bytearray()
            while line := self.rfile.readline(MAX_HEAD - len(head)):
                head += line
                if line in (b"\r\n", b"\n"):
                    self.server.asking.add(self.connection)
                    self.rfile.close()
                    self.rfile = io.BytesIO(head)
                    super().handle()
                    return

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing."""
