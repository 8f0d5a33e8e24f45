"""What an account's events come to, and where that puts it. Nothing here touches a store."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from duly.seasons.rules import Rules

# An account's score, when it got there, and the event that settled a `latest` score.
Tally: TypeAlias = tuple[int, int, str]


def _sign(rules: Rules) -> int:
    """The factor between a score and its merit, of which less is always better."""
    return -1 if rules.order == "descending" else 1


def fold(rules: Rules, tallies: dict[str, Tally], events: Iterable[Sequence[Any]]) -> None:
    """Add events that count, in any order. Each begins `event_id, account, score, occurred_at`."""
    mode, factor = rules.score, _sign(rules)
    for event in events:
        event_id, account, score, at = event[:4]
        old = tallies.get(account)
        if mode == "sum":
            tallies[account] = (old[0] + score, max(old[1], at), "") if old else (score, at, "")
        elif mode == "best":
            if not old or (factor * score, at) < (factor * old[0], old[1]):
                tallies[account] = score, at, ""
        elif not old or (at, event_id) > old[1:]:
            tallies[account] = score, at, event_id


def sort_key(rules: Rules, tally: Tally) -> tuple[int, int]:
    """The merit and tie of a tally. Accounts that agree in both are listed by ID."""
    return _sign(rules) * tally[0], tally[1] if rules.ties == "earliest" else 0
