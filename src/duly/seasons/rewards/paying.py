"""`pay` and `correct`: both bring every account to what a cutoff earns, a batch at a time."""

import contextlib
import heapq
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence

from duly.seasons.approvals.identity import CHORE
from duly.seasons.arguments import MAX_REASON, one_line, whole
from duly.seasons.context import Opened, SeasonRefused, SeasonsContext, Who
from duly.seasons.events import tally
from duly.seasons.events.ingest import VALIDATE_RAISED
from duly.seasons.ranking import cutoffs, draft_cutoff, sealing
from duly.seasons.ranking.cutoffs import Cutoff, Superseded
from duly.seasons.ranking.draft_cutoff import DraftCutoff
from duly.seasons.rewards import SQL
from duly.seasons.rewards.batches import BatchWriter, planning
from duly.seasons.rewards.changes import NOTHING, Earnings, PayoutInputs, RewardStep
from duly.seasons.rewards.completion import Remaining
from duly.seasons.rewards.earnings import check_destination, earnings, first_payout, payout_inputs
from duly.seasons.rewards.money import Change, HeldEvents, Payout
from duly.seasons.rewards.unapplied import RulingsUnapplied, unapplied_rulings
from duly.store.port import Hint
from duly.store.sql.script import Rows, Script, Statement, drive_async, fetch

# Rewards in one transaction, which heartbeats may be waiting behind.
BATCH = 2000
MAX_LISTED = 1_000_000
_PAGE = 200_000  # of events, in the search for held ones
_NAMED = 10  # of the held events, in a refusal


class PayoutTotals:
    """Counts every step, and keeps the `limit` largest."""

    def __init__(self, limit: int) -> None:
        self._limit = whole(limit, "limit", 0, MAX_LISTED)
        self._largest: list[RewardStep] = []
        self._outcomes: Counter[str] = Counter()
        self._gained: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    def add(self, steps: Sequence[RewardStep]) -> None:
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

    def _listed(self) -> list[RewardStep]:
        return heapq.nlargest(self._limit, self._largest, key=lambda s: abs(s.at_stake))


class EventsHeld(SeasonRefused):
    """Held events would change the rewards of a season that is about to be paid."""

    code = "season.events_held"


async def pay(
    context: SeasonsContext,
    season: str,
    *,
    confirm: bool = False,
    without_held: bool = False,
    without_rulings: bool = False,
    limit: int = 1000,
    caller: Who = None,
) -> Payout:
    """Pay what the current cutoff earns and has not been paid. A dry run unless `confirm`.

    The first payout is refused while held events would change it, unless `without_held`.
    Any is refused while a ruling waits for `correct`, unless `without_rulings`.
    It is safe to repeat, to kill, and to run beside another. `limit` bounds the changes listed.
    """
    summary = PayoutTotals(limit)
    opened = await context.open(season, caller, "operator")
    if confirm:
        return await _apply(opened, summary, without_held, without_rulings)
    *earlier, cutoff = await _sealed(opened)
    await _rehearse(opened, earlier, cutoff, summary)
    report = summary.report(season, cutoff.number, cutoff.id, False, cutoff.awaits_approval)
    held, unapplied = await held_events(opened, cutoff), await _unapplied(opened, cutoff)
    return report.model_copy(update={"held": held, "unapplied": unapplied})


async def correct(
    context: SeasonsContext,
    season: str,
    reason: str,
    *,
    confirm: bool = False,
    limit: int = 1000,
    caller: Who = None,
) -> Payout:
    """Seal a new cutoff and adjust what was paid. A dry run unless `confirm`.

    If nothing has changed, it only finishes the current cutoff. Before the first payout, it
    pays nothing.
    """
    summary = PayoutTotals(limit)
    opened = await context.open(season, caller, "operator")
    one_line(reason, "reason", MAX_REASON)
    history = await _sealed(opened)
    sealing.check_grace(opened, "correct")  # new rules may have moved the close
    old, draft = history[-1], await cutoffs.draft(opened)
    if paid := await first_payout(opened):
        check_destination(opened, paid[1], context.destination)
    new: Cutoff | DraftCutoff = draft if draft.changed else old
    if confirm:
        if paid:
            opened.require("on_adjustment")
            opened.require("on_entitlement")
        new = await sealing.commit(opened, draft, reason)
        paid = await first_payout(opened)
    if not paid:
        summary.add(list(_compare(await earnings(opened, old), await earnings(opened, new))))
    elif confirm and isinstance(new, Cutoff) and not new.awaits_approval:
        return await _apply(opened, summary, without_rulings=True)
    elif not confirm:
        await _rehearse(opened, history if draft.changed else history[:-1], new, summary)
    if isinstance(new, Cutoff):
        return summary.report(season, new.number, new.id, confirm, new.awaits_approval)
    forced = bool(await sealing.concerns_of(opened, new))
    return summary.report(season, old.number + 1, None, False, forced)


