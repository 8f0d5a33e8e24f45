"""Purges on demand, of what is past its period or of particular operations."""

import logging
from collections.abc import Collection
from dataclasses import replace
from uuid import UUID

from duly.audit.copies import with_copies
from duly.engine.app import App, runtime_of
from duly.engine.commands.access import UNBOUNDED
from duly.engine.commands.read import known
from duly.engine.commands.replay import note_purged
from duly.engine.support.moves import parent_of
from duly.engine.support.sync import twin
from duly.engine.worker.purge.keepers import Keepers, is_linked, pages
from duly.engine.worker.purge.observers import LONGEST_WAIT, declared
from duly.engine.worker.purge.scopes import Policy, PurgeScope, read_scopes
from duly.engine.worker.purge.sweep import Sweep
from duly.model.caller import Caller, as_caller
from duly.model.errors import Misuse, WrongState
from duly.model.ids import parse_id
from duly.model.names import check_name
from duly.model.retention import Part, Retention
from duly.model.states import State
from duly.store.audit_log import AuditEntry
from duly.store.port import Store, Stored
from duly.store.retention import Tally, due_parts, tally

log = logging.getLogger("duly.store")

MAX_ERASED = 10_000
_ALL_DUE = dict.fromkeys(Part, 2**62)


async def purge(
    app: App,
    retention: Retention | None = None,
    *,
    types: Collection[str] | None = None,
    all_types: bool = False,
    overtake: bool = False,
    confirm: bool = False,
    caller: Caller | str | None = None,
) -> Tally:
    """Purge what is past the periods of `retention`, or else the app's, and count it.

    It takes the app's own types. `types` names others and `all_types` takes all, whatever periods
    their apps have. It leaves what an observer has not read, unless told to `overtake`. Without
    `confirm`, only count. It commits in batches, so it is safe to interrupt.
    """
    if not isinstance(retention, Retention | None):
        raise Misuse("retention must be a duly.Retention; to purge by ID, use duly.audit.erase")
    if types is not None and all_types:
        raise Misuse("name some types or ask for all of them, not both")
    actor, store = as_caller(caller).id, (await runtime_of(app).store())
    policy = Policy.of(runtime_of(app), retention or app.retention, now := await store.now())
    if all_types:
        scopes = [PurgeScope(None, policy.cutoffs())]
    elif types is not None:
        names = [types] if isinstance(types, str) else types
        scopes = [
            PurgeScope(frozenset(check_name(name, "a type") for name in names), policy.cutoffs())
        ]
    elif policy.periods and not policy.types:
        raise Misuse(
            "a purge takes only its app's types, and none is declared; name the app with --app, "
            "or give --type NAME or --all-types (in Python, types= or all_types=True)"
        )
    else:
        scopes = await read_scopes(store, policy, publish=False)
    sweep = Sweep(
        store,
        now,
        actor if confirm else None,
        declared(runtime_of(app)),
        0 if overtake else LONGEST_WAIT,
        scopes,
    )
    for scope in scopes:
        await sweep.operations(scope)
    await sweep.keys()
    traces = Tally(tombstones=sweep.total.tombstones, audit_entries=sweep.total.audit_entries)
    if confirm and traces.counts():  # under another action, so that no purge takes this one
        await store.audit([AuditEntry("tombstones.purged", actor, None, traces.counts())])
    return replace(sweep.total, held=sweep.covered + await _count_held(store, scopes))


async def erase(
    app: App, *ids: str | UUID, confirm: bool = False, caller: Caller | str | None = None
) -> Tally:
    """Purge these operations whole, whatever their periods. Without `confirm`, only count.

    Their copies go too: every replay or redelivery in the same line, and `on_dead_letter`
    follow-ups, and a workflow's steps and signals. If any is unknown, unfinished or held, it raises
    and erases none. One that is gone is skipped, so it is safe to repeat.
    """
    if len(ids) > MAX_ERASED:
        raise Misuse(f"at most {MAX_ERASED:,} operations can be erased at once; give them in parts")
    actor, store = as_caller(caller).id, (await runtime_of(app).store())
    named, began = {parse_id(each) for each in ids}, await store.now()
    if unknown := named.difference(await known(store, sorted(named))):
        raise UNBOUNDED.missing(min(unknown))
    found = await with_copies(store, named)
    keepers = await _refuse_kept(store, found, named, "nothing is erased")
    if not confirm:
        return sum((tally(due_parts(s.purged, 0, _ALL_DUE)) for s in found.values()), Tally())
    if keyed := [
        it.ended_at or 0 for it in found.values() if it.lane and it.state is State.COMPLETED
    ]:
        await note_purged(store, max(keyed))
    total = Tally()
    while found:
        left = sorted(found, reverse=True)  # copies first, so an interrupted run can be repeated
        for page in pages(left):
            swept = await store.purge(page, _ALL_DUE, actor, keepers.above(page))
            total += swept.tally
            if swept.barred:
                break
        # A hold may have been placed since the check, or a replay admitted.
        found = {
            key: it
            for key, it in (await with_copies(store, named.union(left))).items()
            if key in found or it.created_at >= began
        }
        keepers = await _refuse_kept(store, found, named, "only the others are deleted")
    if warning := await store.scrub():
        log.warning("%s", warning)
    return total


purge_sync = twin(purge)
erase_sync = twin(erase)


async def _count_held(store: Store, scopes: list[PurgeScope]) -> int:
    held = await store.read(sorted({hold.operation_id for hold in await store.holds()}))
    return sum(scope.due(it) for it in held.values() for scope in scopes)


async def _refuse_kept(
    store: Store, found: dict[str, Stored], named: set[str], result: str
) -> Keepers:
    """Raise if one of the operations is unfinished or held, or belongs to a workflow that is."""

    def called(key: str) -> str:
        why = "is a step" if parent_of(found[key]) else "has a copy of the value"
        return f"operation {key}" + ("" if key in named else f", which {why},")

    for stored in found.values():
        if not stored.state.terminal:
            raise WrongState(
                f"{called(stored.id)} is {stored.state}, so {result}; "
                "cancel it or let it end, then erase again",
                stored.state,
            )
    for hold in await store.holds(list(found)):
        raise WrongState(
            f"{called(hold.operation_id)} is under a hold, so {result}; "
            f"release it first, with `duly hold release {hold.operation_id}`",
            found[hold.operation_id].state,
        )
    linked = [it.id for it in found.values() if is_linked(it.options)]
    keepers = await Keepers.of(store, linked, lambda _: True)
    for key in filter(keepers.kept.__contains__, linked):
        workflow, held = keepers.kept[key]
        why, remedy = f"is {workflow.state}", "cancel that or let it end, then erase again"
        if held:
            why = "is under a hold"
            remedy = f"release that first, with `duly hold release {workflow.id}`"
        raise WrongState(
            f"{called(key)} belongs to the workflow {workflow.id}, which {why}, so {result}; {remedy}",
            found[key].state,
        )
    return keepers
