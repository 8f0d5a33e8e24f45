"""A webhook receiver on loopback that records what arrives.

async with Receiver() as receiver:  # needs DULY_ALLOW_HOSTS=127.0.0.1
    receiver.answers = [503]  # and 200 from then on
    ...  # send to receiver.url, or use receiver.sink
    first, second = await receiver.got(2)
"""

import asyncio
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass

from aiohttp import web


@dataclass(frozen=True)
class Arrival:
    at: float
    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes
    peer: tuple

    @property
    def id(self):
        return self.headers["webhook-id"]

    def json(self):
        return json.loads(self.body)


class Receiver:
    """Each of `answers` is a status, a response, or a coroutine function of the request.

    They are used in order, and then `status`. While `open` is cleared, requests hang.
    """

    def __init__(self, *answers, status=200, tls=None):
        self.answers, self.status, self.tls = list(answers), status, tls
        self.arrivals = []
        self.open = asyncio.Event()
        self.open.set()
        self._arrived = asyncio.Event()

    async def __aenter__(self):
        server = web.Server(self._handle, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self.tls, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        self.origin = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/hook"
        self.sink = {"type": "http", "url": self.url}
        return self

    async def __aexit__(self, *_):
        self.open.set()
        await self._runner.cleanup()

    async def got(self, count=1, timeout=30):
        """Every arrival, once there are at least `count`."""
        async with asyncio.timeout(timeout):
            while len(self.arrivals) < count:
                self._arrived.clear()
                await self._arrived.wait()
        return list(self.arrivals)

    async def _handle(self, request):
        at, peer = time.time(), request.transport and request.transport.get_extra_info("peername")
        body = await request.read()
        self.arrivals.append(
            Arrival(at, request.method, request.raw_path, request.headers, body, peer)
        )
        self._arrived.set()
        answer = self.answers.pop(0) if self.answers else self.status
        await self.open.wait()
        if isinstance(answer, int):
            return web.Response(status=answer)
        return answer if isinstance(answer, web.StreamResponse) else await answer(request)
