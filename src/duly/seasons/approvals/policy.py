"""The rule of two people: when a second one is needed, and who can be that one. It is pure.

The seal and a correction ask it about a whole cutoff, and a payout about each adjustment.
"""

import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

# By account, and then by reward.
Earnings: TypeAlias = Mapping[str, Mapping[str, int]]

NOTHING: Mapping[str, int] = {}
_NAMED = 10  # of the rewards that move too far


@dataclass(frozen=True, slots=True)
class Agreed:
    """What needs nobody's approval any more, and how far one operator may take a reward from it.

    `known` are the rewards that the agreed rules give. Without `thresholds`, any amount is free.
    """

    earned: Earnings = field(default_factory=dict)
    thresholds: Mapping[str, int] = field(default_factory=dict)
    known: Collection[str] = ()

    def threshold(self, reward: str) -> int | None:
        """The largest change that is free, or None if every change is."""
        return 0 if self.thresholds and reward not in self.known else self.thresholds.get(reward)


class Earning(NamedTuple):
    """What an account would earn of a reward. `at_once` is what a paid one would gain or lose."""

    account: str
    reward: str
    after: int
    at_once: int = 0

    def amount_in(self, earned: Earnings) -> int:
        """What its account earns of its reward there."""
        return earned.get(self.account, NOTHING).get(self.reward, 0)


def why_a_second_person(
    agreed: Agreed, moves: Iterable[Earning], doubts: Sequence[str] = ()
) -> list[str]:
    """Say why a proposal needs a second person, in a sentence for each cause. None means no need.

    `doubts` are the causes to think that events are missing. A move is measured from what was
    agreed, and not from the move before it, so that small ones add up.
    """
    large = [(size, move) for move in moves if (size := _too_far(agreed, move))]
    named = heapq.nlargest(_NAMED, large, key=lambda pair: pair[0])
    more = [f"{len(large) - _NAMED:,} more rewards move too far"] if len(large) > _NAMED else []
    return [*doubts, *(_in_words(agreed, move) for _, move in named), *more]


def moves_between(before: Earnings, after: Earnings) -> Iterator[Earning]:
    """Yield each reward that differs, with its amount in `after`."""
    for account in sorted({*before, *after}):
        old, new = before.get(account, NOTHING), after.get(account, NOTHING)
        for reward in sorted({*old, *new}) if old != new else ():
            if old.get(reward, 0) != new.get(reward, 0):
                yield Earning(account, reward, new.get(reward, 0))


def is_approved(makers: Collection[str], signers: Collection[str], unproven: str | None) -> bool:
    """Whether these signatures show that two people stand behind what `makers` made.

    One is enough from somebody who had no hand in it. `unproven` is an ID that anybody could have
    acted under: it signs nothing, and any signer may have been it.
    """
    proven = set(signers) - {unproven}
    if makers and unproven not in makers and proven.difference(makers):
        return True
    return len(proven) > 1


def _too_far(agreed: Agreed, move: Earning) -> int:
    """The size of a move that is above its threshold, and otherwise 0."""
    threshold = agreed.threshold(move.reward)
    size = max(abs(move.after - move.amount_in(agreed.earned)), abs(move.at_once))
    return size if threshold is not None and size > threshold else 0


def _in_words(agreed: Agreed, move: Earning) -> str:
    said = f"{move.account!r} would earn {move.after:,} {move.reward}"
    if move.reward not in agreed.known:
        return f"{said}, which is a new reward"
    return (
        f"{said} in place of {move.amount_in(agreed.earned):,}, "
        f"and approval_above is {agreed.thresholds[move.reward]:,}"
    )
