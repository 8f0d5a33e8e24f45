"""The one ranking: live standings, cutoffs, exports and rewards all take their ranks from it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from duly.seasons.rules import Rules


class Line(NamedTuple):
    """One account's standing. `place` counts 1, 2, 3 even where ranks are shared."""

    place: int
    rank: int
    account: str
    score: int


def ranking(
    rules: Rules, scores: Iterable[Sequence[Any]], place: int = 1, rank: int = 1
) -> Iterator[Line]:
    """Rank rows of `sort_key, tie_key, account, score`, which come in that order.

    The first has this place, and this rank if ranks are shared.
    """
    shared, previous = rules.ties == "shared", None
    for at, (_, _, account, score) in enumerate(scores, place):
        if not shared or previous not in (None, score):
            rank = at
        previous = score
        yield Line(at, rank, account, score)
