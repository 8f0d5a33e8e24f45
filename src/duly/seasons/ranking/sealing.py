"""Seals a season, on request or in every worker's chore."""

import contextlib
import logging

from duly.engine.runtime.session import Session
from duly.model.time import SECOND, rfc3339, to_datetime
from duly.seasons.approvals.assessing import assess
from duly.seasons.approvals.identity import CHORE
from duly.seasons.arguments import MAX_REASON, one_line
from duly.seasons.context import Opened, SeasonRefused, SeasonsContext, Who
from duly.seasons.events import shards
from duly.seasons.events.tally import Window
from duly.seasons.ranking import cutoffs, live_scores
from duly.seasons.ranking.cutoffs import Cutoff
from duly.seasons.ranking.draft_cutoff import DraftCutoff
from duly.store.sql.base import SqlStore

log = logging.getLogger("duly.seasons")

_TRIES = 3
_NAMED = 10  # of the things that are missing
_PAUSE = 5.0
_PAUSE_WHEN_DUE = 1.0
_REMINDER = 600 * SECOND
_UNSEALED = "SELECT name FROM duly.seasons WHERE cutoff = 0 ORDER BY id"


class NotReady(SeasonRefused):
    """The season cannot be sealed yet. `missing` says what for, once the grace is over."""

    code = "season.not_ready"

    def __init__(self, message: str, missing: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.missing = missing


async def seal(
    context: SeasonsContext, season: str, *, force: str | None = None, caller: Who = None
) -> Cutoff:
    """Make the standings final, and return the cutoff. A sealed season returns its current one.

    It is refused until the grace is over, while a shard lags or has a gap, and if no event
    counts. `force` gives a reason to seal in spite of all but the grace: that cutoff names
    what was missing, and pays nothing until another caller approves it. So does one in which
    operators have vouched for a shard, or have moved a reward by more than `approval_above`.
    """
    opened = await context.open(season, caller, "operator")
    if force is not None:
        one_line(force, "force", MAX_REASON)
    return await _seal(opened, force)


async def commit(opened: Opened, draft: DraftCutoff, reason: str) -> Cutoff:
    """Make the draft of a correction the current cutoff, unless it changes nothing."""
    history = (await cutoffs.history(opened))[: draft.follows]
    if not draft.changed:
        return history[-1]
    progress = await shards.progress(opened)
    assessment = await assess(opened, history, draft, progress)
    return await cutoffs.make(opened, draft, progress, assessment, reason)


async def concerns_of(opened: Opened, draft: DraftCutoff) -> list[str]:
    """Why the draft of a correction would be a forced cutoff, if it would."""
    history = (await cutoffs.history(opened))[: draft.follows]
    return (await assess(opened, history, draft, await shards.progress(opened))).concerns


def check_grace(opened: Opened, verb: str) -> None:
    """Refuse to make a cutoff before the grace of the newest rules is over."""
    if opened.season.now <= (end := Window.of(opened.rules).deadline):
        raise NotReady(
            f"season {opened.season.name!r} takes events until its grace ends at "
            f"{rfc3339(to_datetime(end))}; {verb} it after that"
        )


async def _seal(opened: Opened, force: str | None) -> Cutoff:
    for _ in range(_TRIES - 1):
        with contextlib.suppress(cutoffs.Overtaken):
            return await _try_to_seal(opened, force)
        opened = await opened.again()
    return await _try_to_seal(opened, force)


async def _try_to_seal(opened: Opened, force: str | None) -> Cutoff:
    if sealed := await cutoffs.current(opened):
        return sealed
    check_grace(opened, "seal")
    name, progress = opened.season.name, await shards.progress(opened)
    if force is None and (missing := cutoffs.what_is_missing(progress)):
        raise _not_ready(name, missing, "have the shards send the rest and their watermarks")
    draft = await cutoffs.draft(opened)
    missing = cutoffs.what_is_missing(progress, draft)
    if force is None and missing:
        remedy = "import its events (with --received-at, if the grace is over)"
        raise _not_ready(name, missing, remedy)
    assessment = await assess(opened, [], draft, progress)
    return await cutoffs.make(opened, draft, progress, assessment, force or "")


def _not_ready(name: str, missing: list[str], remedy: str) -> NotReady:
    more = [f"and {len(missing) - _NAMED:,} more"] if len(missing) > _NAMED else []
    causes = "; ".join([*missing[:_NAMED], *more])
    message = f"season {name!r} cannot be sealed: {causes}; {remedy}, or force it with a reason"
    return NotReady(message, tuple(missing))


class SealingChore:
    """The chore. It seals each season that is ready, and now and then says why another is not."""

    def __init__(self, context: SeasonsContext) -> None:
        self._context = context
        self._warned_at: dict[str, int] = {}
        self._empty_at: dict[str, tuple[int, int]] = {}

    async def __call__(self, session: Session) -> float:
        """Look at every season that is not sealed."""
        store = await self._context.store() if isinstance(session.store, SqlStore) else None
        pause, failure = _PAUSE, None
        for (name,) in await store.select(_UNSEALED) if store else ():
            try:
                opened = await self._context.open(name, CHORE, "operator")
                pause = min(pause, await self._seal_if_ready(opened))
            except Exception as error:  # one season's trouble holds no other up
                failure = error
        if failure:
            raise failure
        return pause

    async def _seal_if_ready(self, opened: Opened) -> float:
        opened = await live_scores.catch_up(opened)  # after an import that was killed
        season, window = opened.season, Window.of(opened.rules)
        if season.created_at >= window.closes:
            return _PAUSE  # its events are still being imported, for all that Duly can tell
        if (left := window.deadline - season.now) >= 0:
            return left / SECOND + 0.01
        inputs = season.last_number, season.rule_version
        if self._empty_at.get(season.name) == inputs:
            return _PAUSE
        try:
            cutoff = await _seal(opened, None)
        except (NotReady, cutoffs.Overtaken) as refusal:
            if getattr(refusal, "missing", ()) == (cutoffs.NO_EVENT,):
                self._empty_at[season.name] = inputs
            if season.now - self._warned_at.get(season.name, 0) >= _REMINDER:
                self._warned_at[season.name] = season.now
                log.warning("%s", refusal)
            return _PAUSE_WHEN_DUE
        log.info("season %r is sealed, with %d accounts ranked", season.name, cutoff.ranked)
        if cutoff.awaits_approval:
            log.warning("season %r waits for approval; see `duly season review`", season.name)
        return _PAUSE
