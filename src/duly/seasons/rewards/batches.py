"""Plans a batch of accounts' entitlements and adjustments, and writes it in one transaction."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from duly.engine.commands.admit import new_admission
from duly.engine.declare.spec import OperationSpec
from duly.model.time import to_datetime
from duly.seasons.context import Opened, locking
from duly.seasons.providers import transfers
from duly.seasons.ranking.cutoffs import Cutoff, Superseded
from duly.seasons.rewards import SQL
from duly.seasons.rewards.changes import NOTHING, PayoutInputs, Position, RewardStep, Split, decide
from duly.seasons.rewards.money import Adjustment, Entitlement, entitlement_id
from duly.seasons.rewards.wallets import Ledger
from duly.store.sql.script import Rows, Script, Statement

_KEY = "account:text reward:text season:text"
_ENTITLEMENTS = f"{_KEY} cutoff:bigint amount:bigint taken:bigint at:bigint"
_ADJUSTMENTS = (
    f"{_KEY} cutoff:bigint id:text from_cutoff_id:text cutoff_id:text amount:bigint policy:text "
    "reason:text actor:text approved_by:text at:bigint waived:bigint "
    + " ".join(f"{part}:bigint" for part in Split._fields)
)
_PROPOSALS = f"{_KEY} cutoff:bigint id:text amount:bigint actor:text"
_TRANSFERS = f"{_KEY} id:text kind:text amount:bigint state:text sent_by:text"
_UNTOUCHED = Position()
_NONE: Mapping[str, Position] = {}


class BatchPlan(NamedTuple):
    """The steps of a batch, and what they were decided on. `arrears` are by account, reward and season."""

    steps: list[RewardStep]
    positions: Mapping[str, Mapping[str, Position]]
    arrears: dict[tuple[str, str], dict[str, int]]
    ledger: Ledger


def flagged_in(rulings: Rows) -> set[str]:
    """The accounts that are pending or confirmed, given the rows of the statement `flags`."""
    latest = {row[0]: row[1] for row in rulings}
    return {account for account, kind in latest.items() if kind != "cleared"}


def planning(
    inputs: PayoutInputs, season_id: int, accounts: list[str], *, lock: bool
) -> Script[BatchPlan]:
    """Decide on these accounts. Flags are those of now, so that one raised after the seal holds."""
    positions = yield from _reading_history(inputs, accounts)
    arrears: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for account, reward, season, amount in (yield Statement(SQL["arrears"], [accounts])):
        arrears[account, reward][season] = amount
        if season == inputs.season:
            positions[account][reward].put_off = amount
        else:
            positions[account][reward].arrears += amount
    ledger = yield from Ledger.reading(accounts, lock=lock)
    for (account, reward), (balance, _) in ledger.wallets.items():
        if reward in positions.get(account, _NONE):
            positions[account][reward].balance = balance
    flags = flagged_in((yield Statement(SQL["flags"], (season_id, accounts))))
    steps: list[RewardStep] = []
    for account in accounts:
        earned, known = inputs.earned.get(account, NOTHING), positions.get(account, _NONE)
        flagged = account in flags
        for reward in sorted({*earned, *known}) if known else earned:
            steps += decide(inputs, account, reward, known.get(reward, _UNTOUCHED), flagged)
    return BatchPlan(steps, positions, arrears, ledger)


def _reading_history(
    inputs: PayoutInputs, accounts: list[str]
) -> Script[dict[str, dict[str, Position]]]:
    positions: dict[str, dict[str, Position]] = defaultdict(lambda: defaultdict(Position))
    batch = inputs.season, accounts
    for account, reward, amount, cutoff, taken in (yield Statement(SQL["entitlements"], batch)):
        positions[account][reward] = Position(amount, cutoff, taken=taken)
    if inputs.cutoff > inputs.first_paid:
        adjusted = yield Statement(SQL["adjusted"], batch)
        for account, reward, amount, cutoff, lost, taken, waived in adjusted:
            position = positions[account][reward]
            position.due += amount
            position.written_off += lost
            position.taken += taken
            position.cutoff, position.waived = cutoff, waived
        approved = Statement(SQL["approved"], (inputs.season, inputs.cutoff, accounts))
        for account, reward, approver in (yield approved):
            positions[account][reward].approved_by = approver
    if inputs.destination == "provider":
        for account, reward, amount, moved in (yield Statement(SQL["transferred"], batch)):
            if moved is None:
                positions[account][reward].in_transit = True
            else:
                positions[account][reward].written_off += moved - amount
    return positions


@dataclass(frozen=True)
class BatchWriter:
    """Applies the last of a season's cutoffs, `history`."""

    opened: Opened
    history: Sequence[Cutoff]
    inputs: PayoutInputs

    def locking(self) -> Script[int]:
        """Shut out seals, flags and other payouts, and return the time."""
        season = yield from locking(self.opened.season)
        if season.cutoff != self.inputs.cutoff:
            raise Superseded
        self.opened.require("provider", season)
        yield Statement(SQL["lock payouts"])
        return season.now

    def writing(self, accounts: list[str]) -> Script[list[RewardStep]]:
        """Decide under the lock and write, so that a repeat or a rival finds nothing left to do."""
        now = yield from self.locking()
        plan = yield from planning(self.inputs, self.opened.season.id, accounts, lock=True)
        applied = [step for step in plan.steps if step.outcome == "applied"]
        yield from self._entitling(applied, now)
        yield from self._adjusting(applied, plan, now)
        yield from self._proposing(plan.steps)
        yield from self._carrying_over(applied, plan)
        if self.inputs.destination == "wallet":
            yield from self._posting(applied, plan.ledger, now)
        else:
            yield from self._transferring(applied)
            if waiting := [step.account for step in plan.steps if step.outcome == "in_transit"]:
                yield Statement(SQL["wait for transfers"], (self.inputs.season, waiting))
        return plan.steps

    def _entitling(self, steps: list[RewardStep], now: int) -> Script[None]:
        season = self.inputs.season
        rows = [
            (s.account, s.reward, season, s.since, s.after, s.split.taken, now)
            for s in steps
            if s.kind == "entitlement"
        ]
        yield from self.opened.store.inserting("duly.season_entitlements", _ENTITLEMENTS, rows)
        news = (
            Entitlement(
                id=entitlement_id(season, account, reward),
                season=season,
                account=account,
                reward=reward,
                amount=amount,
                taken=taken,
                cutoff=self.history[since - 1].id,
                at=to_datetime(now),
            )
            for account, reward, _, since, amount, taken, _ in rows
            if amount
        )
        yield from self._telling(self.opened.context.on_entitlement, news)

    def _telling(
        self, operation: OperationSpec | None, news: Iterable[Entitlement | Adjustment]
    ) -> Script[None]:
        """Defer a hook's operation with each value, in the batch's transaction."""
        store, caller, trace = self.opened.store, self.opened.caller, self.opened.trace
        if operation and (texts := [operation.values.encode(each) for each in news]):
            made = (new_admission(operation, text, caller, store.hash_key) for text in texts)
            # On SQLite this runs in the store's thread, which does not see the request's trace.
            yield from store.admitting([each._replace(trace=trace) for each in made])

    def _adjusting(self, steps: list[RewardStep], plan: BatchPlan, now: int) -> Script[None]:
        store, number = self.opened.store, self.inputs.cutoff
        made = [(self._adjustment(s, plan, now), s) for s in steps if s.kind == "adjustment"]
        rows = [
            (
                *(a.account, a.reward, a.season, number, a.id, a.from_cutoff, a.to_cutoff),
                *(a.amount, a.policy, a.reason, a.actor, a.approved_by, now, step.waived),
                *step.split,
            )
            for a, step in made
        ]
        yield from store.inserting("duly.season_adjustments", _ADJUSTMENTS, rows)
        yield from self._telling(self.opened.context.on_adjustment, (a for a, _ in made))

    def _adjustment(self, step: RewardStep, plan: BatchPlan, now: int) -> Adjustment:
        season, cutoff = self.inputs.season, self.history[-1]
        position = plan.positions.get(step.account, {}).get(step.reward)
        return Adjustment(
            id=step.id(season, cutoff.number),
            entitlement=entitlement_id(season, step.account, step.reward),
            season=season,
            account=step.account,
            reward=step.reward,
            amount=step.after - step.before,
            policy=step.policy,
            from_cutoff=self.history[step.since - 1].id,
            to_cutoff=cutoff.id,
            reason=cutoff.reason,
            actor=cutoff.actor,
            approved_by=(position and position.approved_by) or cutoff.approved_by,
            at=to_datetime(now),
            **step.split._asdict(),
        )

    def _proposing(self, steps: list[RewardStep]) -> Script[None]:
        season, number, actor = self.inputs.season, self.inputs.cutoff, self.history[-1].actor
        rows = [
            (s.account, s.reward, season, number, s.id(season, number), s.at_stake, actor)
            for s in steps
            if s.outcome == "needs_approval"
        ]
        return self.opened.store.inserting(
            "duly.season_proposals", _PROPOSALS, rows, "ON CONFLICT DO NOTHING"
        )

    def _carrying_over(self, steps: list[RewardStep], plan: BatchPlan) -> Script[None]:
        """Add what is put off to this season's arrears, and strike what is taken from the others'."""
        own, changed = self.inputs.season, {}
        for step in steps:
            if step.split.put_off or step.split.taken:
                key, left = (step.account, step.reward), step.split.taken
                changed[key] = arrears = plan.arrears[key]
                for season, amount in arrears.items():
                    part = 0 if season == own else min(left, amount)
                    arrears[season], left = amount - part, left - part
                if step.split.put_off:
                    arrears[own] = arrears.get(own, 0) + step.split.put_off
        return self.opened.store.inserting(
            "duly.season_arrears",
            f"{_KEY} amount:bigint",
            [(*key, *each) for key, arrears in changed.items() for each in arrears.items()],
            "ON CONFLICT (account, reward, season) DO UPDATE SET amount = excluded.amount",
        )

    def _posting(self, steps: list[RewardStep], ledger: Ledger, now: int) -> Script[None]:
        season, number = self.inputs.season, self.inputs.cutoff
        book = f"season:{season}"
        for account, reward, kind, _, _, _, _, split, _, _, _ in steps:
            taken = split.taken
            ledger.post(account, reward, split.moved + taken, book, (kind, season, number, now))
            if taken:
                ledger.post(account, reward, -taken, "put_off", ("taken", season, number, now))
        return ledger.writing(self.opened.store)

    def _transferring(self, steps: list[RewardStep]) -> Script[None]:
        season, number = self.inputs.season, self.inputs.cutoff
        sent = "pending", self.opened.caller.id
        rows = [
            (s.account, s.reward, season, s.id(season, number), s.kind, s.split.moved, *sent)
            for s in steps
            if s.split.moved
        ]
        if rows:
            yield from self.opened.store.inserting("duly.season_transfers", _TRANSFERS, rows)
            yield from transfers.sending(self.opened, [row[3] for row in rows])
