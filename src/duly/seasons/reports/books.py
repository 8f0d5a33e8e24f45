"""Reads what a season's records say of each account's rewards, a range of accounts at a time."""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from duly.seasons.base import Opened
from duly.store.sql.script import Rows, load

PAGE = 1000
SQL = load("duly.seasons.reports", "books.sql")


class Sent(NamedTuple):
    """A transfer: what was asked of the provider, and what it has moved. Both are signed."""

    id: str
    state: str
    amount: int
    moved: int

    @property
    def settled(self) -> bool:
        """Whether nothing more will happen to it."""
        return self.state in ("done", "written_off")


@dataclass(slots=True)
class Book:
    """One account's records of one reward in one season.

    `entitled` is its entitlement with its adjustments, and `due` what those say should move.
    `posted` is what the ledger moved. `ledger` and `balance` are of the wallet as a whole.
    """

    has_entitlement: bool = False
    entitled: int = 0
    due: int = 0
    written_off: int = 0
    posted: int = 0
    ledger: int = 0
    balance: int = 0
    transfers: list[Sent] = field(default_factory=list)


Books: TypeAlias = dict[tuple[str, str], Book]


async def pages(opened: Opened) -> AsyncIterator[Books]:
    """Every book. The ranges leave no gap, so a payment with no entitlement is found too."""
    store, season, after = opened.store, opened.season.name, ""
    while bound := await store.select(SQL["next bound"], season, after, PAGE - 1):
        sql = SQL["books"].format(accounts="account > $2 AND account <= $3")
        yield _books(await store.select(sql, season, after, bound[0][0]))
        after = bound[0][0]
    yield _books(await store.select(SQL["books"].format(accounts="account > $2"), season, after))


async def of_account(opened: Opened, account: str) -> Books:
    """The books of one account."""
    sql = SQL["books"].format(accounts="account = $2")
    return _books(await opened.store.select(sql, opened.season.name, account))


def _books(rows: Rows) -> Books:
    books: Books = defaultdict(Book)
    for account, reward, source, id, *figures in rows:
        book = books[account, reward]
        if source == "ledger":
            book.posted, book.ledger, book.balance = figures
        elif source in ("entitlement", "adjustment"):
            book.has_entitlement |= source == "entitlement"
            book.entitled += figures[0]
            book.due += figures[1]
            book.written_off += figures[2]
        else:
            book.transfers.append(Sent(id, source, *figures[:2]))
    return dict(sorted(books.items()))
