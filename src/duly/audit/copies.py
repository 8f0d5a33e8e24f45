"""Finds the operations that Duly gave a copy of another's value.

Those are replays, redelivered messages, follow-ups and a workflow's steps. Each is caused by the
operation that it copies, so they are all in one correlation chain.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from duly.engine.commands.read import known
from duly.engine.support.moves import parent_of
from duly.engine.worker.purge.tombstones import may_have_copies
from duly.model.endings import DeadLetter, Ended
from duly.model.options import Options, as_argument
from duly.model.sealed import Bound, is_damaged, require_clear
from duly.store.port import Payloads, Query, Store, Stored
from duly.store.retention import Lineage

_PAGE = 1000


class _Member(NamedTuple):
    """An operation in a chain. `stored` is `None` if only its tombstone is left."""

    id: str
    type: str
    purged: int
    lineage: Lineage
    stored: Stored | None

    @property
    def may_have_copies(self) -> bool:
        return may_have_copies(self.type, self.purged)


async def with_copies(store: Store, ids: Collection[str]) -> dict[str, Stored]:
    """Return what exists of these operations, and of all earlier and later copies of them."""
    members = await _members(store, ids)
    for root in {it.lineage.correlation_id or it.id for it in members.values()}:
        members |= await _chain(store, root)
    while purged := await _members(store, _other_causes(members)):
        members |= purged
    links, found, left = await _links(store, members), set(ids), list(ids)
    while left:
        new = links[left.pop()] - found
        found |= new
        left += new
    return {it.id: it.stored for it in members.values() if it.stored and it.id in found}


async def _links(store: Store, members: dict[str, _Member]) -> dict[str, set[str]]:
    """For each operation, those that must be erased with it."""
    links: dict[str, set[str]] = defaultdict(set)
    rows = [it.stored for it in members.values() if it.stored]
    workflows = {it.id for it in rows if Options.load(it.options).workflow}
    workflows.update(filter(None, map(parent_of, rows)))
    for it in members.values():
        cause = members.get(it.lineage.causation_id or "")
        if it.stored and (parent := parent_of(it.stored)):
            links[parent].add(it.id)
            if origin := it.stored.origin_id:  # a replay of its workflow ran it again
                links[origin].add(it.id)
                links[it.id].add(origin)
            continue
        if cause and cause.id in workflows and it.stored is None:
            links[cause.id].add(it.id)  # it may have been a step, with steps of its own
        if cause is None or not (cause.may_have_copies or _may_follow(it, cause)):
            continue
        found = await store.payloads([it.id, cause.id])
        value, original = (_comparable(each.id, found.get(each.id)) for each in (it, cause))
        if value is not None and _reports_on(value, cause.id):
            links[cause.id].add(it.id)  # it has the error's message, which may quote the value
        elif _is_copy(it, value, cause, original):
            links[cause.id].add(it.id)
            if it.type == cause.type:  # a replay, where a follow-up is work of its own
                links[it.id].add(cause.id)
    return links


def _comparable(operation_id: str, found: Payloads | None) -> str | None:
    """A damaged value counts as a purged one. Without its key, an erasure would have to guess."""
    if found is None or is_damaged(found.value):
        return None
    require_clear(found.value, Bound.VALUE.describe(operation_id))
    return found.value


def _may_follow(it: _Member, cause: _Member) -> bool:
    """Whatever way an operation ended, it may have been run again, or have an `on_end`."""
    created, ended = it.lineage.created_at, cause.lineage.ended_at
    if it.stored is None:
        return it.type == cause.type and (created or 0) > (ended or math.inf)
    return bool(it.stored.origin_id) or cause.stored is None or cause.stored.options is not None


def _is_copy(it: _Member, value: str | None, cause: _Member, original: str | None) -> bool:
    """Tell a copy from other work that the cause's handler deferred."""
    if it.stored and it.stored.origin_id:
        return True
    if not cause.may_have_copies:
        return it.stored is None
    created, ended = it.lineage.created_at, cause.lineage.ended_at
    if created is not None and ended is not None and created < ended:
        return False  # a handler defers before its end
    if value is not None and original is not None:
        return value == original or _has_as_argument(value, original)
    return it.type == cause.type or None not in (created, ended)


def _has_as_argument(value: str, original: str) -> bool:
    """Whether a value is that of a task which was given `original` as its one argument."""
    data = json.loads(value)
    names = data if isinstance(data, dict) and len(data) == 1 else ()
    return any(value == as_argument(name, original) for name in names)


def _reports_on(value: str, operation_id: str) -> bool:
    """Whether a value, or a task's one argument, is the `DeadLetter` or `Ended` of an operation."""
    data = json.loads(value) if operation_id in value else None
    fields = data if isinstance(data, dict) else {}
    if len(fields) == 1 and isinstance(argument := next(iter(fields.values())), dict):
        fields = argument
    return any(
        fields.keys() == report.model_fields.keys() and fields[name] == operation_id
        for report, name in ((DeadLetter, "operation_id"), (Ended, "id"))
    )


async def _chain(store: Store, root: str) -> dict[str, _Member]:
    found: dict[str, _Member] = {}
    after = None
    while page := await store.search(Query(correlation_id=root, after=after, limit=_PAGE)):
        found |= {stored.id: _member(stored) for stored in page}
        after = page[-1].id
    return found


async def _members(store: Store, ids: Collection[str]) -> dict[str, _Member]:
    found = await known(store, list(ids)) if ids else {}
    gone = [key for key, it in found.items() if not isinstance(it, Stored)]
    lineages = await store.lineages(gone) if gone else {}
    return {
        key: _member(it)
        if isinstance(it, Stored)
        else _Member(key, it.type, it.parts, lineages[key], None)
        for key, it in found.items()
        if isinstance(it, Stored) or key in lineages  # a tombstone may just have gone
    }


def _member(it: Stored) -> _Member:
    lineage = Lineage(it.correlation_id, it.causation_id, it.created_at, it.ended_at)
    return _Member(it.id, it.type, it.purged, lineage, it)


def _other_causes(members: dict[str, _Member]) -> set[str]:
    return {cause for it in members.values() if (cause := it.lineage.causation_id)} - members.keys()
