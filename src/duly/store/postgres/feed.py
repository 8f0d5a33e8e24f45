"""Reads the feed up to the oldest open transaction, whose records may yet commit."""

from duly.model.errors import StoreError
from duly.store.sql.feed import SQL, Place
from duly.store.sql.script import Rows, Script, Statement

_PAGE = SQL["page"].format(
    horizon="(SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint)", length="octet_length"
)
# Believing the journal small, the planner would sort all that follows the cursor for each page.
_WALK_THE_INDEX = """
SELECT set_config(name, 'off', true)
FROM unnest('{enable_sort,enable_seqscan,enable_bitmapscan,jit}'::text[]) name
"""
_HIGHEST = """
SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
       (SELECT position FROM duly.journal ORDER BY position DESC LIMIT 1)
"""


def following(place: Place, limit: int) -> Script[tuple[int, Rows]]:
    """Return the highest position given out, and the page after `place`."""
    yield Statement(_WALK_THE_INDEX)
    [(highest, written)] = yield Statement(_HIGHEST)
    if (written or 0) > highest:
        raise StoreError(
            "the journal is ahead of this server's transaction IDs, as after restoring a dump "
            "on another server, so new records would be skipped; see docs/journals.md for the cure"
        )
    return highest, (yield Statement(_PAGE, (*place, limit)))
