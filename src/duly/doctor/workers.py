"""Finds the types that no worker serves.

A worker need not be a node, so this goes by what has stalled, and by the types that every worker
publishes with its retention.
"""

from collections.abc import Sequence

from duly import overview
from duly.engine.app import App, runtime_of
from duly.engine.runtime import lacks
from duly.engine.worker.purge.scopes import STOPPED_AFTER, Policy, published_policies
from duly.model.caller import LOCAL
from duly.model.time import SECOND
from duly.store.checkup import CheckResult, ok, problem, warning
from duly.store.port import Store

_LONGEST_WAIT = 60  # seconds
_MOST_NAMED = 10
_REMEDY = "start a worker whose app declares each type and serves its queue, or cancel them"
_STEERED = "duly types says why, and duly resume ends it"


async def live_policies(store: Store) -> list[Policy]:
    """The policies of the apps that have not stopped."""
    now = await store.now()
    return [each for each in await published_policies(store) if now - each.seen <= STOPPED_AFTER]


async def check(app: App) -> CheckResult:
    """Name the types whose work waits in vain."""
    store = await runtime_of(app).store()
    if lacking := await lacks.reports(store):
        return problem("; ".join(map(str, lacking[:_MOST_NAMED])), lacks.REMEDY)
    rows = await overview.backlog(app, LOCAL)
    waiting = [row for row in rows if row.waiting and not row.running]
    late = [row for row in waiting if row.oldest_wait > _LONGEST_WAIT and not row.held_by]
    if stalled := [row for row in late if not await _moves(store, row.type)]:
        return problem(f"due for over a minute, and none runs: {_named(stalled)}", _REMEDY)
    declared = {name for policy in await live_policies(store) for name in policy.types}
    if unknown := [row for row in waiting if row.type not in declared]:
        return warning(f"no worker has declared: {_named(unknown)}", _REMEDY)
    if paused := [row for row in rows if row.is_paused]:
        return warning(f"paused, wholly or for some keys: {_named(paused)}", _STEERED)
    if held := [row for row in rows if any(it.kind != "limit" for it in row.held_by)]:
        return warning(f"behind an open breaker or a hold: {_named(held)}", _STEERED)
    if limited := [row for row in rows if row.held_by]:
        return ok(f"no work waits in vain; behind a limit: {_named(limited)}")
    return ok("no work waits in vain")


async def _moves(store: Store, name: str) -> bool:
    """Whether one has just ended, as between two claims or under a rate."""
    now = await store.now()
    endings = await store.endings(0, now - _LONGEST_WAIT * SECOND, now, 1000)
    return any(ending.type == name for ending in endings)


def _named(rows: Sequence[overview.Backlog]) -> str:
    names = [f"{row.type} ({row.waiting:,} in the queue {row.queue})" for row in rows[:_MOST_NAMED]]
    more = f", and {len(rows) - _MOST_NAMED:,} more" if len(rows) > _MOST_NAMED else ""
    return ", ".join(names) + more
