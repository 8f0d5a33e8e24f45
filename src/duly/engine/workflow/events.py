"""Finds what has happened to a run since it parked, and hands that out in the order that it did."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from duly.engine.runtime.session import Session
from duly.engine.support.batcher import Batcher
from duly.engine.workflow.calls import Ending
from duly.engine.workflow.catch_up import PAGE, Incomplete, ending_of, kept_ending
from duly.engine.workflow.inheritance import EventPlace, Inheritance
from duly.engine.workflow.run import ReceivedSignal, Run
from duly.model import history
from duly.model.history import Source
from duly.store.inbox import ENDS, Arrival, StoredSignal, page_of
from duly.store.port import Claim, Store, Stored

_NOW = EventPlace(math.inf, 0)


class Happening(NamedTuple):
    """An entry to apply, with what goes with it. With a `clock`, it is from an earlier run."""

    entry: history.Entry
    given: Ending | ReceivedSignal | None
    clock: int


class InboxEvents:
    """`read` names the entries of the inbox that were handed out. With `more`, others are left."""

    def __init__(
        self, session: Session, claim: Claim, run: Run, earlier: Inheritance | None
    ) -> None:
        self.now = 0
        self.read: list[tuple[str, int, str]] = []
        self.more = False
        self._store, self._claim, self._run = session.store, claim, run
        self._inboxes = session.cached(InboxEvents, lambda: _reader(session.store))
        self._places = earlier.places if earlier else {}
        self._cancel = earlier.cancel if earlier else None
        self._pages: dict[str, deque[Arrival]] = {}
        self._cut_short: set[str] = set()
        self._polled: set[str] = set()
        self._others: list[tuple[float, int, str, Stored | None]] = []  # those that have ended

    async def fetch(self, names: Iterable[str]) -> None:
        """Read the inbox's first entries under some names."""
        asked = [(self._claim.id, name) for name in names]
        for (_, name), (now, page) in zip(asked, await self._inboxes.submit(asked, 0), strict=True):
            self.add(name, now, page)

    def add(self, name: str, now: int, page: list[Arrival]) -> None:
        """Take in the inbox's first entries under a name, as they were at `now`."""
        self.now = self.now or now
        if len(page) > 1:
            page.sort(key=lambda it: (self._order(it.id), it.at, it.id))
        self._pages[name] = deque(page)
        if len(page) == page_of(name):
            self._cut_short.add(name)

    async def poll(self) -> None:
        """Look once at each operation of another's that the run waits for."""
        ids = list(self._run.polled.keys() - self._polled)
        self._polled.update(ids)
        for at in range(0, len(ids), 5 * PAGE):
            found = await self._store.read(page := ids[at : at + 5 * PAGE])
            for each in page:
                if (stored := found.get(each)) is None or stored.state.terminal:
                    ended_at = stored and stored.ended_at
                    heapq.heappush(self._others, (self._order(each), ended_at or 0, each, stored))

    async def next(self) -> Happening | None:
        """Return the earliest event that the run can take."""
        run, pages = self._run, self._pages
        if run.listeners and (unread := run.listeners.keys() - pages.keys()):
            await self.fetch(unread)
        while self._others and self._others[0][2] not in run.polled:
            self._polled.discard(heapq.heappop(self._others)[2])
        found: list[tuple[float, int, int, str]] = []  # on a tie, a timeout is the last
        for name in (ENDS, *run.listeners):
            if page := pages[name]:
                found.append((self._order(page[0].id), page[0].at, 0, name))
            elif name in self._cut_short:
                self.more = True
                return None
        if self._others:
            found.append((*self._others[0][:2], 1, ""))
        if (wait := run.next_timer()) and wait.until is not None and wait.until <= self.now:
            found.append((self._order(wait.path), wait.until, 2, wait.path))
        if self._cancel and not (run.unwinding and run.unwinding.by):
            found.append((self._cancel[0].order, 0, 3, ""))
        if not found:
            return None
        match min(found)[2:]:
            case 0, name:
                return await self._arrived(pages[name].popleft())
            case 1, _:
                return await self._ended_elsewhere(*heapq.heappop(self._others)[2:])
            case 2, path:
                return Happening(history.Timeout(path), None, self._places.get(path, _NOW).clock)
        assert self._cancel is not None
        return Happening(self._cancel[1], None, self._cancel[0].clock)

    def _order(self, name: str) -> float:
        return self._places.get(name, _NOW).order

    async def _arrived(self, it: Arrival) -> Happening:
        self.read.append(it[:3])
        clock = self._places.get(it.id, _NOW).clock
        if it.name:
            if it.body is None:
                raise Incomplete(f"its signal {it.id}")
            path = next(iter(self._run.listeners[it.name]))
            return Happening(
                history.Received(path, it.id), ReceivedSignal(it.body, it.owner, it.roles), clock
            )
        if it.long or it.state is None:
            ending = await self._ending(it.id, (await self._store.read([it.id])).get(it.id))
        else:
            ending = Ending(it.state, it.error, it.body)
        return Happening(history.End(it.id), ending, clock)

    async def _ended_elsewhere(self, operation_id: str, stored: Stored | None) -> Happening:
        if self._run.children[operation_id].source is Source.SHARED:
            ending = await self._keep(operation_id, stored)
        else:
            ending = await self._ending(operation_id, stored)
        return Happening(
            history.End(operation_id), ending, self._places.get(operation_id, _NOW).clock
        )

    async def _ending(self, operation_id: str, stored: Stored | None) -> Ending:
        if stored is None:
            raise Incomplete(f"its step {operation_id}")
        return ending_of(stored, (await self._store.payloads([operation_id])).get(operation_id))

    async def _keep(self, operation_id: str, stored: Stored | None) -> Ending:
        """Another's operation may be purged before this run ends, so its ending is copied."""
        claim = self._claim
        for kept in await self._store.signals(claim.id, [operation_id]):
            return kept_ending(kept.value)
        try:
            ending = await self._ending(operation_id, stored)
        except Incomplete:
            ending = Ending(None, None, None)
        text = msgspec.json.encode(ending).decode()
        copy = StoredSignal(
            claim.id, operation_id, ENDS, operation_id, "", claim.owner, None, text, "null"
        )
        await self._store.send([copy])
        return ending


async def take_over_signals(store: Store, source: str, heir: str) -> None:
    """Copy a run's signals to its replay, which receives them again, or for the first time."""
    ids = [signal.id for signal in await store.signals(source)]
    for at in range(0, len(ids), PAGE):
        signals = await store.signals(source, ids[at : at + PAGE])
        await store.send([signal._replace(operation_id=heir) for signal in signals])


def _reader(store: Store) -> Batcher[tuple[str, str], tuple[int, list[Arrival]]]:
    async def read(asked: Sequence[tuple[str, str]]) -> list[tuple[int, list[Arrival]]]:
        now, pages = await store.arrivals(asked)
        return [(now, page) for page in pages]

    return Batcher(read)
