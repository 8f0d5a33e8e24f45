"""Which types an app's periods apply to, where several apps share a store.

An app has no name, so it is known by the types that its user declared. Its workers publish those
with its periods, and where two apps declare one type, the longer period applies.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from duly.engine.runtime.runtime import Runtime
from duly.model.retention import Part, Retention
from duly.model.time import SECOND, to_seconds
from duly.store.port import Document, Store, Stored
from duly.store.retention import MASKS, Cutoffs, due_parts, remaining

# An app or an observer that no worker has run for this long has stopped.
STOPPED_AFTER = 7 * 86_400 * SECOND
_REPLACED_AFTER = 86_400 * SECOND
_KIND = "retention.policy"
_REFRESH = 3600 * SECOND
# Stands for the audit entries of purges. They name no type, so every app shares them.
AUDIT_LOG = "(audit log)"


@dataclass(frozen=True)
class PurgeScope:
    """The operations of some types, or with `None` of all, that ended from `since` to `until`."""

    types: frozenset[str] | None
    cutoffs: Cutoffs
    since: int = 0
    until: int = 2**62

    @property
    def name(self) -> str:
        """The same for as long as it covers the same operations, whatever the cutoffs."""
        return _digest([*(self.types or ()), str(self.since)])

    def stretches(self) -> Iterator[tuple[int, int]]:
        """Yield each mask at which a part has a cutoff, with the latest ending that is due there."""
        for mask in MASKS:
            if parts := self.cutoffs.keys() & remaining(mask):
                yield mask, min(self.until, max(self.cutoffs[part] for part in parts))

    @property
    def tombstones_until(self) -> int | None:
        """The latest purge whose tombstones are due, if they have a period."""
        return None if AUDIT_LOG in (self.types or ()) else self.cutoffs.get(Part.TOMBSTONE)

    def has(self, type: str) -> bool:
        """Whether it covers a type."""
        return self.types is None or type in self.types

    def due(self, it: Stored) -> bool:
        """Whether it covers an operation, and a part of that is past its period."""
        if it.ended_at is None or not (
            self.has(it.type) and self.since <= it.ended_at <= self.until
        ):
            return False
        return bool(due_parts(it.purged, it.ended_at, self.cutoffs))


@dataclass(frozen=True)
class Policy:
    """An app's periods in microseconds, and when a worker last published them."""

    user_types: frozenset[str]
    built_in_types: frozenset[str]  # those that Duly declares for it, such as messages
    periods: dict[Part, int]
    seen: int

    @classmethod
    def of(cls, runtime: Runtime, retention: Retention, now: int) -> "Policy":
        """Describe an app with these periods."""
        given = {
            Part.PAYLOAD: retention.payloads,
            Part.OUTCOME: retention.outcomes,
            Part.JOURNAL: retention.journals,
            Part.DEAD_LETTER: retention.dead_letters,
            Part.TOMBSTONE: retention.tombstones,
        }
        periods = {
            part: round(to_seconds(period, "a period") * SECOND)
            for part, period in given.items()
            if period is not None
        }
        declared = runtime.specs
        built_in = frozenset(name for name in declared if declared[name].module.startswith("duly."))
        return cls(frozenset(declared) - built_in, built_in, periods, now)

    @property
    def name(self) -> str:
        """Its document's name."""
        return _digest(self.user_types)

    @property
    def types(self) -> frozenset[str]:
        """All that it declares."""
        return self.user_types | self.built_in_types

    def cutoffs(self, *others: "Policy") -> Cutoffs:
        """The latest endings that the periods have run out for, both its own and the others'."""
        return {
            part: self.seen - max(each.periods[part] for each in (self, *others))
            for part in self.periods
            if all(part in other.periods for other in others)
        }


async def read_scopes(store: Store, own: Policy, *, publish: bool) -> list[PurgeScope]:
    """Return what an app may purge. A worker will also `publish` its policy."""
    others, version, fresh = [], 0, False
    for document in await store.documents(_KIND):
        found = _decode(document)
        if document.name == own.name:
            # `duly serve` declares messages, which `duly worker` and `duly purge` may not.
            own = replace(own, built_in_types=own.built_in_types | found.built_in_types)
            fresh = replace(found, seen=own.seen) == own and own.seen - found.seen < _REFRESH
            version = document.version
        else:
            others.append(found)
    if publish and not fresh:
        await store.write_document(Document(_KIND, own.name, _encode(own), version))
    return scopes(own, others)


async def types_of_strangers(store: Store, runtime: Runtime) -> set[str]:
    """Return the types of the apps that have run on a store, and have none in common with this one."""
    own = Policy.of(runtime, runtime.retention, 0).user_types
    others = [_decode(document).user_types for document in await store.documents(_KIND)]
    return {name for types in others if own.isdisjoint(types) for name in types}


def scopes(own: Policy, published: Collection[Policy]) -> list[PurgeScope]:
    """Group an app's types by the other apps that declare them too."""
    others = [other for other in published if _is_another_app(own, other)]
    groups: dict[tuple[int, ...], set[str]] = defaultdict(set)
    for name in own.types:
        groups[tuple(n for n, other in enumerate(others) if name in other.types)].add(name)
    found = []
    for numbers, names in groups.items():
        found += _shared(frozenset(names), own, [others[n] for n in numbers])
    if Part.TOMBSTONE in own.periods:
        log = replace(own, periods={Part.TOMBSTONE: own.periods[Part.TOMBSTONE]})
        found += _shared(frozenset({AUDIT_LOG}), log, others)
    return [scope for scope in found if scope.cutoffs]


def _shared(types: frozenset[str], own: Policy, sharing: list[Policy]) -> list[PurgeScope]:
    stopped = [other for other in sharing if _has_stopped(other, own.seen)]
    if not stopped:
        return [PurgeScope(types, own.cutoffs(*sharing))]
    # What ended long after an app stopped is not that app's.
    last = max(other.seen for other in stopped) + STOPPED_AFTER
    running = (other for other in sharing if other not in stopped)
    return [
        PurgeScope(types, own.cutoffs(*running), since=last + 1),
        PurgeScope(types, own.cutoffs(*sharing), until=last),
    ]


async def published_policies(store: Store) -> list[Policy]:
    """Return what the workers of every app, running or stopped, have published."""
    return [_decode(document) for document in await store.documents(_KIND)]


def _is_another_app(own: Policy, other: Policy) -> bool:
    """Tell it from an earlier version of this app, which shares types with it and has stopped."""
    if own.user_types.isdisjoint(other.user_types):
        return True
    grew = other.user_types < own.user_types  # as most deploys make it
    return own.seen - other.seen <= (_REPLACED_AFTER if grew else STOPPED_AFTER)


def _has_stopped(policy: Policy, now: int) -> bool:
    return now - policy.seen > STOPPED_AFTER


def _digest(names: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(sorted(names)).encode()).hexdigest()[:32]


def _encode(it: Policy) -> str:
    periods = list(it.periods.items())
    return json.dumps([sorted(it.user_types), sorted(it.built_in_types), periods, it.seen])


def _decode(document: Document) -> Policy:
    user_types, built_in_types, periods, seen = json.loads(document.body)
    by_part = {Part(part): period for part, period in periods}
    return Policy(frozenset(user_types), frozenset(built_in_types), by_part, seen)
