"""Purges on demand: whatever is past its period, or particular operations."""

import asyncio
from dataclasses import replace
from uuid import UUID

from duly.engine import repair
from duly.engine.app import App
from duly.engine.purging import BATCH, cutoffs_now, sweep
from duly.engine.twins import twin
from duly.model.caller import Caller, as_caller
from duly.model.errors import Misuse, WrongState
from duly.model.ids import parse_id
from duly.model.retention import Part, Retention
from duly.store.port import Store, Stored
from duly.store.retention import Tally, due_parts, tally

MAX_ERASED = 10_000
_ALL_DUE = dict.fromkeys(Part, 2**62)


async def purge(
    app: App,
    retention: Retention | None = None,
    *,
    confirm: bool = False,
    caller: Caller | str | None = None,
) -> Tally:
    """Purge all that is past the periods of `retention`, or else the app's, and count it.

    Without `confirm`, only count. It commits in batches, so it is safe to interrupt.
    """
    if not isinstance(retention, Retention | None):
        raise Misuse("retention must be a duly.Retention; to purge by ID, use duly.audit.erase")
    actor, store = as_caller(caller).id, (await app.session()).store
    cutoffs = await cutoffs_now(store, retention or app.retention)
    if not confirm:
        return await store.count_due(cutoffs)
    total = Tally()
    while True:
        swept, rest = await sweep(store, cutoffs, actor)
        total += swept.tally
        if swept.found < BATCH:
            return replace(total, held=(await store.count_due(cutoffs)).held)
        await asyncio.sleep(rest)


async def erase(
    app: App,
    *ids: str | UUID,
    confirm: bool = False,
    caller: Caller | str | None = None,
) -> Tally:
    """Purge these operations whole, whatever their periods. Without `confirm`, only count.

    If one is unknown, unfinished or held, it raises and erases none. One that is gone is skipped.
    """
    if len(ids) > MAX_ERASED:
        raise Misuse(f"at most {MAX_ERASED:,} operations can be erased at once; give them in parts")
    actor, store = as_caller(caller).id, (await app.session()).store
    found = await _erasable(store, sorted({parse_id(each) for each in ids}))
    if not confirm:
        return sum((tally(due_parts(s.purged, 0, _ALL_DUE)) for s in found.values()), Tally())
    total, left = Tally(), sorted(found)
    for at in range(0, len(left), BATCH):
        total += (await store.purge(left[at : at + BATCH], _ALL_DUE, actor)).tally
    if total.held:  # since the check
        await _refuse_held(store, found, "the others are erased")
    return total


purge_sync = twin(purge)
erase_sync = twin(erase)


async def _erasable(store: Store, ids: list[str]) -> dict[str, Stored]:
    known = await repair.known(store, ids)
    if unknown := set(ids).difference(known):
        raise repair.missing(min(unknown))
    found = {key: it for key, it in known.items() if isinstance(it, Stored)}
    for stored in found.values():
        if not stored.state.terminal:
            raise WrongState(
                f"operation {stored.id} is {stored.state}; cancel it or let it end, then erase it",
                stored.state,
            )
    await _refuse_held(store, found, "nothing is erased")
    return found


async def _refuse_held(store: Store, found: dict[str, Stored], result: str) -> None:
    for hold in await store.holds(list(found)):
        raise WrongState(
            f"operation {hold.operation_id} is under a hold, so {result}; "
            f"release it first, with `duly hold release {hold.operation_id}`",
            found[hold.operation_id].state,
        )
