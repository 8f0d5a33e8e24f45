"""What the replay of a workflow takes over from the run that it replays, and what it does again.

The replay runs the code from its start. Each call that finds its like here is answered as it was
then, in the same order. Left out are the steps that were undone, and those at which the run stopped.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from duly.engine.support.moves import load_error
from duly.engine.workflow.catch_up import PAGE, Incomplete
from duly.model import history
from duly.model.history import UNDO, UNDO_FAILED, Source
from duly.model.options import Options
from duly.model.projection import leaves
from duly.model.sealed import require_clear
from duly.model.states import Event, State
from duly.store.port import Store, Stored


@dataclass(frozen=True, slots=True)
class Former:
    """A step of an earlier run. Unless it is `kept`, its call begins a new one, with its `origin`."""

    step: history.Step
    kept: bool
    origin: str | None
    is_dead_letter: bool = False
    binding: bool = True  # whether a call that differs from it means that the code has changed


class EventPlace(NamedTuple):
    """Where an event stood among the others, and what the workflow's clock said."""

    order: float
    clock: int


@dataclass(slots=True)
class Inheritance:
    """`places` has the events by the ID of a step or a signal, or the path of a timeout."""

    run_id: str
    start: int | None = None
    steps: dict[str, Former] = field(default_factory=dict)
    waits: dict[str, history.Wait] = field(default_factory=dict)
    places: dict[str, EventPlace] = field(default_factory=dict)
    patches: set[str] = field(default_factory=set)
    reached: dict[str, int] = field(default_factory=dict)  # the last position in each branch
    cancel: tuple[EventPlace, history.Cancel] | None = None

    def passed(self, path: str) -> bool:
        """Whether an earlier run made this call, or a later one in its branch."""
        branch, _, position = path.rpartition(".")
        return self.reached.get(branch, -1) >= int(position)


async def inherit(store: Store, run_id: str) -> Inheritance:
    """Read a run that has ended, and those that it replayed in its turn."""
    line: list[tuple[Stored, list[history.Entry]]] = []
    earlier: str | None = run_id
    while earlier:
        stored, records = (await store.read([earlier])).get(earlier), await store.journal(earlier)
        whole = records and len(records) == records[-1].sequence
        if stored is None or not whole:
            raise Incomplete(f"the run {earlier} that it replays")
        entries = [entry for record in records for entry in history.entries_of(record)]
        asked = [it for it in records if it.event is Event.CANCEL_REQUESTED]
        if asked and not any(isinstance(it, history.Cancel) for it in entries):
            entries.append(history.Cancel(asked[0].data["by"]))  # it died before it could heed that
        line.append((stored, entries))
        earlier = Options.load(stored.options).replays
    inheritance = Inheritance(run_id)
    for age, (stored, entries) in reversed(list(enumerate(line))):
        inheritance.steps = {p: replace(it, binding=False) for p, it in inheritance.steps.items()}
        await _Run(store, stored, entries).bequeath(inheritance, age)
    return inheritance


