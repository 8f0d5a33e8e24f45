"""What an approver is shown: why a second person is needed, what changed, and what will move."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from duly.seasons import rule_versions
from duly.seasons.approvals import SQL
from duly.seasons.approvals.policy import Earning, why_a_second_person
from duly.seasons.arguments import whole
from duly.seasons.context import OVERSEERS, Opened, SeasonsContext, Who
from duly.seasons.ranking import cutoffs
from duly.seasons.ranking.cutoffs import Cutoff
from duly.seasons.rewards import SQL as REWARDS_SQL
from duly.seasons.rewards.earnings import agreed_before, booked, earnings
from duly.seasons.rewards.money import adjustment_id
from duly.store.sql.script import Rows

MAX_LISTED = 10_000
M = TypeVar("M", bound=BaseModel)


class ProposedMove(BaseModel):
    """What an account gains or loses of a reward once `id` is approved."""

    id: str
    account: str
    reward: str
    amount: int


class ProposedRuling(BaseModel):
    """A ruling that the proposal applies."""

    kind: str
    account: str
    event_id: str | None
    reason: str
    actor: str


class Decision(BaseModel):
    """A rejection, or a signature that needs another beside it."""

    id: str
    actor: str
    verdict: Literal["signed", "rejected"]
    reason: str | None


class Proposal(BaseModel):
    """What waits for approval under the current cutoff, whose ID approves or rejects all of it.

    `rule_changes` are those since the last cutoff that was approved, or else since the close.
    `rulings` are those that no approved cutoff holds, newest first. `moves` lists the largest, and
    `more` counts the others. `gained` and `lost` total all of them, before any recovery policy.
    """

    cutoff: Cutoff
    rule_changes: list[str]
    rulings: list[ProposedRuling]
    moves: list[ProposedMove]
    more: int
    gained: dict[str, int]
    lost: dict[str, int]
    decisions: list[Decision]


async def proposal(
    context: SeasonsContext, season: str, *, limit: int = 100, caller: Who = None
) -> Proposal | None:
    """Show what waits for approval, or was rejected, and None if nothing. `limit` bounds each list."""
    opened = await context.open(season, caller, OVERSEERS)
    whole(limit, "limit", 1, MAX_LISTED)
    if not (history := await cutoffs.history(opened)):
        return None
    store, cutoff = opened.store, history[-1]
    key = opened.season.id, cutoff.number
    if cutoff.awaits_approval:
        unbooked = await _unbooked(opened, cutoff)
        moves = [(cutoff.id, it.account, it.reward, amount) for it, amount in unbooked]
    elif moves := [tuple(r) for r in await store.select(SQL["moves"], season, cutoff.number)]:
        moves += await _yet_to_be_proposed(opened, history)
    decisions = await store.select(SQL["open decisions"], *key, limit)
    if not (cutoff.awaits_approval or moves or decisions):
        return None
    gained, lost = Counter[str](), Counter[str]()
    for _, _, reward, amount in moves:
        (gained if amount > 0 else lost)[reward] += abs(amount)
    moves.sort(key=lambda move: (-abs(move[3]), move[1], move[2]))
    approved = next((each for each in reversed(history) if each.approved_by), None)
    span = approved.through if approved else 0, cutoff.through
    rulings = await store.select(SQL["rulings between"], opened.season.id, *span, limit)
    return Proposal(
        cutoff=cutoff,
        rule_changes=await _rule_changes(opened, history, approved),
        rulings=_as(ProposedRuling, rulings),
        moves=_as(ProposedMove, moves[:limit]),
        more=max(len(moves) - limit, 0),
        gained=gained,
        lost=lost,
        decisions=_as(Decision, decisions),
    )


def _as(model: type[M], rows: Rows) -> list[M]:
    return [model(**dict(zip(model.model_fields, row, strict=True))) for row in rows]


async def _rule_changes(
    opened: Opened, history: Sequence[Cutoff], approved: Cutoff | None
) -> list[str]:
    versions = await rule_versions.read(opened)
    at_close = rule_versions.at_the_close(versions[: history[0].rule_version])
    old = await opened.rules_at(approved.rule_version if approved else at_close.version)
    return rule_versions.differences(old, await opened.rules_at(history[-1].rule_version))


async def _yet_to_be_proposed(opened: Opened, history: Sequence[Cutoff]) -> list[tuple[Any, ...]]:
    """Large changes that wait behind a flag or a transfer.

    Any operator can release one at any moment, and the cutoff's ID then approves it too.
    """
    name, cutoff = opened.season.name, history[-1]
    agreed = await agreed_before(opened, history[:-1], await opened.rules_at(cutoff.rule_version))
    known = {
        row[0] for row in await opened.store.select(REWARDS_SQL["proposed"], name, cutoff.number)
    }
    return [
        (id, move.account, move.reward, amount)
        for move, amount in await _unbooked(opened, cutoff)
        if why_a_second_person(agreed, [move])
        and (id := adjustment_id(name, move.account, move.reward, cutoff.number)) not in known
    ]


async def _unbooked(opened: Opened, cutoff: Cutoff) -> list[tuple[Earning, int]]:
    """Each reward that is not booked as the cutoff earns it, and by how much it is off."""
    earned = {
        (account, reward): amount
        for account, rewards in (await earnings(opened, cutoff)).items()
        for reward, amount in rewards.items()
    }
    due = await booked(opened)
    return [
        (Earning(*pair, earned.get(pair, 0), off if pair in due else 0), off)
        for pair in {*earned, *due}
        if (off := earned.get(pair, 0) - due[pair])
    ]
