"""The part of the store port that purges, and that bars purging."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from datetime import datetime
from functools import cache
from typing import NamedTuple, Protocol, TypeAlias

from duly.model.retention import EVERYTHING, Part
from duly.model.sealed import SEALED_FACTS
from duly.model.time import rfc3339

# A part is due for operations that ended at or before its cutoff. One without a cutoff is kept.
Cutoffs: TypeAlias = Mapping[Part, int]
# Each mask of purged parts under which an ending still has something left.
MASKS = (*range(EVERYTHING), int(Part.DEAD_LETTER))


@dataclass(frozen=True, slots=True)
class Tally:
    """How many of each kind a purge took, or would take.

    `held` and `unread` count the operations that were due, and that holds and observers kept.
    `audit_entries` are those that earlier purges wrote.
    """

    payloads: int = 0
    outcomes: int = 0
    journals: int = 0
    dead_letters: int = 0
    idempotency: int = 0
    held: int = 0
    unread: int = 0
    tombstones: int = 0
    audit_entries: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def counts(self) -> dict[str, int]:
        """Return the counts that are not zero, by name."""
        return {name: count for name, count in asdict(self).items() if count}


class EndedOperation(NamedTuple):
    """An operation that has ended, as a purge finds it."""

    id: str
    ended_at: int
    type: str
    options: str | None = None


class Lineage(NamedTuple):
    """Where an operation stands in its chain. Its tombstone keeps this, so its copies can be found.

    A tombstone of format 1 has none of it.
    """

    correlation_id: str | None = None
    causation_id: str | None = None
    created_at: int | None = None
    ended_at: int | None = None


class Remnant(NamedTuple):
    """The tombstone of an operation that is gone whole. One of format 1 lacks the last three."""

    id: str
    purged_at: int
    type: str
    parts: int
    correlation_id: str | None
    causation_id: str | None
    ended_at: int | None


class PurgeEntry(NamedTuple):
    """The audit entry of one batch of a purge."""

    id: str
    at: int


class Swept(NamedTuple):
    """One batch: how many it `found` due, and how many of those were still there to be `taken`."""

    found: int = 0
    taken: int = 0
    tally: Tally = Tally()
    barred: bool = False  # by a hold on a workflow above them


@dataclass(frozen=True, slots=True)
class Hold:
    """A bar on every purge of one operation: why, who placed it, and when."""

    operation_id: str
    reason: str
    actor: str
    at: datetime
    id: str

    def to_dict(self) -> dict[str, str]:
        """Return the hold in its JSON form, in which `id` is the operation's."""
        return {
            "id": self.operation_id,
            "hold_id": self.id,
            "reason": self.reason,
            "actor": self.actor,
            "at": rfc3339(self.at),
        }


@cache
def remaining(purged: int) -> tuple[Part, ...]:
    """What is left of an ending with this mask. A dead letter is one part, and goes whole."""
    if purged & Part.DEAD_LETTER:
        return (Part.DEAD_LETTER,)
    return tuple(part for part in EVERYTHING if not purged & part)


def due_parts(purged: int, ended_at: int, cutoffs: Cutoffs) -> Part:
    """The parts of an ending that are left, and past their cutoffs."""
    return Part(sum(p for p in remaining(purged) if p in cutoffs and ended_at <= cutoffs[p]))


def tally(parts: Part, count: int = 1) -> Tally:
    """Count these parts of so many operations."""
    return Tally(*(count if part in parts else 0 for part in (*EVERYTHING, Part.DEAD_LETTER)))


def without_message(error: str) -> str:
    """What stays of an ending's error when its journal is purged."""
    facts = {name: it for name, it in json.loads(error).items() if name != SEALED_FACTS}
    return json.dumps(facts | {"message": ""}, separators=(",", ":"))


class RetentionStore(Protocol):
    """A purge skips what is unfinished or held, and commits with its tombstones and audit entry."""

    async def endings(self, mask: int, since: int, until: int, limit: int) -> list[EndedOperation]:
        """Return the earliest endings at a mask that are not held. Both times are inclusive."""

    async def count_expired_keys(self) -> int:
        """Count what `purge_keys` would take."""

    async def keys_overdue(self) -> int:
        """Return how long ago the first key that `purge_keys` would take expired, or 0."""

    async def purge(
        self, ids: Sequence[str], cutoffs: Cutoffs, actor: str, above: Sequence[str] = ()
    ) -> Swept:
        """Purge the due parts of these operations, unless one of those `above` them is held.

        Its tags, and a workflow's inbox and signals, go with its value.
        """

    async def replays(self, ids: Sequence[str]) -> dict[str, str]:
        """Return the ID of the replay of each operation that has had one."""

    async def purge_keys(self, limit: int, actor: str) -> Swept:
        """Delete up to `limit` expired idempotency records. With none, it only reads."""

    async def lineages(self, ids: Sequence[str]) -> dict[str, Lineage]:
        """Return the lineage of those of the operations that have a tombstone."""

    async def remnants(self, since: int, until: int, limit: int) -> list[Remnant]:
        """Return the earliest by the time of their purge. Both times are inclusive."""

    async def live_chains(self, roots: Sequence[str]) -> set[str]:
        """Return those correlation IDs of which an operation exists, be it the root itself."""

    async def delete_remnants(self, remnants: Sequence[Remnant]) -> int:
        """Delete these tombstones, and count those that were still there."""

    async def purge_entries(self, since: int, until: int, limit: int) -> list[PurgeEntry]:
        """Return the earliest. Both times are inclusive."""

    async def delete_purge_entries(self, entries: Sequence[PurgeEntry]) -> int:
        """Delete these from the audit log, and count those that were still there."""

    async def scrub(self) -> str | None:
        """Clear old data out of the store's own files, as far as a client can. May return a warning."""

    async def place_hold(self, operation_id: str, reason: str, actor: str) -> Hold | None:
        """Add a hold, with an audit entry, unless there is no such operation.

        One with the same reason and actor is returned as it is. No purge of the operation commits
        after this has.
        """

    async def release_hold(self, operation_id: str, hold_id: str, actor: str) -> bool:
        """Remove one hold, with an audit entry, and say whether it was there."""

    async def holds(self, ids: Sequence[str] | None = None) -> list[Hold]:
        """Return the holds on these operations, or all holds, by operation and then by ID."""
