"""Where the next pass of a purge begins.

Endings and tombstones are indexed by age and not by type, which keeps writing them cheap. With a
bookmark, workers pass another app's only once.
"""

import json
from dataclasses import dataclass, field

from duly.engine.worker.purge.scopes import PurgeScope
from duly.model.retention import EVERYTHING, Part
from duly.model.time import SECOND
from duly.store.port import Document, Store

# Tombstones have their place under this, as if it were one more mask.
TOMBSTONES = int(Part.TOMBSTONE)
_KIND = "retention.bookmark"
# An ending is stamped a moment before it commits, so a bookmark stays this far behind the clock.
_MARGIN = 60 * SECOND
# Starting over finds an ending that took longer still and a tombstone that had to stay, and
# clears away unused bookmarks.
_LIFETIME = 90 * 86_400 * SECOND


@dataclass
class Bookmark:
    """For each mask, a time before which nothing of a scope is left at that mask, unless held."""

    name: str
    made_at: int
    times: dict[int, int] = field(default_factory=dict)
    version: int = 0

    @classmethod
    async def load(
        cls, store: Store, scope: PurgeScope, now: int, *, tidy: bool = True
    ) -> "Bookmark":
        """Return a scope's bookmark, or a new one. Without `tidy`, it only reads."""
        bookmark = cls(scope.name, now)
        for document in await store.documents(_KIND):
            made_at, times = json.loads(document.body)
            if tidy and now - made_at > _LIFETIME:
                await store.delete_document(document)
            elif document.name == scope.name:
                bookmark = cls(scope.name, made_at, dict(times), document.version)
        return bookmark

    def advance(self, mask: int, to: int, now: int) -> None:
        """Move on at a mask, as far as is safe."""
        # An operation that is left at an earlier mask can still arrive at this one.
        earlier = [m for m in range(mask) if m & mask == m] if mask < EVERYTHING else []
        to = min(to, now - _MARGIN, *(self.times.get(m, 0) for m in earlier))
        self.times[mask] = max(to, self.times.get(mask, 0))

    async def save(self, store: Store) -> bool:
        """Returns `False` if someone else has changed the bookmark."""
        body = json.dumps([self.made_at, list(self.times.items())])
        self.version += 1
        return await store.write_document(Document(_KIND, self.name, body, self.version - 1))


async def forget_bookmarks(store: Store) -> None:
    """Have workers look again from the earliest ending."""
    for name in await store.document_stamps(_KIND):
        while found := await store.documents(_KIND, name):
            if await store.delete_document(found[0]):
                break