async def _rehearse(
    opened: Opened, earlier: Sequence[Cutoff], source: Cutoff | DraftCutoff, summary: PayoutTotals
) -> None:
    inputs = await payout_inputs(opened, earlier, source, opened.context.destination)
    async for steps in rehearsing(opened, inputs):
        summary.add(steps)


async def rehearsing(
    opened: Opened, inputs: PayoutInputs, accounts: list[str] | None = None
) -> AsyncIterator[list[RewardStep]]:
    """The steps that a payout would take for these accounts or for all, a batch at a time."""
    for batch in await _batches(opened, inputs) if accounts is None else [accounts]:
        script = planning(inputs, opened.season.id, batch, lock=False)
        plan = await drive_async(script, lambda s: opened.store.select(s.sql, *s.parameters))
        yield plan.steps


async def _unapplied(opened: Opened, cutoff: Cutoff) -> Remaining | None:
    rulings = await unapplied_rulings(opened, cutoff)
    return rulings.remaining(cutoff.season, "unapplied_rulings") if rulings.count else None


async def _apply(
    opened: Opened, summary: PayoutTotals, without_held: bool = False, without_rulings: bool = False
) -> Payout:
    while True:
        history = await _sealed(opened)
        cutoff = history[-1]
        if cutoff.awaits_approval:
            raise SeasonRefused(
                f"cutoff {cutoff.id} was forced, and is not paid until another operator "
                "approves it; see why with `duly season proposal`"
            )
        writer = await batch_writer(opened, history)
        inputs, now = writer.inputs, await opened.again()
        held, unapplied = await held_events(now, cutoff), await _unapplied(now, cutoff)
        if held and not without_held:
            raise EventsHeld(f"season {inputs.season!r} was not paid: {held.advice()}")
        if unapplied and not without_rulings:
            raise RulingsUnapplied(inputs.season, unapplied)
        try:
            await opened.store.transact(_beginning(writer, held, unapplied))
            left = False
            for accounts in await _batches(opened, inputs):
                summary.add(steps := await write_batch(writer, writer.writing(accounts)))
                left = left or any(step.outcome != "applied" for step in steps)
        except Superseded:
            continue
        if not left:
            await opened.store.transact(fetch(SQL["booked"], inputs.season, cutoff.number))
        report = summary.report(inputs.season, cutoff.number, cutoff.id, True, False)
        return report.model_copy(update={"held": held, "unapplied": unapplied})


async def book_waiting(opened: Opened, account: str) -> list[Change]:
    """Book the changes that waited for one of an account's transfers, which is now settled."""
    season = opened.season.name
    while await opened.store.select(SQL["was waited for"], season, account):
        history = await _sealed(opened)
        if history[-1].awaits_approval:
            raise SeasonRefused(f"cutoff {history[-1].id} waits for approval")
        writer = await batch_writer(await opened.again(), history, [account])
        with contextlib.suppress(Superseded):
            steps = await write_batch(writer, writer.writing([account]))
            return [step.report(season, history[-1].number) for step in steps if step.at_stake]
    return []


async def book_after_transfer(context: SeasonsContext, season: str, account: str) -> None:
    """`book_waiting`, for a worker. What it may not book stays owed, and every report says so."""
    with contextlib.suppress(SeasonRefused):
        await book_waiting(await context.open(season, CHORE, "operator"), account)


