"""Purges what is past its period: one batch at a time, with a rest after each."""

import time
from typing import TYPE_CHECKING

from duly.engine.session import Session
from duly.model.retention import Part, Retention
from duly.model.time import SECOND, to_seconds
from duly.store.port import Store
from duly.store.retention import Cutoffs, Swept

if TYPE_CHECKING:
    from duly.engine.app import App

BATCH = 500
_ACTOR = "retention"
_IDLE_SECONDS = 60
# So many times as long as its batch took, which leaves three quarters of the time to other work.
_REST = 3


async def cutoffs_now(store: Store, retention: Retention) -> Cutoffs:
    """Turn periods into the latest endings that they have run out for, on the store's clock."""
    given = {
        Part.PAYLOAD: retention.payloads,
        Part.OUTCOME: retention.outcomes,
        Part.JOURNAL: retention.journals,
        Part.DEAD_LETTER: retention.dead_letters,
    }
    periods = {part: to_seconds(p, "a period") for part, p in given.items() if p is not None}
    now = await store.now() if periods else 0
    return {part: now - round(seconds * SECOND) for part, seconds in periods.items()}


async def sweep(store: Store, cutoffs: Cutoffs, actor: str) -> tuple[Swept, float]:
    """Purge a batch of operations and one of keys. Return what went, and the seconds to rest."""
    began = time.monotonic()
    operations = await store.purge_due(cutoffs, BATCH, actor)
    keys = await store.purge_keys(BATCH, actor)
    both = Swept(
        max(operations.found, keys.found),
        operations.taken + keys.taken,
        operations.tally + keys.tally,
    )
    return both, _REST * (time.monotonic() - began)


class Purger:
    """Every worker's chore. One that is beaten to a batch leaves the backlog to the winner."""

    def __init__(self, app: "App") -> None:
        self._app = app

    async def __call__(self, session: Session) -> float:
        cutoffs = await cutoffs_now(session.store, self._app.retention)
        swept, rest = await sweep(session.store, cutoffs, _ACTOR)
        return rest if swept.found == BATCH and swept.taken else _IDLE_SECONDS
