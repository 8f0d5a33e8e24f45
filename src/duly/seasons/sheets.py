"""Sheets: the stored standings of cutoffs, written and removed in short transactions."""

from collections.abc import Sequence
from hashlib import sha256

from duly.seasons.base import Opened, locking
from duly.seasons.drafts import Draft
from duly.seasons.ranking import Line
from duly.store.sql.script import Script, Statement, load

SQL = load("duly.seasons", "sheets.sql")
BATCH = 10_000
_COLUMNS = "place:bigint rank:bigint account:text score:bigint sheet:bigint"


async def write(opened: Opened, draft: Draft) -> int:
    """Store a draft's lines, unless another cutoff is made meanwhile, and return their sheet.

    The sheet follows from the digest, so whoever writes it at once or again writes the same rows.
    """
    sheet = int(sha256(f"{opened.season.id} {draft.digest}".encode()).hexdigest()[:15], 16)

    def writing(lines: Sequence[Line]) -> Script[bool]:
        if (yield from locking(opened.season)).cutoff != draft.follows:
            return False
        yield Statement(SQL["begin"], (sheet, opened.season.id))
        rows = [(*line, sheet) for line in lines]
        table = "duly.season_standings"
        yield from opened.store.inserting(table, _COLUMNS, rows, "ON CONFLICT DO NOTHING")
        return True

    for at in range(0, draft.ranked, BATCH):
        if not await opened.store.transact(writing(draft.lines[at : at + BATCH])):
            break
    return sheet


def counting(sheet: int) -> Script[int]:
    """How many lines a sheet has."""
    [(count,)] = yield Statement(SQL["count"], [sheet])
    return int(count)


async def sweep(opened: Opened) -> None:
    """Remove the sheets that killed or overtaken seals left behind."""

    def removing() -> Script[bool]:
        yield from locking(opened.season)
        for (sheet,) in (yield Statement(SQL["abandoned"], [opened.season.id])):
            [(last,)] = yield Statement(SQL["last place"], [sheet])
            if last is None:
                yield Statement(SQL["forget"], [sheet])
            else:
                yield Statement(SQL["shorten"], (sheet, last - BATCH))
            return True
        return False

    while await opened.store.transact(removing()):
        pass


async def page(opened: Opened, sheet: int, after: int, limit: int) -> list[Line]:
    """The lines that follow a place."""
    return list(map(Line._make, await opened.store.select(SQL["page"], sheet, after, limit)))


async def lines_of(opened: Opened, sheet: int, accounts: Sequence[str]) -> dict[str, Line]:
    """The lines of those of the accounts that are ranked."""
    rows = await opened.store.select(SQL["of accounts"], sheet, list(accounts))
    return {line.account: line for line in map(Line._make, rows)}