class _Run:
    """One earlier run. If it was not to fail, or had not finished its undos, it `goes_on` unwinding."""

    def __init__(self, store: Store, stored: Stored, entries: list[history.Entry]) -> None:
        self._store, self._stored = store, stored
        unwinds = [it for it in entries if isinstance(it, history.Unwind | history.Cancel)]
        error = load_error(stored.error)
        last = unwinds[-1] if unwinds else None
        failed = isinstance(last, history.Unwind) and last.state is State.FAILED
        tried_all = error is not None and error.code == UNDO_FAILED
        dead = stored.state is State.DEAD_LETTERED
        self._goes_on = dead and last is not None and not (failed and tried_all)
        self._entries = entries
        self._causes = {c for it in unwinds if isinstance(it, history.Unwind) for c in it.causes}
        self._steps = dict(history.steps_of(entries))
        self._last: dict[str, int] = {}
        for entry in entries:
            if isinstance(entry, history.Step | history.Result | history.Wait):
                for branch, position in history.positions(entry.path):
                    self._last[branch] = max(self._last.get(branch, -1), position)
        self._abandoned = {it.id for it in entries if isinstance(it, history.Abandoned)}
        over = {it.path for it in entries if isinstance(it, history.Timeout | history.Received)}
        left = {it.path for it in entries if isinstance(it, history.Wait)} - over
        self._lost_waits = {path for path in left if unwinds or not self._stopped_at(path)}
        losers = [path for path, step in self._steps.items() if step.id in self._abandoned]
        self._races = {_join_of(path) for path in (*losers, *self._lost_waits) if "." in path}

    async def bequeath(self, to: Inheritance, age: int) -> None:
        """Add this run's part, over that of older ones. Events of a younger run come first."""
        clock, stale = 0, set[str]()
        for index, entry in enumerate(self._entries):
            place = EventPlace(age + index / len(self._entries), clock)
            match entry:
                case history.Clock():
                    clock = entry.at
                    to.start = to.start or clock
                case history.Wait():
                    to.waits[entry.path] = entry
                case history.Timeout() if self._gave_up(to.waits[entry.path]):
                    stale.add(entry.path)
                case history.Timeout():
                    to.places[entry.path] = place
                case history.End() | history.Received():
                    to.places[entry.id] = place
                case history.Patch():
                    to.patches.add(entry.name)
                case history.Cancel() if self._goes_on:
                    to.cancel = place, entry
        if not self._goes_on:
            stale.update(path for path in to.waits if path.startswith(UNDO))
            stale.update(self._lost_waits)  # or their old times would win the races that run again
        for path in stale:
            del to.waits[path]
            to.places.pop(path, None)
        for branch, position in self._last.items():
            to.reached[branch] = max(to.reached.get(branch, -1), position)
        to.steps.update(await self._formers())

    def _gave_up(self, wait: history.Wait) -> bool:
        """A run that failed right after waiting in vain, for a signal or in a race, waits anew."""
        in_vain = bool(wait.signal) or ("." in wait.path and _join_of(wait.path) in self._races)
        return in_vain and not self._goes_on and self._stopped_at(wait.path)

    def _stopped_at(self, path: str) -> bool:
        return all(self._last[branch] == position for branch, position in history.positions(path))

    async def _formers(self) -> dict[str, Former]:
        ids = [step.id for step in self._steps.values()]
        found: dict[str, Stored] = {}
        for at in range(0, len(ids), 5 * PAGE):
            found |= await self._store.read(ids[at : at + 5 * PAGE])
        undone = set() if self._goes_on else await self._undone()
        results = (it for it in self._entries if isinstance(it, history.Result))
        awaited_at = {it.id: it.path for it in results}
        formers = {}
        for path, step in self._steps.items():
            if (stored := found.get(step.id)) is None and step.source is not Source.SHARED:
                if step.source is Source.KEYED:  # the run ended before it was admitted
                    continue
                raise Incomplete(f"the step {step.id} of the run that it replays")
            state = stored.state if stored else State.COMPLETED
            waited = path if step.awaits else awaited_at.get(step.id)
            if path.startswith(UNDO):
                again = state.terminal and state is not State.COMPLETED
                spent = not self._goes_on and not again
            else:
                stopped = step.id in self._causes or bool(waited and self._stopped_at(waited))
                lost = step.id in self._abandoned and state is State.CANCELLED
                failed = state.terminal and state is not State.COMPLETED
                again, spent = not self._goes_on and failed and (stopped or lost), path in undone
            origin = None if spent or stored is None else stored.origin_id or stored.id
            dead = state is State.DEAD_LETTERED
            formers[path] = Former(step, not (again or spent), origin, dead)
        return formers

    async def _undone(self) -> set[str]:
        """An undo reverses the next step. Where it uses the result of the one before, it is that's."""
        by_call: dict[tuple[str, int], list[history.Step]] = {}
        for step in self._steps.values():
            for place in history.positions(step.path):
                by_call.setdefault(place, []).append(step)

        def nearest(branch: str, positions: range) -> list[history.Step]:
            return next((by_call[branch, at] for at in positions if (branch, at) in by_call), [])

        undone: set[str] = set()
        facts = _Facts(self._store)
        given = (await facts.of([self._stored.id]))[0][0]
        for entry in self._entries:
            if isinstance(entry, history.Undone):
                branch, position = list(history.positions(entry.path))[-1]
                after = nearest(branch, range(position, self._last.get(branch, -1) + 1))
                before = nearest(branch, range(position - 1, -1, -1))
                undo = [step.id for step in by_call.get((UNDO, entry.number + 1), ())]
                told = set[str]().union(*(value for value, _ in await facts.of(undo))) - given
                used = await facts.made(before, told)
                shared = await facts.took(after, set[str]().union(*used.values()))
                undone.update([*used, *shared] if used else (it.path for it in after or before))
        return undone


class _Facts:
    """The texts and numbers in steps' values and outcomes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, tuple[set[str], set[str]]] = {}
        self._makers: dict[str, dict[str, list[str]]] = {}  # by a list's first step, and by fact

    async def of(self, ids: Sequence[str]) -> list[tuple[set[str], set[str]]]:
        missing = [each for each in ids if each not in self._known]
        for at in range(0, len(missing), PAGE):
            for name, it in (await self._store.payloads(missing[at : at + PAGE])).items():
                self._known[name] = _leaves(it.value), _leaves(it.outcome)
        return [self._known.get(each, (set(), set())) for each in ids]

    async def made(self, steps: list[history.Step], facts: set[str]) -> dict[str, set[str]]:
        """By path, those of the facts that a step's outcome has, and that it was not given."""
        if not steps or not facts:
            return {}
        if (makers := self._makers.get(steps[0].path)) is None:
            makers = self._makers[steps[0].path] = {}
            for step, (value, outcome) in zip(
                steps, await self.of([s.id for s in steps]), strict=True
            ):
                for fact in outcome - value:
                    makers.setdefault(fact, []).append(step.path)
        found: dict[str, set[str]] = {}
        for fact in facts:
            for path in makers.get(fact, ()):
                found.setdefault(path, set()).add(fact)
        return found

    async def took(self, steps: list[history.Step], facts: set[str]) -> list[str]:
        """The paths of the steps whose value has one of the facts."""
        known = await self.of([step.id for step in steps]) if facts else []
        return [step.path for step, (value, _) in zip(steps, known, strict=False) if value & facts]


def _leaves(text: str | None) -> set[str]:
    require_clear(text, "a step of the run that is replayed")
    return set(leaves(json.loads(text or "null")))


def _join_of(path: str) -> str:
    return path.rsplit(".", 2)[0]