async def batch_writer(
    opened: Opened, history: Sequence[Cutoff], accounts: Sequence[str] | None = None
) -> BatchWriter:
    """The writer for the last cutoff of `history`, for these accounts or for all."""
    inputs = await payout_inputs(
        opened, history[:-1], history[-1], opened.context.destination, accounts
    )
    opened.require("on_entitlement")
    if inputs.cutoff > inputs.first_paid:
        opened.require("on_adjustment")
    return BatchWriter(opened, history, inputs)


async def write_batch(writer: BatchWriter, script: Script[list[RewardStep]]) -> list[RewardStep]:
    """Commit a batch, and wake the workers if it may have deferred something."""
    opened = writer.opened
    steps = await opened.store.transact(script)
    hooks = opened.context.hooks
    if steps and (hooks.provider or hooks.on_adjustment or hooks.on_entitlement):
        opened.session.hint(Hint.DUE)
    return steps


async def _sealed(opened: Opened) -> Sequence[Cutoff]:
    if history := await cutoffs.history(opened):
        return history
    raise SeasonRefused(
        f"season {opened.season.name!r} is not sealed; run `duly season seal` first"
    )


def _beginning(
    writer: BatchWriter, held: HeldEvents | None, unapplied: Remaining | None
) -> Script[None]:
    """Fix the first cutoff that is paid and where to, and log who began this run."""
    inputs = writer.inputs
    yield from writer.locking()
    yield Statement(SQL["begin payout"], (inputs.season, inputs.cutoff, inputs.destination))
    [(first, destination)] = yield Statement(SQL["payout"], [inputs.season])
    check_destination(writer.opened, destination, inputs.destination)
    if first != inputs.first_paid:
        raise Superseded
    left_out = {"without_held": held.events} if held else {}
    left_out |= {"without_rulings": unapplied.count} if unapplied else {}
    yield from writer.opened.auditing("pay", cutoff=writer.history[-1].id, **left_out)


async def _batches(opened: Opened, inputs: PayoutInputs) -> Iterator[list[str]]:
    """Whoever earns or was paid, in the order of the tables, so that a batch touches few pages."""
    found, after = set(inputs.earned), ""
    while rows := await opened.store.select(SQL["entitled accounts"], inputs.season, after):
        found.update(row[0] for row in rows)
        after = rows[-1][0]
    accounts = sorted(found)
    rewards = (*inputs.earned.values(), *inputs.earned_before.values())
    size = max(1, BATCH // max(map(len, rewards), default=1))
    return (accounts[at : at + size] for at in range(0, len(accounts), size))


def _compare(old: Earnings, new: Earnings) -> Iterator[RewardStep]:
    for account in sorted({*old, *new}):
        before, after = old.get(account, NOTHING), new.get(account, NOTHING)
        for reward in sorted({*before, *after}) if before != after else ():
            amounts = before.get(reward, 0), after.get(reward, 0)
            yield RewardStep(account, reward, "entitlement", *amounts, "unpaid")


async def held_events(opened: Opened, cutoff: Cutoff) -> HeldEvents | None:
    """What waits, if the season is unpaid and the cutoff would earn otherwise with those events."""
    if await first_payout(opened) or not (events := await _waiting(opened, cutoff)):
        return None
    with_them = await draft_cutoff.compute(opened, cutoff.through, cutoff.rule_version, also=events)
    before, after = await earnings(opened, cutoff), await earnings(opened, with_them)
    changed = {a for a in (*before, *after) if before.get(a, NOTHING) != after.get(a, NOTHING)}
    if not changed:
        return None
    telling = sorted(events, key=lambda event: event[1] not in changed)[:_NAMED]
    return HeldEvents(
        events=len(events), accounts=len(changed), event_ids=[event[0] for event in telling]
    )


async def _waiting(opened: Opened, cutoff: Cutoff) -> Rows:
    """The held events that the cutoff leaves out, and that neither a void nor `validate` refused.

    One that was admitted since the cutoff is among them: it counts only after `correct`.
    """
    season, window = opened.season, tally.Window.of(await opened.rules_at(cutoff.rule_version))
    found: list[tuple[object, ...]] = []
    for after in range(0, season.last_number, _PAGE):
        span = season.id, after, after + _PAGE
        facts = *window, cutoff.through, f"{VALIDATE_RAISED} %"
        found += map(tuple, await opened.store.select(SQL["held events"], *span, *facts))
    return found
