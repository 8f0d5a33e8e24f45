"""Reads standings from the live scores, which are kept in the order of their ranks."""

from typing import NamedTuple

from duly.seasons.base import Opened
from duly.seasons.ranking.ranks import Line, ranking
from duly.store.sql.script import load

SQL = load("duly.seasons.ranking", "live.sql")


class Start(NamedTuple):
    """The line at which a page begins. A cutoff needs only its place."""

    place: int
    rank: int = 1
    sort_key: int = 0
    tie_key: int = 0
    account: str = ""


async def page(opened: Opened, start: Start, limit: int) -> tuple[list[Line], Start | None]:
    """The lines from a start, and the start of those that follow."""
    sql, key = (SQL["from"], start[2:]) if start.account else (SQL["from the top"], ())
    rows = await opened.store.select(sql, opened.season.board, limit + 1, *key)
    rules = await opened.rules_at(opened.season.board_version)
    lines = list(ranking(rules, rows, start.place, start.rank))
    following = Start(*lines.pop()[:2], *rows[-1][:3]) if len(lines) > limit else None
    return lines, following


async def around(opened: Opened, account: str, above: int, below: int) -> list[Line]:
    """An account's line with so many on each side, or none if it is not ranked."""
    select, board = opened.store.select, opened.season.board
    own = await select(SQL["score"], board, account)
    if not own:
        return []
    key = own[0][:3]
    # Its own row comes from the first read alone, so it is there once even if it moves meanwhile.
    before = await select(SQL["before"], board, above, *key) if above else ()
    after = await select(SQL["from"], board, below + 1, *key) if below else ()
    rows = [row for row in reversed(before) if row[2] != account]
    rows += [own[0], *[row for row in after if row[2] != account][:below]]
    [(better, level)] = await select(SQL["ahead"], board, *rows[0][:3])
    rules = await opened.rules_at(opened.season.board_version)
    return list(ranking(rules, rows, better + level + 1, better + 1))
