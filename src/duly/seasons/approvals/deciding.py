"""An operator's decision on what waits for a second person: `approve` or `reject`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from duly.model.errors import Forbidden
from duly.seasons.approvals import SQL
from duly.seasons.approvals.identity import unproven
from duly.seasons.approvals.policy import is_approved
from duly.seasons.arguments import MAX_REASON, one_line
from duly.seasons.context import Opened, SeasonNotFound, SeasonRefused, SeasonsContext, Who, locking
from duly.seasons.ranking import cutoffs
from duly.seasons.ranking.cutoffs import Cutoff, Superseded
from duly.seasons.rewards.changes import RewardStep
from duly.seasons.rewards.money import Approval, Outcome, Waiting, adjustment_id
from duly.seasons.rewards.paying import batch_writer, write_batch
from duly.store.sql.script import Script, Statement

BATCH = 500  # adjustments in one transaction
AFTER_REJECTION = "undo its cause if need be, and propose anew with `duly season correct`"
_DECISIONS = "id:text actor:text season:int cutoff:int rejection:text at:bigint"


class Rejection(BaseModel):
    """A rejected cutoff or adjustment. `adjustments` counts those that a cutoff's ID stood for."""

    id: str
    kind: Literal["cutoff", "adjustment"]
    rejected_by: str
    adjustments: int = 0

    def summary(self) -> str:
        """What was decided, in words."""
        what = f"all that waited ({self.adjustments:,}) under " if self.adjustments else ""
        return f"{what}{self.kind} {self.id} is rejected by {self.rejected_by}"


async def approve(context: SeasonsContext, season: str, id: str, *, caller: Who = None) -> Approval:
    """Approve a forced cutoff, or approve and apply an adjustment, that another operator made.

    The ID of a cutoff that is not forced stands for all its adjustments that wait. If one
    signature does not show two people, `approved_by` is None until another operator approves too.
    """
    opened = await context.open(season, caller, "operator")
    it = await _find(opened, id)
    if it.approved_by and not it.account:
        return Approval(id=id, kind="cutoff", approved_by=it.approved_by)
    signing = _Signing(opened, it.cutoff, await unproven(opened))
    signing.check()
    if it.cutoff.number != it.history[-1].number:
        if it.approved_by is None:
            raise Superseded
        return Approval(id=id, kind="adjustment", approved_by=it.approved_by)
    if it.account:
        steps = await signing.adjustments(it.history, {id: it.account})
        change = steps[0].report(season, it.cutoff.number) if steps else None
        approved_by = (await _find(opened, id)).approved_by
        return Approval(id=id, kind="adjustment", approved_by=approved_by, change=change)
    if it.cutoff.forced:
        await opened.store.transact(signing.of_cutoff())
        return Approval(id=id, kind="cutoff", approved_by=(await _find(opened, id)).approved_by)
    count, after = 0, ""
    unbooked: Counter[Outcome] = Counter()
    while page := await _undecided(opened, it.cutoff, after):
        steps = await signing.adjustments(it.history, page)
        unbooked.update(step.outcome for step in steps if step.outcome != "applied")
        count, after = count + len(page), max(page)
    if not count:
        raise _nothing_waits(it.cutoff)
    approved_by = None if await _undecided(opened, it.cutoff, "") else opened.caller.id
    return Approval(
        id=id, kind="cutoff", approved_by=approved_by, adjustments=count, unbooked=unbooked
    )


async def reject(
    context: SeasonsContext, season: str, id: str, reason: str, *, caller: Who = None
) -> Rejection:
    """Refuse for good what `approve` would approve under this ID. Its maker may do so too.

    The rules and rulings behind it stay, and the next `correct` proposes anew what they earn.
    """
    opened = await context.open(season, caller, "operator")
    one_line(reason, "reason", MAX_REASON)
    it, actor = await _find(opened, id), opened.caller.id

    def rejecting(ids: Sequence[str]) -> Script[int]:
        now = yield from _locking(opened, it.cutoff)
        if id == it.cutoff.id and it.cutoff.forced:
            ids = ids if (yield Statement(SQL["cutoff is unapproved"], [id])) else []
        else:
            ids = [row[0] for row in (yield Statement(SQL["still unapproved"], [ids]))]
        if ids:
            yield from _recording(opened, it.cutoff, ids, reason, now)
            yield from opened.auditing("reject", ids=ids, reason=reason)
        return len(ids)

    if it.account or it.cutoff.forced:
        if not await opened.store.transact(rejecting([id])):
            raise SeasonRefused(f"{id} is approved already; undo it with `duly season correct`")
        return Rejection(id=id, kind="adjustment" if it.account else "cutoff", rejected_by=actor)
    count = 0
    while page := await _undecided(opened, it.cutoff, ""):
        count += await opened.store.transact(rejecting(list(page)))
    if not count:
        raise _nothing_waits(it.cutoff)
    return Rejection(id=id, kind="cutoff", rejected_by=actor, adjustments=count)


async def with_rejections(opened: Opened, items: list[Waiting]) -> list[Waiting]:
    """Say of each item that was rejected by whom, and what is to be done."""
    rows = await opened.store.select(SQL["decisions on"], [item.id for item in items])
    notes = {id: f"{actor} rejected it: {why}; {AFTER_REJECTION}" for id, actor, why in rows if why}
    return [it.model_copy(update={"note": notes.get(it.id, it.note)}) for it in items]


