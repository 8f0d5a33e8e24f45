"""Renews leases and enforces timeouts, on a thread and a connection that no handler can block."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from duly.engine.meters import Meters
from duly.model.errors import DulyError, StoreError
from duly.model.time import SECOND
from duly.store import open_store
from duly.store.port import Settlement, Store

if TYPE_CHECKING:
    from duly.engine.attempt import Attempt

log = logging.getLogger("duly.heartbeat")

_TICK = 0.025
# A refused renewal is also how a running attempt learns that it was cancelled from elsewhere.
_LONGEST_INTERVAL = 1.0
# A loop that ignores an interruption for this many leases is stuck.
STUCK_LEASES = 5


class Heartbeat:
    """Looks after every attempt of one session, from its start until it is settled."""

    def __init__(self, url: str, lease: float, meters: Meters) -> None:
        self.lease = lease
        self._meters = meters
        self.attempts: set[Attempt] = set()
        self._url = url
        self._interval = min(lease / 4, _LONGEST_INTERVAL)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._store: Store | None = None
        self._opening = asyncio.Lock()
        self._wake = asyncio.Event()
        self._asleep = True
        self._stopping = False
        self._stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._renewing = False

    def track(self, attempt: "Attempt") -> None:
        """Keep an attempt's lease until it leaves `attempts`."""
        self.attempts.add(attempt)
        if self._asleep and not self._stopping:
            self._asleep = False
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._serve, name="duly-heartbeat", daemon=True).start()
            self._loop.call_soon_threadsafe(self._wake.set)

    def stop(self) -> None:
        """Let the thread end, without waiting."""
        if not self._stopping:
            self._stopping = True
            if self._loop is not None:
                with contextlib.suppress(RuntimeError):  # it saw the flag first
                    self._loop.call_soon_threadsafe(self._wake.set)

    async def close(self) -> None:
        """Stop, and wait until the connection is closed."""
        self.stop()
        if self._loop is not None:
            await asyncio.shield(asyncio.wrap_future(self._stopped))

    def _serve(self) -> None:
        loop = self._loop
        assert loop is not None
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(self._run())
        finally:
            self._stopped.set_result(None)

    async def _run(self) -> None:
        while not self._stopping:
            self._wake.clear()
            self._check(time.monotonic())
            self._asleep = True  # set before the test, so that `track` cannot slip between the two
            self._asleep = not self.attempts
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if self._asleep else _TICK):
                    await self._wake.wait()
            if self._wake.is_set() and not self._stopping:
                await asyncio.sleep(_TICK)  # most attempts have ended by then
        for task in self._tasks:
            task.cancel()
        if self._store is not None:
            await self._store.close()

    def _check(self, now: float) -> None:
        attempts = list(self.attempts)
        for attempt in attempts:
            if attempt.deadline <= now:
                if settlement := attempt.time_out():
                    self._spawn(self._settle(settlement))
                else:
                    attempt.report_if_stuck()
        if not self._renewing and any(now - a.renewed_at >= self._interval for a in attempts):
            # Those that are nearly due come along, so that renewals gather into few batches.
            self._renewing = True
            self._spawn(
                self._renew([a for a in attempts if now - a.renewed_at >= self._interval / 2])
            )

    async def _renew(self, attempts: list["Attempt"]) -> None:
        asked_at = time.monotonic()
        try:
            leases = [(a.claim.id, a.claim.fence) for a in attempts]
            with self._meters.timing("renew"):
                async with asyncio.timeout(self.lease):
                    held = await (await self._open()).renew(leases, round(self.lease * SECOND))
        except (DulyError, TimeoutError) as error:
            log.warning("cannot renew %d leases: %s", len(attempts), str(error) or "no answer")
            now = time.monotonic()
            for attempt in attempts:
                if now - attempt.renewed_at >= self.lease:
                    attempt.revoke()
            await asyncio.sleep(self._interval / 2)
        else:
            for attempt, stands in zip(attempts, held, strict=True):
                attempt.renewed_at = asked_at
                if not stands:
                    attempt.revoke()
        finally:
            self._renewing = False

    async def _settle(self, settlement: Settlement) -> None:
        """The attempt's own loop may be blocked. If not, it settles too, and one is the repeat."""
        with contextlib.suppress(StoreError):
            await (await self._open()).settle([settlement])

    async def _open(self) -> Store:
        async with self._opening:
            if self._store is None:
                self._store = await open_store(self._url, create=False)
            return self._store

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
