"""Cutoffs: a season's inputs as they were sealed, and the standings that follow from them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from duly.model.ids import new_id
from duly.model.time import to_datetime
from duly.seasons.approvals import SQL as APPROVALS_SQL
from duly.seasons.approvals.policy import Earning
from duly.seasons.context import Opened, Season, SeasonRefused, locking
from duly.seasons.events import shards, tally
from duly.seasons.ranking import SQL, stored_standings
from duly.seasons.ranking.draft_cutoff import CutoffRulings, DraftCutoff, compute
from duly.seasons.ranking.scoring import Line
from duly.store.sql.script import Script, Statement

NO_EVENT = "no event counts"
_UNFORCED = "duly.season_unforced_rewards", "account:text reward:text amount:bigint season:int"


class Overtaken(SeasonRefused):
    """The season changed while a cutoff was being made. Nothing of that cutoff is seen."""

    code = "season.overtaken"


class Superseded(SeasonRefused):
    """A later cutoff has replaced the one that was being approved or applied."""

    code = "season.superseded"

    def __init__(self) -> None:
        super().__init__(
            "a later cutoff has superseded this one; see what waits now with `duly season pay`"
        )


class Cutoff(BaseModel):
    """Every event and ruling `through` a number, under one version of the rules.

    Number 1 is the seal, and each later one a correction. `positions` has the shards' watermarks,
    and `missing` what had not come. `parts` has the digests that make up `digest`.
    A `forced` one needs approval, for the reasons in `concerns`. `makers` had a hand in it.
    """

    model_config = ConfigDict(frozen=True)

    id: str
    season: str
    number: int
    through: int
    rule_version: int
    digest: str
    parts: dict[str, str]
    counted: int
    ranked: int
    positions: dict[str, int]
    missing: list[str]
    forced: bool
    forced_by: str | None
    concerns: list[str]
    makers: list[str]
    approved_by: str | None
    rejected_by: str | None
    reason: str
    actor: str
    sealed_at: datetime
    sheet: int = Field(0, exclude=True, repr=False)

    @property
    def awaits_approval(self) -> bool:
        """Whether it was forced, and so pays nothing until a second caller approves."""
        return self.forced and self.approved_by is None


class Assessment(NamedTuple):
    """What the policy of approvals makes of a draft. It is forced if there are `concerns`.

    `unforced` are the rewards that the scorers' events alone would earn otherwise than a seal.
    """

    missing: list[str]
    concerns: list[str]
    makers: list[str]
    unforced: list[Earning]


async def current(opened: Opened) -> Cutoff | None:
    """The newest cutoff, or None before the seal."""
    sql = f"{SQL['cutoffs']} ORDER BY number DESC LIMIT 1"
    rows = await opened.store.select(sql, opened.season.id)
    return _to_cutoff(opened.season, rows[0]) if rows else None


async def history(opened: Opened) -> list[Cutoff]:
    """Every cutoff, oldest first."""
    rows = await opened.store.select(f"{SQL['cutoffs']} ORDER BY number", opened.season.id)
    return [_to_cutoff(opened.season, row) for row in rows]


async def draft(opened: Opened) -> DraftCutoff:
    """What a cutoff of the season as it was opened would be, under its newest rules."""
    season = opened.season
    made = await compute(opened, season.last_number, season.rule_version)
    if not season.cutoff:
        return made
    last = (await history(opened))[season.cutoff - 1]
    changed = (last.digest, last.rule_version) != (made.digest, made.rule_version)
    # What was rejected can be proposed again only in a cutoff of its own.
    rejected = await opened.store.select(APPROVALS_SQL["any rejection"], season.id, last.number)
    changed = changed or bool(rejected)
    return replace(made, follows=last.number, changed=changed)


async def make(
    opened: Opened,
    draft: DraftCutoff,
    progress: Sequence[shards.ShardProgress],
    assessment: Assessment,
    reason: str,
) -> Cutoff:
    """Store the standings, and then show them all at once. Raises `Overtaken`."""
    sheet = await stored_standings.write(opened, draft)
    positions = json.dumps({shard.shard: shard.position or 0 for shard in progress})
    missing, concerns, makers = map(json.dumps, assessment[:3])
    forced_by = opened.caller.id if assessment.concerns else None

    def making() -> Script[Cutoff]:
        season = yield from locking(opened.season)
        yield from _checking(season, draft, sheet)
        row = (
            *(season.cutoff + 1, new_id(), draft.through, draft.rule_version, draft.digest),
            *(json.dumps(draft.parts), draft.counted, draft.ranked, positions, missing),
            *(forced_by, None, reason, opened.caller.id, season.now, sheet, concerns, makers),
        )
        made = _to_cutoff(season, (*row, None))
        yield Statement(SQL["insert cutoff"], (season.id, *row))
        yield Statement(SQL["make current"], (season.id, made.number))
        unforced = [(m.account, m.reward, m.after, season.id) for m in assessment.unforced]
        yield from opened.store.inserting(*_UNFORCED, unforced)
        told = made.model_dump(
            include={"number", "digest", "forced", "missing", "concerns", "reason"}
        )
        yield from opened.auditing("sealed", cutoff=made.id, **told)
        return made

    made = await opened.store.transact(making())
    await stored_standings.sweep(opened)
    return made


def what_is_missing(
    progress: Sequence[shards.ShardProgress], draft: DraftCutoff | None = None
) -> list[str]:
    """A sentence for each thing that stands in the way of a seal."""
    lags = [shard.lag for shard in progress if shard.lag]
    return [*lags, NO_EVENT] if draft and not draft.ranked else lags


def _checking(season: Season, draft: DraftCutoff, sheet: int) -> Script[None]:
    """Refuse a draft that is out of date. Late events do not hold a seal up, however many come."""
    stale = season.cutoff != draft.follows or season.rule_version != draft.rule_version
    if not stale and not season.cutoff:
        values = season.id, draft.through, tally.Window.of(draft.rules).deadline
        [(stale,)] = yield Statement(SQL["overtaken"], values)
    if stale or not (yield from stored_standings.checking(sheet, draft.ranked)):
        raise Overtaken(
            f"season {season.name!r} changed while its cutoff was being made; "
            "let any import, withdrawal or correction end, and try again"
        )


async def page(
    opened: Opened, source: Cutoff | DraftCutoff, after: int = 0, limit: int = 5000
) -> list[Line]:
    """The lines that follow the place `after`."""
    if isinstance(source, DraftCutoff):
        return source.lines[after : after + limit]
    return await stored_standings.page(opened, source.sheet, after, limit)


async def lines_of(
    opened: Opened, source: Cutoff | DraftCutoff, accounts: Iterable[str]
) -> dict[str, Line]:
    """The lines of those of the accounts that are ranked."""
    if isinstance(source, DraftCutoff):
        return {each: source.by_account[each] for each in accounts if each in source.by_account}
    return await stored_standings.lines_of(opened, source.sheet, list(accounts))


async def rulings_of(opened: Opened, source: Cutoff | DraftCutoff) -> CutoffRulings:
    """Its fraud state, and the events that it leaves out or lets in by a ruling."""
    if isinstance(source, DraftCutoff):
        return source.rulings
    return CutoffRulings.of(await tally.rulings(opened.store, opened.season.id, source.through))


_COLUMNS = (
    *("number", "id", "through", "rule_version", "digest", "parts", "counted", "ranked"),
    *("positions", "missing", "forced_by", "approved_by", "reason", "actor", "sealed_at", "sheet"),
    *("concerns", "makers", "rejected_by"),
)


def _to_cutoff(season: Season, row: Sequence[Any]) -> Cutoff:
    fields = dict(zip(_COLUMNS, row, strict=True))
    if fields["makers"] is None:  # it is of format 1
        fields["makers"] = json.dumps([fields["actor"]])
        fields["concerns"] = fields["missing"] if fields["forced_by"] else "[]"
    texts = "parts", "positions", "missing", "concerns", "makers"
    fields |= {name: json.loads(fields[name]) for name in texts}
    fields["sealed_at"] = to_datetime(fields["sealed_at"])
    return Cutoff(season=season.name, forced=fields["forced_by"] is not None, **fields)
