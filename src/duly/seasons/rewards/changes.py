"""Decides how one account's reward changes, and what is paid, taken back, put off or written off."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from duly.seasons.approvals.policy import NOTHING as NOTHING
from duly.seasons.approvals.policy import Agreed, Earning, why_a_second_person
from duly.seasons.approvals.policy import Earnings as Earnings
from duly.seasons.rewards.money import Change, Destination, Outcome, adjustment_id, entitlement_id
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


_UNMOVED = Split()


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


@dataclass(frozen=True, slots=True)
class PayoutInputs:
    """What holds for every account under one cutoff. Cutoffs go by their numbers."""

    season: str
    cutoff: int
    first_paid: int
    destination: Destination
    earned: Earnings
    earned_first: Earnings
    earned_before: Earnings
    confirmed: Collection[str]
    voided_since: Mapping[int, Collection[str]]
    recovery: Recovery
    recovery_others: Recovery
    agreed: Agreed


@dataclass(slots=True)
class Position:
    """Where one reward of one account stands. `cutoff` last changed it, and is 0 if none has.

    `taken` went to other seasons' arrears. `waived` was written off while it was not at fault.
    """

    due: int = 0
    cutoff: int = 0
    written_off: int = 0
    waived: int = 0
    taken: int = 0
    put_off: int = 0
    arrears: int = 0
    balance: int = 0
    in_transit: bool = False
    approved_by: str | None = None


class RewardStep(NamedTuple):
    """An entitlement or an adjustment. `since` is the cutoff that gave `before`, or the entitlement.

    `reopened` is an earlier write-off that it recovers, and `waived` the position's from then on.
    """

    account: str
    reward: str
    kind: Literal["entitlement", "adjustment"]
    before: int
    after: int
    outcome: Outcome
    since: int = 0
    split: Split = _UNMOVED
    policy: Recovery | None = None
    reopened: int = 0
    waived: int = 0

    @property
    def at_stake(self) -> int:
        """What the account gains or loses by it."""
        return self.after - self.before - self.reopened

    def id(self, season: str, cutoff: int) -> str:
        """Its ID, which is also its key at a provider."""
        if self.kind == "entitlement":
            return entitlement_id(season, self.account, self.reward)
        return adjustment_id(season, self.account, self.reward, cutoff)

    def report(self, season: str, cutoff: int) -> Change:
        """Its public form."""
        return Change(
            id=self.id(season, cutoff),
            kind=self.kind,
            account=self.account,
            reward=self.reward,
            before=self.before,
            after=self.after,
            amount=self.after - self.before,
            outcome=self.outcome,
            policy=self.policy,
            **self.split._asdict(),
        )


def decide(
    inputs: PayoutInputs, account: str, reward: str, at: Position, flagged: bool
) -> list[RewardStep]:
    """Return nothing if the reward is right, and otherwise what changes it or why that waits."""
    earned = inputs.earned.get(account, NOTHING).get(reward, 0)
    if earned == at.due and not _reopened(inputs, account, at):
        return []
    if at.in_transit or (flagged and earned > at.due):
        outcome: Outcome = "in_transit" if at.in_transit else "withheld"
        kind: Literal["entitlement", "adjustment"] = "adjustment" if at.cutoff else "entitlement"
        return [RewardStep(account, reward, kind, at.due, earned, outcome)]
    if at.cutoff:
        return [_adjust(inputs, account, reward, at, earned)]
    # Whatever a correction adds to the first payout is an adjustment, and so may need approval.
    first = min(earned, inputs.earned_first.get(account, NOTHING).get(reward, 0))
    since = inputs.cutoff if first == earned else inputs.first_paid
    split = gain(first, 0, 0, at.arrears)
    entitlement = RewardStep(account, reward, "entitlement", 0, first, "applied", since, split)
    if first == earned:
        return [entitlement]
    at = Position(first, since, arrears=at.arrears - split.taken, approved_by=at.approved_by)
    adjustment = _adjust(inputs, account, reward, at, earned)
    return [entitlement, adjustment] if first or adjustment.outcome == "applied" else [adjustment]


def _adjust(
    inputs: PayoutInputs, account: str, reward: str, at: Position, earned: int
) -> RewardStep:
    was_right = inputs.earned_before.get(account, NOTHING).get(reward, 0) == at.due
    since = inputs.cutoff - 1 if was_right else at.cutoff
    reopened = _reopened(inputs, account, at)
    held, policy = at.due + reopened, None
    at_fault = account in inputs.confirmed or account in inputs.voided_since.get(since, ())
    if earned < held:
        policy = inputs.recovery if at_fault else inputs.recovery_others
    step = RewardStep(
        account, reward, "adjustment", at.due, earned, "applied", since, _UNMOVED, policy, reopened
    )
    size = abs(step.at_stake)
    move = Earning(account, reward, earned, size)
    if (
        inputs.agreed.thresholds
        and not at.approved_by
        and why_a_second_person(inputs.agreed, [move])
    ):
        return step._replace(outcome="needs_approval")
    if policy is None:
        split = gain(size, at.written_off, at.put_off, at.arrears)
        return step._replace(split=split, waived=max(at.waived + split.written_off, 0))
    # Arrears are met first, so that part of a reward is the last to be lost. It is owed again.
    restored = 0 if policy == "waive" else min(held, at.taken) - min(earned, at.taken)
    balance = at.balance if inputs.destination == "wallet" else None
    split = loss(size - restored, policy, balance, at.written_off - reopened)
    waived = at.waived - reopened + (0 if at_fault else split.written_off)
    split = split._replace(
        put_off=split.put_off + restored, written_off=split.written_off - reopened
    )
    return step._replace(split=split, waived=0 if reopened else waived)


def _reopened(inputs: PayoutInputs, account: str, at: Position) -> int:
    """What a confirmed account was let keep while it seemed honest, and `recovery` now takes."""
    if at.waived and account in inputs.confirmed and inputs.recovery != "waive":
        return 0 if at.cutoff == inputs.cutoff else max(min(at.waived, at.written_off), 0)
    return 0
