"""How a change of reward divides into what is paid, taken back, put off and written off."""

from functools import lru_cache
from typing import NamedTuple

from duly.seasons.rules import Recovery


class Split(NamedTuple):
    """The parts of a change: `paid + taken - recovered - owed - put_off - written_off`.

    A gain that undoes an earlier loss has a negative `put_off` or `written_off`.
    """

    paid: int = 0
    taken: int = 0
    recovered: int = 0
    owed: int = 0
    put_off: int = 0
    written_off: int = 0

    @property
    def moved(self) -> int:
        """By how much it changes what the account holds."""
        return self.paid - self.recovered - self.owed


@lru_cache(maxsize=1024)  # a whole tier asks the same
def gain(amount: int, written_off: int, put_off: int, arrears: int) -> Split:
    """Divide a gain. What this season wrote off or put off never left, so it is not paid again.

    `arrears` is what other seasons have put off.
    """
    kept = min(amount, max(written_off, 0))
    released = min(amount - kept, put_off)
    rest = amount - kept - released
    taken = min(rest, arrears)
    return Split(rest - taken, taken, 0, 0, -released, -kept)


def loss(amount: int, policy: Recovery, balance: int | None, written_off: int) -> Split:
    """Divide a loss. The `balance` at a provider is unknown, so all is owed until it answers.

    A negative `written_off` is a grant that never arrived, and so is not taken back.
    """
    unpaid = min(amount, max(-written_off, 0))
    rest = amount - unpaid
    if policy == "waive":
        return Split(written_off=amount)
    if policy == "next_season":
        return Split(put_off=rest, written_off=unpaid)
    recovered = min(rest, max(balance or 0, 0))
    if policy == "debt" or balance is None:
        return Split(recovered=recovered, owed=rest - recovered, written_off=unpaid)
    return Split(recovered=recovered, written_off=amount - recovered)


def settled(split: Split, moved: int) -> Split:
    """Restate a change by what its provider did move. The difference is written off."""
    written_off = split.written_off + moved - split.moved
    return Split(max(moved, 0), split.taken, max(-moved, 0), 0, split.put_off, written_off)
