"""The part of the store port that keeps the failures that need attention.

An operation needs it from the commit in which it ends `failed` or `dead_lettered`, unless it is a
step that its workflow waited for. That lasts until it is purged or gets a *resolution*: the ID of
its first replay, in the commit that admits that, or `DISMISSED`, which a later replay replaces.
A replay is an admission that has an origin, and it resolves the operation that caused it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from duly.model.states import State
from duly.store.audit_log import AuditEntry

DISMISSED = "dismissed"
MESSAGE_READ = 400  # how much of an error's message a `Failure` has


class FailureKind(NamedTuple):
    """The failures of one type that ended in one state. A store lists them under `name`."""

    type: str
    state: State

    @property
    def name(self) -> str:
        """The text STATE:TYPE."""
        return f"{self.state}:{self.type}"


def kind_of(name: str) -> FailureKind:
    """Read a kind's `name`."""
    state, _, type = name.partition(":")
    return FailureKind(type, State(state))


class Failure(NamedTuple):
    """A failure in brief. `error` is JSON, which is cut off within a long message."""

    id: str
    owner: str
    error: str
    ended_at: int


def in_brief(error: str) -> str:
    """Cut an error off as a store does for a `Failure`."""
    return error[: error.find(',"message":') + 1 + MESSAGE_READ]


class Failures(Protocol):
    """Counts, lists and dismisses the failures that need attention, and no others."""

    async def failure_counts(self) -> dict[FailureKind, int]:
        """Count each kind that has any, exactly."""

    async def failures(self, kind: FailureKind, after: str | None, limit: int) -> list[Failure]:
        """Return a page, newest first. `after` is the last ID of the page before."""

    async def dismiss(self, entries: Sequence[AuditEntry]) -> int:
        """Dismiss each entry's operation if it needs attention, with that entry. Return how many."""
