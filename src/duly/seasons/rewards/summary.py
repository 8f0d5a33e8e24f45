"""Adds a run's steps up to its report, in bounded memory."""

import heapq
from collections import Counter
from collections.abc import Sequence

from duly.seasons.arguments import whole
from duly.seasons.rewards.changes import Step
from duly.seasons.rewards.money import Payout

MAX_LISTED = 1_000_000


class Summary:
    """Counts every step, and keeps the `limit` largest."""

    def __init__(self, limit: int) -> None:
        self._limit = whole(limit, "limit", 0, MAX_LISTED)
        self._largest: list[Step] = []
        self._outcomes: Counter[str] = Counter()
        self._gained: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    def add(self, steps: Sequence[Step]) -> None:
        """Take in a batch."""
        steps = [step for step in steps if step.at_stake]
        alike = Counter((step.outcome, step.reward, step.at_stake) for step in steps)
        for (outcome, reward, amount), count in alike.items():
            self._outcomes[outcome] += count
            if outcome == "applied":
                (self._gained if amount > 0 else self._lost)[reward] += abs(amount) * count
        self._largest += steps
        if len(self._largest) > 2 * self._limit:
            self._largest = self._listed()

    def report(
        self, season: str, number: int, cutoff: str | None, confirmed: bool, unapproved: bool
    ) -> Payout:
        """The report for the cutoff of this number and ID."""
        changes, outcomes = [step.report(season, number) for step in self._listed()], self._outcomes
        return Payout(
            season=season,
            cutoff=cutoff,
            confirmed=confirmed,
            cutoff_needs_approval=unapproved,
            applied=outcomes["applied"],
            withheld=outcomes["withheld"],
            needs_approval=outcomes["needs_approval"],
            in_transit=outcomes["in_transit"],
            unpaid=outcomes["unpaid"],
            gained=self._gained,
            lost=self._lost,
            changes=changes,
            more=outcomes.total() - len(changes),
        )

    def _listed(self) -> list[Step]:
        return heapq.nlargest(self._limit, self._largest, key=lambda s: abs(s.at_stake))
