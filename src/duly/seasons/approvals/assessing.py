"""Gathers what the policy needs to know of a new cutoff, and asks it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile, pairwise

from duly.model.time import rfc3339
from duly.seasons import rule_versions
from duly.seasons.approvals import SQL
from duly.seasons.approvals.identity import CHORE, unproven
from duly.seasons.approvals.policy import Agreed, Earning, moves_between, why_a_second_person
from duly.seasons.context import Opened
from duly.seasons.events import shards, tally
from duly.seasons.events.tally import spans
from duly.seasons.ranking import cutoffs, draft_cutoff
from duly.seasons.ranking.cutoffs import Assessment, Cutoff
from duly.seasons.ranking.draft_cutoff import DraftCutoff
from duly.seasons.rewards.earnings import (
    agreed_before,
    agreed_limits,
    booked,
    earnings,
    first_payout,
)
from duly.seasons.rule_versions import RuleVersion
from duly.store.sql.script import Rows

_CARRIED = "it corrects a forced cutoff that has not been paid"


@dataclass(frozen=True, slots=True)
class Sources:
    """The numbers of the events that only an import vouches for, and who imported them.

    `displacers` imported an event that kept out a scorer's own: other content under its ID, or a
    copy that differs in being held or late.
    """

    imported: set[int] = field(default_factory=set)
    importers: set[str] = field(default_factory=set)
    displacers: set[str] = field(default_factory=set)

    def scorers_events(self, events: Rows) -> Rows:
        """Keep those of a page that a scorer sent."""
        return [event for event in events if event[6] not in self.imported]


async def read_sources(opened: Opened, through: int) -> Sources:
    """A season to which no scorer has sent anything has only its files, so they count as theirs."""
    store, season = opened.store, opened.season.id
    imports = await store.select(SQL["importers"], season)
    actors = {number: actor for number, actor, _ in imports}
    found = Sources(displacers={actor for _, actor, displaced in imports if displaced})
    if actors and await _scorers_sent(opened, through):
        for span in spans(season, through):
            for number, import_number in await store.select(SQL["imported events"], *span):
                found.imported.add(number)
                found.importers.add(actors[import_number])
    return found


async def _scorers_sent(opened: Opened, through: int) -> bool:
    for span in spans(opened.season.id, through):
        if await opened.store.select(SQL["sent by a scorer"], *span):
            return True
    return False


async def assess(
    opened: Opened,
    history: Sequence[Cutoff],
    draft: DraftCutoff,
    progress: Sequence[shards.ShardProgress],
) -> Assessment:
    """Whether a draft that follows the cutoffs of `history` needs a second person, and who made it."""
    versions = await rule_versions.read(opened)
    at_close = rule_versions.at_the_close(
        versions[: history[0].rule_version] if history else versions
    )
    sound = next((each for each in reversed(history) if not each.awaits_approval), None)
    paid = await first_payout(opened)
    makers = set() if opened.caller is CHORE else {opened.caller.id}
    if draft.rule_version != (sound.rule_version if sound else at_close.version):
        makers.add(versions[-1].actor)

    guarded = any(each.rules.guarded for each in versions)
    sources = await read_sources(opened, draft.through) if guarded else Sources()
    missing, doubts = cutoffs.what_is_missing(progress, draft), []
    carried = paid is None and any(each.forced and each.missing for each in history)
    if sound is None or carried or _reaches_further(versions[sound.rule_version - 1], versions[-1]):
        found = await _doubts(opened, versions, at_close, sources)
        makers.update(*found.values())
        missing = list(dict.fromkeys([*missing, *found]))
        doubts = missing or [_CARRIED] * carried

    agreed, unforced, moves = Agreed(), list[Earning](), list[Earning]()
    if history:
        agreed = await agreed_before(opened, history, draft.rules)
        if agreed.thresholds:
            moves = list(moves_between(agreed.earned, await earnings(opened, draft)))
            if paid and sound:
                moves = await _unadjusted(opened, agreed, moves, history[paid[0] - 1], sound)
    elif (limits := agreed_limits(at_close.rules, [draft.rules])).thresholds:
        ruled = await opened.store.select(SQL["who ruled"], opened.season.id, draft.through)
        authors = {actor for (actor,) in ruled} | sources.importers
        if authors or at_close.version != draft.rule_version:
            plain = await draft_cutoff.compute(
                opened, draft.through, at_close.version, unruled=sources.scorers_events
            )
            before, after = await earnings(opened, plain), await earnings(opened, draft)
            agreed = replace(limits, earned=before)
            moves, unforced = list(moves_between(before, after)), list(moves_between(after, before))
            makers |= authors if moves else set()
    concerns = why_a_second_person(agreed, moves, doubts)
    return Assessment(missing, concerns, sorted(makers), unforced)


def _reaches_further(sealed: RuleVersion, new: RuleVersion) -> bool:
    """Whether new rules take in events for which the sealed watermarks did not have to vouch."""
    old = sealed.rules
    return new.rules.closes_at > old.closes_at or not set(new.rules.shards) <= set(old.shards)


async def _doubts(
    opened: Opened, versions: Sequence[RuleVersion], at_close: RuleVersion, sources: Sources
) -> dict[str, set[str]]:
    """Each cause to think that the scorers' events are not all there, with whoever brought it about."""
    rules, stood = opened.rules, at_close.rules
    doubts: dict[str, set[str]] = {}
    if stood.guarded and opened.season.now <= tally.Window.of(stood).deadline:
        close = rfc3339(stood.closes_at)
        doubts[f"new rules ended the season before its close at {close} and its grace"] = set()

    # Once a season has opened it stays so, even if new rules put its opening off.
    since_open = dropwhile(lambda it: it[1].created_at <= it[0].rules.opens_at, pairwise(versions))
    dropped = {
        shard: new
        for old, new in since_open
        for shard in old.rules.shards
        if shard not in new.rules.shards and shard not in rules.shards
    }
    closes_at = max(rules.closes_at, stood.closes_at)
    for each in await shards.progress(opened, [*rules.shards, *dropped], closes_at):
        if each.lag and (by := dropped.get(each.shard)):
            doubts[f"{each.lag}, and {by.actor!r} dropped it from the rules"] = {by.actor}
        elif each.lag:
            doubts[each.lag] = set()

    if rules.shards or dropped:
        for shard, writer in await shards.written_by_operators(opened, await unproven(opened)):
            doubts[f"shard {shard!r} has a watermark from the operator {writer!r}"] = {writer}
        for importer in sorted(sources.importers):  # which can fill a gap with anything
            doubts[f"the operator {importer!r} imported events among the shards' own"] = {importer}
    for importer in sorted(sources.displacers):
        doubts[f"a scorer's event was kept out, as {importer!r} had imported its ID"] = {importer}
    return doubts


async def _unadjusted(
    opened: Opened, agreed: Agreed, moves: Sequence[Earning], first_paid: Cutoff, sound: Cutoff
) -> list[Earning]:
    """The large moves of a paid season that no adjustment will put before a second person.

    A reward that is not paid yet, as when withheld, may lose, or gain up to what the first payout
    gave, which is booked as an entitlement. A paid one may go back to what is booked, and so undo
    an approved change before that is booked.
    """
    if not (large := [move for move in moves if why_a_second_person(agreed, [move])]):
        return []
    first, last = await earnings(opened, first_paid), await earnings(opened, sound)
    due, found = await booked(opened), []
    for move in large:
        before = move.amount_in(agreed.earned)
        if (pair := (move.account, move.reward)) in due:
            if due[pair] == move.after != move.amount_in(last):
                found.append(move)
        elif move.after < before:
            found.append(move)
        elif (entitled := min(move.after, move.amount_in(first))) > before:
            found.append(move._replace(after=entitled))
    return found
