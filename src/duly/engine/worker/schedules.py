"""The chore that defers one operation for each tick of each schedule, however many workers run."""

import contextlib
import json
import logging
import random
from collections.abc import Sequence
from itertools import compress, islice
from typing import NamedTuple

from msgspec.structs import replace

from duly.engine.commands.ticks import Schedule, declared_schedules, new_tick, place_of, to_row
from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.engine.support.batcher import MAX_BYTES
from duly.model.errors import DulyError
from duly.model.sealed import Bound, Undecryptable, require_clear
from duly.model.time import NEVER, SECOND, rfc3339, to_datetime
from duly.store.port import Admission, Document, Hint, ScheduleChange, Store
from duly.store.schedules import ScheduleRow
from duly.timing.schedule import ScheduleState

log = logging.getLogger("duly.schedule")

# A tick is admitted this far ahead, due at its time, so that the commit does not delay its start.
_LEAD = SECOND // 20
_LOOKED_UP = 20_000  # due schedules, in one round
_BATCH = 500  # schedules in one commit, and also the ticks that they catch up on in it
_AHEAD = 5  # seconds before its tick from which a crowd is prepared,
_SPARE = 0.2  # but not so close to the next step
_FORMAT_1 = "schedule"  # the kind of document in which it kept a schedule's progress


class _Turn(NamedTuple):
    """A schedule as it stands, with the ticks that it owes. `row` is what the store has."""

    key: str
    row: ScheduleRow | None
    type: str
    standing: ScheduleState
    ticks: Sequence[tuple[int, Admission]] = ()


class Schedules:
    """The store finds the stored schedules that are due, and a worker knows when its code's are.

    From there both go the same way. A schedule's row moves in the commit that admits its tick, so
    of many workers one wins, and a lost reply is found out by reading the row again.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._reported: set[str] = set()
        self._prepared: set[str] = set()

    @classmethod
    def of(cls, runtime: Runtime) -> "Schedules":
        """Return an app's chore."""
        found: Schedules = runtime.features.setdefault(cls, cls(runtime))
        return found

    async def step(self, session: Session) -> float:
        """Defer what is due, and return the seconds until the next step. Ticks are whole seconds."""
        store, types = session.store, list(self._runtime.specs)
        dues = session.cached(self, dict[str, int])  # the next tick of each schedule in code
        again = True
        while again:
            micros = await store.now()
            now, soon = micros // SECOND, (micros + _LEAD) // SECOND
            coming = await _due(store, types, soon + _AHEAD) if types else []
            stored = await _due(store, types, soon) if coming else []
            ripe = [key for key in declared_schedules(self._runtime) if dues.get(key, 0) <= soon]
            keys = sorted({*stored, *ripe})
            batches = [keys[at : at + _BATCH] for at in range(0, len(keys), _BATCH)]
            random.shuffle(batches)  # so that workers share a crowd of ticks
            again = False
            for batch in batches:
                again |= await self._tick(session, batch, dues, now, soon)
        wait = ((soon + 1) * SECOND - _LEAD - micros) / SECOND
        if len(crowd := set(coming).difference(stored)) <= _BATCH:
            self._prepared.clear()
            return wait
        wakes = session.loop.time() + wait
        await self._prepare(session, crowd, wakes - _SPARE)
        return max(wakes - session.loop.time(), 0)

    async def _prepare(self, session: Session, coming: set[str], until: float) -> None:
        """Find the ticks of a crowd before it is due. For distinct crons, that is half of the work."""
        self._prepared &= coming
        keys = sorted(coming - self._prepared)
        for at in range(0, len(keys), _BATCH):
            if session.loop.time() > until:
                return
            for row in (await session.store.schedules(keys[at : at + _BATCH])).values():
                with contextlib.suppress(ValueError):  # which its tick reports
                    standing = ScheduleState.load(row.body)
                    standing.after(standing.next)  # both are cached
                self._prepared.add(row.id)

    async def _tick(
        self, session: Session, keys: list[str], dues: dict[str, int], now: int, soon: int
    ) -> bool:
        """Deal with some schedules in one commit, and return whether any was written."""
        store, declared = session.store, declared_schedules(self._runtime)
        rows = await store.schedules(keys)
        new = [place_of(key)[1] for key in keys if key in declared and key not in rows]
        earlier = {it.name: it for it in await store.named_documents(_FORMAT_1, new)} if new else {}
        turns = []
        for key in keys:
            try:
                work = self._work(key, rows.get(key), declared.get(key), dues, earlier, now)
                if work:
                    spec, text, standing = work
                    turn = _Turn(key, rows.get(key), spec.name, standing)
                    turns.append(_owing(turn, spec, text, now, soon, len(keys), store.hash_key))
            except (
                ValueError,
                Undecryptable,
            ) as error:  # such as a time zone that this machine lacks
                self._report(key, f"cannot be read here: {error}")
        guarded = [new for turn in turns for _, new in turn.ticks if new.reference]
        refusals = zip(guarded, await store.refusals(guarded) if guarded else (), strict=True)
        blockers = {new.id: refusal.id for new, refusal in refusals if refusal}
        decided = [_decide(turn, blockers) for turn in turns]
        changes = [change for _, change in decided if change]
        applied = list(compress(changes, await store.change_schedules(changes) if changes else ()))

        written = {change.id for change in applied}
        for turn, (standing, change) in zip(turns, decided, strict=True):
            if change and turn.key not in written:
                continue  # someone else has moved it, or is doing so
            if turn.row is None or turn.row.value is None:
                dues[turn.key] = standing.after(soon) if standing.paused else standing.next
            if turn.row is None and (document := earlier.get(declared[turn.key].label)):
                await store.delete_document(document)
            _log_overlaps(turn, blockers)
        if admissions := [new for change in applied for new in change.admissions]:
            session.admitted(admissions, [None] * len(admissions))
            session.hint(Hint.DUE | Hint.SOON if soon > now else Hint.DUE)
        return bool(applied)

    def _work(
        self,
        key: str,
        row: ScheduleRow | None,
        declared: Schedule | None,
        dues: dict[str, int],
        earlier: dict[str, Document],
        now: int,
    ) -> tuple[OperationSpec, str, ScheduleState] | None:
        """Return a schedule's type, value and standing, from its row and from the code."""
        if row and row.value is not None:
            if declared:
                dues[key] = now + 60
                self._report(key, "is stored, so the one in code is ignored; rename or delete one")
            require_clear(row.value, Bound.SCHEDULE.describe(key))
            spec = self._runtime.specs.get(row.type)
            return (spec, row.value, ScheduleState.load(row.body)) if spec else None
        if declared is None:
            return None
        if row is None:
            standing = declared.beginning(dues[key] - 1 if dues.get(key, NEVER) <= now else now)
            if (document := earlier.get(declared.label)) and declared.plan.cron:
                standing = replace(standing, done=json.loads(document.body)[1])
        elif key in dues:  # only a first look is a change: in a deploy, old and new code alternate
            standing = replace(ScheduleState.load(row.body), plan=declared.plan)
        else:
            standing = ScheduleState.load(row.body).following(declared.plan, now)
        return declared.spec, declared.text, standing

    def _report(self, key: str, problem: str) -> None:
        if key not in self._reported:
            self._reported.add(key)
            log.error('the schedule "%s" %s', place_of(key)[1], problem)


