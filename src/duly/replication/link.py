"""The way to one peer: a bounded queue and a task of its own, so that it delays no other."""

import asyncio
import contextvars
import logging
from collections import deque
from typing import NamedTuple, TypeAlias

from duly.cluster.port import Member
from duly.model.errors import Misuse
from duly.replication.listener import GREETING_SECONDS, REMEDY, count_refusal, split_endpoint
from duly.replication.protocol import MAX_FRAME, Channel, Traffic, Unacceptable

log = logging.getLogger("duly.replication")

MAX_QUEUED = 4096
_BATCH = 256
_REPLY_SECONDS = 30  # enough for the largest frame on a slow network
_REDIAL_SECONDS = 0.25
_WARN_SECONDS = 6  # longer than a lease, so that a node which has merely died is not reported


# None if the request was dropped or its connection broke, though it may have arrived.
Answer: TypeAlias = "asyncio.Future[bytes | None]"


class _Queued(NamedTuple):
    request: bytes
    answer: Answer


class PeerLink:
    """Dials when there is first something to send. What it drops, a repair makes up for."""

    def __init__(self, member: Member, key: bytes, traffic: Traffic) -> None:
        self.member = member
        self._key, self._traffic = key, traffic
        self._queue: deque[_Queued] = deque()  # a request stays until it is answered
        self._bytes = 0
        self._wanted = asyncio.Event()
        self.idle = asyncio.Event()
        self.idle.set()
        self._failing_since: float | None = None
        self._warned = False
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    def send(self, request: bytes) -> Answer:
        """Queue a request without waiting. It goes whether or not its answer is awaited."""
        queued = _Queued(request, asyncio.get_running_loop().create_future())
        size = self._bytes + len(request)
        if self._task.cancelling() or len(self._queue) >= MAX_QUEUED or size > MAX_FRAME:
            self._settle(queued, None)
        else:
            self._queue.append(queued)
            self._bytes = size
            self.idle.clear()
            self._wanted.set()
        return queued.answer

    def close(self) -> None:
        self._task.cancel()
        self._drop_all()

    def _settle(self, queued: _Queued, reply: bytes | None) -> None:
        self._traffic.dropped += reply is None
        if not queued.answer.done():
            queued.answer.set_result(reply)

    def _finish_first(self, reply: bytes | None) -> None:
        queued = self._queue.popleft()
        self._bytes -= len(queued.request)
        self._settle(queued, reply)
        if not self._queue:
            self._wanted.clear()
            self.idle.set()

    def _drop_all(self) -> None:
        while self._queue:
            self._finish_first(None)

    async def _run(self) -> None:
        while await self._wanted.wait():
            try:
                await self._converse()
            except (OSError, EOFError, UnicodeError, Misuse, Unacceptable) as error:
                self._drop_all()
                self._note(error)
                await asyncio.sleep(_REDIAL_SECONDS)

    async def _converse(self) -> None:
        async with asyncio.timeout(GREETING_SECONDS):
            address = split_endpoint(self.member.endpoint or "")
            reader, writer = await asyncio.open_connection(*address)
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                channel = await Channel.open(
                    reader, writer, self._key, self.member.id, dialled=True
                )
            self._failing_since, self._warned = None, False
            while await self._wanted.wait():
                await self._exchange(channel, writer)
        finally:
            writer.transport.abort()

    async def _exchange(self, channel: Channel, writer: asyncio.StreamWriter) -> None:
        count = min(len(self._queue), _BATCH)
        for position in range(count):
            if writer.is_closing():
                raise ConnectionResetError
            self._traffic.sent += channel.send(self._queue[position].request)
        for _ in range(count):
            async with asyncio.timeout(_REPLY_SECONDS):
                self._finish_first(await channel.receive())

    def _note(self, error: Exception) -> None:
        if isinstance(error, Unacceptable):
            count_refusal(self._traffic, error)
        now = asyncio.get_running_loop().time()
        self._failing_since = self._failing_since or now
        if not self._warned and now - self._failing_since >= _WARN_SECONDS:
            self._warned = True
            log.warning(
                "cannot replicate to the node %r at %r (%s); %s",
                self.member.name,
                self.member.endpoint,
                type(error).__name__,
                REMEDY,
            )
