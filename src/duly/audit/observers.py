"""Runs a named observer as a chore. Its cursor, lease and backoff are one document."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
import traceback
from dataclasses import replace

from duly.audit.feed import POLL, Reader
from duly.audit.observer_thread import ObserverThread, Round, Target
from duly.engine.runtime.session import Session
from duly.engine.worker.purge.observers import ObserverPlace, load, overtaken_at
from duly.model.errors import StoreError
from duly.model.time import SECOND

log = logging.getLogger("duly.observer")

MAX_BACKOFF = 60
_STANDBY = 1
_LEAVE_SECONDS = 0.5


class Observer:
    """The chore. It keeps a shift for each session that it runs on."""

    def __init__(self, name: str, target: Target) -> None:
        self.name = name
        self.target = target

    async def __call__(self, session: Session) -> float:
        return await session.cached(self, lambda: self._begin(session)).step()

    def _begin(self, session: Session) -> "_Shift":
        shift = _Shift(self, session)
        session.spawn(self._leave_with(session, shift))
        return shift

    async def _leave_with(self, session: Session, shift: "_Shift") -> None:
        try:
            await session.closing.wait()
        finally:
            await shift.leave()


class _Shift:
    """One worker's part. A write by anyone else, a replay or a takeover, ends what it had begun."""

    def __init__(self, observer: Observer, session: Session) -> None:
        self._name = observer.name
        self._store = session.store
        self._lease = session.lease
        self._me = secrets.token_hex(8)
        self._turn = asyncio.Lock()
        self._thread = ObserverThread(observer.target)
        self._progress = ObserverPlace()
        self._version = 0
        self._deadline = 0.0  # the end of the lease, on this machine's clock
        self._next_check = 0.0  # for a purge that has overtaken it
        self._reported: str | None = None
        self._reader: Reader | None = None
        self._round: Round | None = None

    async def step(self) -> float:
        async with self._turn:
            try:
                return await self._step()
            except asyncio.CancelledError:
                if self._round is not None:
                    self._round.deadline = 0
                raise

    async def leave(self) -> None:
        """Keep what was delivered and hand over, unless the observer is still at a record."""
        last, progress = self._round, self._advanced()
        self._abandon()
        self._thread.dismiss()
        if progress.holder == self._me:
            if last is None or last.over.is_set():
                renewed = progress.until - round(self._lease * SECOND)
                progress = replace(progress, holder=None, until=renewed)
            with contextlib.suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await self._store.write_document(progress.document(self._name, self._version))

    async def _step(self) -> float:
        progress, version = await load(self._store, self._name)
        if version != self._version:
            self._abandon()
            self._progress, self._version = progress, version
        if progress.holder != self._me:
            if progress.until > await self._store.now():
                return _STANDBY
            self._deadline = 0
        if self._deadline - time.monotonic() < self._lease / 2 and not await self._save():
            return POLL
        if time.monotonic() > self._next_check:
            await self._report_gap()
        reader = self._reader = self._reader or Reader(self._store, self._progress.cursor)
        if self._round is None:
            try:
                records = await reader.next()
            except StoreError as error:
                if error.code != StoreError.code:  # passes by itself
                    raise
                return await self._fail(str(error), "")
            if not records:
                return POLL
            self._round = Round(records, self._deadline)
            self._thread.send(self._round)
        return await self._attend(self._round, reader)

    async def _report_gap(self) -> None:
        """The purge may have run in another app, whose log this observer's owner does not read."""
        at = await overtaken_at(self._store, self._name)
        if at not in (None, self._reported):
            log.error(
                'observer "%s" has missed records, which were purged by %s before it read them; '
                "`duly observer replay` clears this notice",
                *(self._name, at),
            )
        self._reported, self._next_check = at, time.monotonic() + self._lease / 2

    async def _attend(self, batch: Round, reader: Reader) -> float:
        """Wait for a batch, but not for so long that the lease could run out."""
        try:
            async with asyncio.timeout(min(self._lease / 4, _STANDBY)):
                await batch.over.wait()
        except TimeoutError:
            if self._advanced() != self._progress:
                await self._save()
            return 0
        if batch.error is not None:
            frames = "".join(traceback.format_tb(batch.error.__traceback__, limit=-10))
            return await self._fail(_headline(batch.error), f"\n{frames.rstrip()}")
        await self._save()
        self._round = None
        if batch.reached != batch.records[-1].cursor:
            self._abandon()
        return 0 if reader.behind else POLL

    async def _fail(self, error: str, frames: str) -> float:
        """Give the lease up, so that after the backoff a healthier worker may try."""
        progress = self._advanced()
        wait = min(1 << min(progress.failures, MAX_BACKOFF), MAX_BACKOFF)
        until = await self._store.now() + wait * SECOND
        await self._write(ObserverPlace(progress.cursor, None, until, progress.failures + 1, error))
        self._abandon()
        log.error(
            'observer "%s" failed, and is tried again in %d s: %s%s',
            *(self._name, wait, error, frames),
        )
        return _STANDBY

    async def _save(self) -> bool:
        """Store how far it has got, and take or renew the lease."""
        deadline = time.monotonic() + self._lease
        until = await self._store.now() + round(self._lease * SECOND)
        if not await self._write(replace(self._advanced(), holder=self._me, until=until)):
            self._abandon()
            return False
        self._deadline = deadline
        if self._round is not None:
            self._round.deadline = deadline
        return True

    async def _write(self, progress: ObserverPlace) -> bool:
        written = await self._store.write_document(progress.document(self._name, self._version))
        if written:
            self._progress, self._version = progress, self._version + 1
        return written

    def _advanced(self) -> ObserverPlace:
        if self._round is None or self._round.reached is None:
            return self._progress
        return replace(self._progress, cursor=self._round.reached, failures=0, error=None)

    def _abandon(self) -> None:
        if self._round is not None:
            self._round.deadline = 0
        self._round = self._reader = None


def _headline(error: BaseException) -> str:
    """Name an error without its message, which may quote a record or the observer's own secrets."""
    number = error.errno if isinstance(error, OSError) else None
    return type(error).__name__ + (f": {os.strerror(number)}" if isinstance(number, int) else "")
