"""Reads the feed. With one writer, records commit in the order of their positions."""

from duly.store.sql.feed import SQL, Place
from duly.store.sql.script import Rows, Script, Statement

_PAGE = SQL["page"].format(horizon=2**63 - 1, length="length")
_HIGHEST = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'duly_journal'"


def following(place: Place, limit: int) -> Script[tuple[int, Rows]]:
    """Return the highest position given out, and the page after `place`."""
    [(highest,)] = yield Statement(_HIGHEST)
    return highest, (yield Statement(_PAGE, (*place, limit)))
