"""A loopback TCP proxy that loses what a test tells it to."""

import asyncio
import contextlib
from dataclasses import dataclass


@dataclass(eq=False)
class Link:
    """One connection. A silent one stays open and passes nothing."""

    writers: tuple
    sent: bytes = b""  # the first of what the client sent
    silent: bool = False

    def cut(self):
        for writer in self.writers:
            writer.transport.abort()


class Proxy(contextlib.AbstractAsyncContextManager):
    def __init__(self, target_port):
        self._target_port = target_port
        self._happened = None
        self._tasks = []
        self.links = []
        self.lost_replies = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        while not all(task.done() for task in self._tasks):
            self.cut()
            await asyncio.wait(self._tasks, timeout=0.1)

    def cut(self):
        for link in self.links:
            link.cut()

    def lose_reply(self, happened):
        """Cut every connection, once, in place of the first reply after `happened()` is true."""
        self._happened = happened

    async def _connect(self, client_reader, client):
        self._tasks.append(asyncio.current_task())
        server_reader, server = await asyncio.open_connection("127.0.0.1", self._target_port)
        self.links.append(link := Link((client, server)))
        await asyncio.gather(
            self._pass(link, client_reader, server, replies=False),
            self._pass(link, server_reader, client, replies=True),
        )

    async def _pass(self, link, reader, writer, replies):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if not replies and len(link.sent) < 4096:
                    link.sent += data
                if replies and self._happened and self._happened():
                    self._happened = None
                    self.lost_replies += 1
                    self.cut()
                elif not link.silent:
                    writer.write(data)
        if not link.silent:
            link.cut()
