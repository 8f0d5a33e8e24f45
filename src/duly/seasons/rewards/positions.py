"""Reads where a batch of accounts stands, for a dry run and for a payout alike."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from duly.seasons.rewards.changes import NOTHING, Position, Step, Terms, decide
from duly.seasons.rewards.ledger import SQL, Ledger
from duly.store.sql.script import Rows, Script, Statement

_UNTOUCHED = Position()
_NONE: Mapping[str, Position] = {}


class Plan(NamedTuple):
    """The steps of a batch, and what they were decided on. `arrears` are by account, reward and season."""

    steps: list[Step]
    positions: Mapping[str, Mapping[str, Position]]
    arrears: dict[tuple[str, str], dict[str, int]]
    ledger: Ledger


def flagged_in(rulings: Rows) -> set[str]:
    """The accounts that are pending or confirmed, given the rows of the statement `flags`."""
    latest = {row[0]: row[1] for row in rulings}
    return {account for account, kind in latest.items() if kind != "cleared"}


def planning(terms: Terms, season_id: int, accounts: list[str], *, lock: bool) -> Script[Plan]:
    """Decide on these accounts. Flags are those of now, so that one raised after the seal holds."""
    positions = yield from _reading_history(terms, accounts)
    arrears: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for account, reward, season, amount in (yield Statement(SQL["arrears"], [accounts])):
        arrears[account, reward][season] = amount
        if season == terms.season:
            positions[account][reward].put_off = amount
        else:
            positions[account][reward].arrears += amount
    ledger = yield from Ledger.reading(accounts, lock=lock)
    for (account, reward), (balance, _) in ledger.wallets.items():
        if reward in positions.get(account, _NONE):
            positions[account][reward].balance = balance
    flags = flagged_in((yield Statement(SQL["flags"], (season_id, accounts))))
    steps: list[Step] = []
    for account in accounts:
        earned, known = terms.earned.get(account, NOTHING), positions.get(account, _NONE)
        flagged = account in flags
        for reward in sorted({*earned, *known}) if known else earned:
            steps += decide(terms, account, reward, known.get(reward, _UNTOUCHED), flagged)
    return Plan(steps, positions, arrears, ledger)


def _reading_history(terms: Terms, accounts: list[str]) -> Script[dict[str, dict[str, Position]]]:
    positions: dict[str, dict[str, Position]] = defaultdict(lambda: defaultdict(Position))
    batch = terms.season, accounts
    for account, reward, amount, cutoff, taken in (yield Statement(SQL["entitlements"], batch)):
        positions[account][reward] = Position(amount, cutoff, taken=taken)
    if terms.cutoff > terms.first_paid:
        adjusted = yield Statement(SQL["adjusted"], batch)
        for account, reward, amount, cutoff, lost, taken, waived in adjusted:
            position = positions[account][reward]
            position.due += amount
            position.written_off += lost
            position.taken += taken
            position.cutoff, position.waived = cutoff, waived
        approved = Statement(SQL["approved"], (terms.season, terms.cutoff, accounts))
        for account, reward, approver in (yield approved):
            positions[account][reward].approved_by = approver
    if terms.destination == "provider":
        for account, reward, amount, moved in (yield Statement(SQL["transferred"], batch)):
            if moved is None:
                positions[account][reward].in_transit = True
            else:
                positions[account][reward].written_off += moved - amount
    return positions