async def _due(store: Store, types: list[str], second: int) -> Sequence[str]:
    return await store.due_schedules(types, second * SECOND, _LOOKED_UP)


def _owing(
    turn: _Turn, spec: OperationSpec, text: str, now: int, soon: int, among: int, hash_key: bytes
) -> _Turn:
    """Add the ticks to admit: with `catch_up` its share of a commit, and else only the latest."""
    standing = turn.standing
    if standing.paused or standing.next > soon:
        return turn
    if standing.plan.catch_up:
        share = max(min(_BATCH, MAX_BYTES // len(text)) // among, 1)
        ticks = list(islice(standing.owed(soon), share))
    else:
        ticks = [standing.latest(now) or standing.next]
        standing = standing.skipping(ticks[0] - 1, "missed")
    try:
        made = [(it, new_tick(spec, text, turn.key, standing, it, hash_key)) for it in ticks]
    except DulyError as error:
        log.error('the schedule "%s" skips a tick: %s', place_of(turn.key)[1], error)
        return turn._replace(standing=standing.skipping(ticks[-1], "invalid"))
    return turn._replace(standing=standing, ticks=made)


def _decide(turn: _Turn, blockers: dict[str, str]) -> tuple[ScheduleState, ScheduleChange | None]:
    """Return how a schedule stands after its ticks, and what to write, if anything."""
    standing, row, admissions = turn.standing, turn.row, []
    for tick, admission in turn.ticks:
        if blocker := blockers.get(admission.id):
            standing = standing.skipping(tick, "overlap", blocker)
        else:
            standing = standing.ran(tick, admission.id)
            admissions.append(admission)
    after = to_row(turn.key, turn.type, standing, row.value if row else None)
    if row and (row.type, row.due, row.body) == (after.type, after.due, after.body):
        return standing, None
    return standing, ScheduleChange(turn.key, row, after, admissions)


def _log_overlaps(turn: _Turn, blockers: dict[str, str]) -> None:
    for tick, admission in turn.ticks:
        if admission.id in blockers:
            log.warning(
                'the schedule "%s" skips its tick at %s, since operation %s has not ended; '
                "overlap=True would run both",
                place_of(turn.key)[1],
                rfc3339(to_datetime(tick * SECOND)),
                blockers[admission.id],
            )