@dataclass(frozen=True, slots=True)
class _Found:
    """What an ID names: a cutoff, or that cutoff's adjustment of an `account`."""

    history: Sequence[Cutoff]
    cutoff: Cutoff
    account: str | None
    approved_by: str | None


async def _find(opened: Opened, id: str) -> _Found:
    name = opened.season.name
    rows = await opened.store.select(SQL["adjustment"], name, one_line(id, "id"))
    history = await cutoffs.history(opened)
    for number, account, approved_by in rows:
        return _Found(history, history[number - 1], account, approved_by)
    for cutoff in history:
        if cutoff.id == id:
            return _Found(history, cutoff, None, cutoff.approved_by)
    raise SeasonNotFound(f"nothing in season {name!r} waits for approval as {id!r}")


async def _undecided(opened: Opened, cutoff: Cutoff, after: str) -> dict[str, str]:
    """A page of the adjustments that wait, with the account of each."""
    values = opened.season.name, cutoff.number, after, BATCH
    return {r[0]: r[1] for r in await opened.store.select(SQL["undecided adjustments"], *values)}


def _nothing_waits(cutoff: Cutoff) -> SeasonRefused:
    return SeasonRefused(
        f"cutoff {cutoff.id} was not forced, and none of its adjustments waits for approval"
    )


def _locking(opened: Opened, cutoff: Cutoff) -> Script[int]:
    season = yield from locking(opened.season)
    if season.cutoff != cutoff.number:
        raise Superseded
    return season.now


def _recording(
    opened: Opened, cutoff: Cutoff, ids: Sequence[str], rejection: str | None, now: int
) -> Script[None]:
    rows = [(id, opened.caller.id, opened.season.id, cutoff.number, rejection, now) for id in ids]
    return opened.store.inserting("duly.season_decisions", _DECISIONS, rows, SQL["insert decision"])


@dataclass(frozen=True, slots=True)
class _Signing:
    """The caller's signature under a cutoff, or under some of its adjustments."""

    opened: Opened
    cutoff: Cutoff
    unproven: str | None

    def check(self) -> None:
        signer = self.opened.caller.id
        if signer == self.unproven:
            raise Forbidden(
                "operators have tokens here, so local could be any of them, and cannot approve; "
                "give your own with --token"
            )
        if self.cutoff.makers == [signer]:
            raise Forbidden(f"{signer!r} made this change; a different operator must approve it")

    def of_cutoff(self) -> Script[None]:
        id = self.cutoff.id
        now = yield from _locking(self.opened, self.cutoff)
        if (yield Statement(SQL["cutoff is unapproved"], [id])):
            for approved_by in (yield from self._signing([id], now)).values():
                yield Statement(SQL["approve cutoff"], (id, approved_by))
                yield from self.opened.auditing("cutoff_approved", cutoff=id)

    async def adjustments(
        self, history: Sequence[Cutoff], accounts: dict[str, str]
    ) -> list[RewardStep]:
        """Sign adjustments, given with their accounts, and apply those that are then approved.

        Returns what became of each. A first reward that is withheld shows as an entitlement.
        """
        opened, batch = self.opened, sorted(set(accounts.values()))
        writer = await batch_writer(opened, history, batch)

        def script() -> Script[list[RewardStep]]:
            now = yield from writer.locking()
            waiting = yield Statement(SQL["still unapproved"], [list(accounts)])
            approved = yield from self._signing([row[0] for row in waiting], now)
            for names in set(approved.values()):
                ids = [id for id, each in approved.items() if each == names]
                yield Statement(SQL["approve adjustments"], (ids, names))
            for id, account, reward, amount in waiting:
                if id in approved:
                    yield from opened.auditing(
                        "approve", adjustment=id, account=account, reward=reward, amount=amount
                    )
            return (yield from writer.writing(batch))

        season, number = opened.season.name, self.cutoff.number
        last = {
            adjustment_id(season, step.account, step.reward, number): step
            for step in await write_batch(writer, script())
        }
        return [step for id, step in last.items() if id in accounts]

    def _signing(self, ids: list[str], now: int) -> Script[dict[str, str]]:
        """Sign under the season's lock, and return who approved each of those that need no more."""
        signers: dict[str, list[str]] = defaultdict(list)
        for id, actor, rejection in (yield Statement(SQL["decisions on"], [ids])):
            if rejection is not None:
                raise SeasonRefused(f"{actor!r} rejected {id}: {rejection}; {AFTER_REJECTION}")
            signers[id].append(actor)
        new = [id for id in ids if self.opened.caller.id not in signers[id]]
        yield from _recording(self.opened, self.cutoff, new, None, now)
        for id in new:
            signers[id].append(self.opened.caller.id)
        approved = {
            id: " and ".join(signers[id])
            for id in ids
            if is_approved(self.cutoff.makers, signers[id], self.unproven)
        }
        if short := [id for id in new if id not in approved]:
            yield from self.opened.auditing("sign", ids=short)
        return approved
