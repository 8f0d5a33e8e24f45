"""Finds the destination of each message. A process keeps the last few that it used, for seconds."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from duly.delivery import saved
from duly.delivery.saved import DestinationName, StoredDestination
from duly.delivery.sinks import Sink, StoredSinks, Undelivered
from duly.engine.runtime.runtime import Runtime
from duly.engine.support.batcher import Batcher
from duly.model.caller import Caller
from duly.model.errors import DulyError
from duly.model.steering import Steering
from duly.store.port import Store

KEPT = 1000
FRESH_SECONDS = 3


class _Unreadable(Undelivered, DulyError):
    """Refuses a new message, and has a pending one tried again."""

    def __init__(self, name: str, sink_type: str) -> None:
        message = (
            f'the destination "{name}" does not fit any sink "{sink_type}" of this app; '
            "register that sink, or update the destination"
        )
        super().__init__("destination.unreadable", message, retry=True)
        self.args = (message,)


class FoundDestination(NamedTuple):
    """A destination, with how its lane was steered at the store's time `now`."""

    entry: StoredDestination
    steering: Steering
    now: int

    @property
    def rotating(self) -> bool:
        """Whether an old secret still signs."""
        return bool(self.entry.saved.old_secret) and self.now < self.entry.saved.old_secret_until


async def with_lanes(store: Store, entries: Sequence[StoredDestination]) -> list[FoundDestination]:
    """Read how the lane of each destination is steered."""
    lanes = [entry.address.lane(store.hash_key).name for entry in entries]
    now, controls = await store.controls(lanes) if lanes else (0, {})
    return [
        FoundDestination(
            entry, Steering.load(controls[lane].body) if lane in controls else _UNSTEERED, now
        )
        for entry, lane in zip(entries, lanes, strict=True)
    ]


_UNSTEERED = Steering()


class Lookup:
    """Is shared by every loop and thread of a process. Reads that come together share a call."""

    def __init__(self, runtime: Runtime, kinds: Mapping[str, type[Sink]]) -> None:
        self._runtime, self._sinks = runtime, StoredSinks(kinds, KEPT)
        self._kept: OrderedDict[tuple[bytes, DestinationName], tuple[float, FoundDestination]] = (
            OrderedDict()
        )
        self._changes = 0

    async def serving(self, address: DestinationName, caller: Caller) -> FoundDestination | None:
        """Return a destination as it was at most three seconds ago, if it serves the caller.

        Only the store can say that there is none, that it is disabled, or that an old secret signs.
        """
        session = await self._runtime.session()
        kept = self._kept.get((session.store.hash_key, address))
        if kept and kept[0] > time.monotonic() and kept[1].entry.saved.serves(caller.tenant):
            return kept[1]
        if not saved.is_name(address.name):
            return None
        reads = session.cached(self, lambda: Batcher(partial(self._read, session.store)))
        [found] = await reads.submit([address], 0)
        return found if found and found.entry.saved.serves(caller.tenant) else None

    async def find(self, name: str, caller: Caller) -> FoundDestination | None:
        """Return the destination for a caller's new message: its tenant's, or else a shared one."""
        for owner in (None,) if caller.tenant is None else (caller.tenant, None):
            if found := await self.serving(DestinationName(owner, name), caller):
                return found
        return None

    def sink(self, found: FoundDestination) -> Sink:
        """Return its sink, with the old secret too while one rotates."""
        it = found.entry.saved
        try:
            sink = self._sinks.read(it.type, it.sink)
        except Undelivered:
            raise _Unreadable(found.entry.address.name, it.type) from None
        if found.rotating:
            return sink.model_copy(update={"secret": [dict(sink)["secret"], it.old_secret]})
        return sink

    def changed(self, store: Store, address: DestinationName) -> None:
        """Forget a destination that this process has changed, and what is being read meanwhile."""
        self._changes += 1
        self._kept.pop((store.hash_key, address), None)

    async def _read(
        self, store: Store, addresses: Sequence[DestinationName]
    ) -> list[FoundDestination | None]:
        changes, until = self._changes, time.monotonic() + FRESH_SECONDS
        wanted = list(set(addresses))
        entries = list((await saved.read(store, wanted)).values())
        found = {it.entry.address: it for it in await with_lanes(store, entries)}
        for address in wanted:
            self._kept.pop((store.hash_key, address), None)
            it = found.get(address)
            if it and not (it.entry.saved.disabled_at or it.rotating) and changes == self._changes:
                self._kept[store.hash_key, address] = until, it
        with contextlib.suppress(KeyError):  # another thread may empty it
            while len(self._kept) > KEPT:
                self._kept.popitem(last=False)
        return [found.get(address) for address in addresses]
