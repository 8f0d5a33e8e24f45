"""Batching without waiting: send whatever gathered while the last round trip was in flight."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, Protocol, TypeVar

from duly.model.errors import StoreUnavailable
from duly.store.port import Contended

Item = TypeVar("Item")
Answer = TypeVar("Answer")

MAX_ITEMS = 10_000
MAX_BYTES = 16 * 1024 * 1024
# How long one caller waits for what someone's open transaction holds.
CONTENDED_SECONDS = 30
_PARTS = 16
_LEAST_HALF = 24
_LONGEST_PAUSE = 0.25


class Receiver(Protocol[Answer]):
    """Takes one caller's answers. A future is one."""

    def done(self) -> bool: ...
    def set_result(self, answers: list[Answer], /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...
    def cancel(self) -> object: ...


_Entry = tuple[Sequence[Item], int, Receiver[Answer]]


async def let_gather(count: Callable[[], int], enough: Callable[[], int]) -> None:
    """Wait for a fuller batch, for 10 ms at most, and only for as long as it grows."""
    before = -1
    for _ in range(5):
        if not before < (now := count()) < enough():
            return
        before = now
        await asyncio.sleep(0.002)


class Batcher(Generic[Item, Answer]):
    """Shares one call of `send` among concurrent callers. One caller's items stay together."""

    def __init__(
        self, send: Callable[[Sequence[Item]], Awaitable[list[Answer]]], *, halves: bool = False
    ) -> None:
        """With `halves`, many callers go in two batches: one half runs while the other's is in flight."""
        self._send = send
        self._halves = halves
        self.least = 0  # callers worth waiting a moment for, while there is a backlog behind them
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Entry[Item, Answer]] = deque()
        self._pump: asyncio.Task[None] | None = None
        self._crowded = False  # whether the last batch had company
        self._aside: set[asyncio.Task[None]] = set()
        # So that waiting for locks never takes every connection.
        self._retrying = asyncio.Semaphore(2)

    @property
    def quiet(self) -> bool:
        """Whether a caller would most likely have a batch to itself. Any thread may ask."""
        return not (self._pump or self._waiting or self._crowded)

    def submit(self, items: Sequence[Item], size: int) -> "asyncio.Future[list[Answer]]":
        """Queue items of about `size` bytes. Cancelling the future disturbs no other caller."""
        future: asyncio.Future[list[Answer]] = asyncio.Future(loop=self._loop)
        self._waiting.append((items, size, future))
        if self._pump is None or self._pump.done():
            self._prime()
        return future

    def push(self, items: Sequence[Item], size: int, receiver: Receiver[Answer]) -> None:
        """Queue items whose answers go to `receiver`."""
        self._waiting.append((items, size, receiver))
        self._prime()

    async def flush(self) -> None:
        """Wait until everything queued has its answer."""
        while self._waiting or (self._pump is not None and not self._pump.done()):
            await asyncio.wait([self._prime()])
        while self._aside:
            await asyncio.wait(self._aside)

    def _prime(self) -> "asyncio.Task[None]":
        """The end of `asyncio.run` cancels the pump, perhaps with items queued or before it began."""
        if self._pump is None or self._pump.done():
            self._pump = self._loop.create_task(self._run(), context=contextvars.Context())
        return self._pump

    async def _run(self) -> None:
        try:
            batch: list[_Entry[Item, Answer]] = []
            while self._waiting:
                if self.least:
                    await let_gather(self._waiting.__len__, lambda: self.least)
                crowd = len(batch) + len(self._waiting)  # those just answered tend to come back
                if batch := self._take(max(-(-crowd // 2), _LEAST_HALF) if self._halves else crowd):
                    self._crowded = crowd > 1
                    await self._deliver(batch)
                if not self._waiting:  # so that a caller who comes straight back needs no new task
                    await asyncio.sleep(0)
        finally:
            self._pump = None

    def _take(self, callers: int) -> list[_Entry[Item, Answer]]:
        batch: list[_Entry[Item, Answer]] = []
        count = total = 0
        for _ in range(min(callers, len(self._waiting))):
            items, size, future = entry = self._waiting.popleft()
            count, total = count + len(items), total + size
            if batch and (count > MAX_ITEMS or total > MAX_BYTES):
                self._waiting.appendleft(entry)
                break
            if not future.done():
                batch.append(entry)
        return batch

    async def _deliver(self, batch: list[_Entry[Item, Answer]], waited: float = 0) -> None:
        try:
            answers = await self._send([item for items, _, _ in batch for item in items])
        except asyncio.CancelledError:
            for _, _, future in batch:
                future.cancel()
            raise
        except StoreUnavailable as error:
            # Those still queued would each wait as long again, and callers are owed a bounded wait.
            _fail([*batch, *self._waiting], error)
            self._waiting.clear()
        except Contended as error:
            if waited >= CONTENDED_SECONDS:
                _fail(batch, StoreUnavailable(str(error)))
                return
            step = -(-len(batch) // _PARTS)
            for at in range(0, len(batch), step):
                task = self._loop.create_task(
                    self._apart(batch[at : at + step], len(batch), waited)
                )
                self._aside.add(task)
                task.add_done_callback(self._aside.discard)
        except Exception as error:
            if len(batch) == 1:
                _fail(batch, error)
            else:  # find the bad item by halving, so that it fails alone
                await self._deliver(batch[: len(batch) // 2])
                await self._deliver(batch[len(batch) // 2 :])
        else:
            if self._halves and self._waiting:  # the other half goes out first
                self._loop.call_soon(_answer, batch, answers)
            else:
                _answer(batch, answers)

    async def _apart(self, part: list[_Entry[Item, Answer]], of: int, waited: float) -> None:
        """Send part of a batch that met a lock, beside the pump so that no other caller waits."""
        if of > 1:
            await self._deliver(part)
            return
        began = self._loop.time()
        await asyncio.sleep(min(waited / 4 + 0.005, _LONGEST_PAUSE))
        async with self._retrying:
            if not part[0][2].done():
                await self._deliver(part, waited + self._loop.time() - began)


def _answer(batch: list[_Entry[Item, Answer]], answers: list[Answer]) -> None:
    at = 0
    for items, _, future in batch:
        if not future.done():
            future.set_result(answers[at : at + len(items)])
        at += len(items)


def _fail(batch: list[_Entry[Item, Answer]], error: Exception) -> None:
    for _, _, future in batch:
        if not future.done():
            future.set_exception(error)
