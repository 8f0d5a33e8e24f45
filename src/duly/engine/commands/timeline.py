"""Builds a workflow's timeline from its journal, its steps and its signals."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TypeAlias, TypeVar

from duly.engine.commands import step_states
from duly.engine.commands.access import Access
from duly.engine.support.moves import load_error
from duly.model import history
from duly.model.caller import load_caller
from duly.model.history import UNDO, Source
from duly.model.journal import Record
from duly.model.projection import shown
from duly.model.states import Event, State
from duly.model.time import to_datetime
from duly.model.timeline import Awaited, Kind, SentSignal, Timeline, TimelinePart, TimelineRow
from duly.store.inbox import ENDS
from duly.store.port import Store, Stored

T = TypeVar("T")

MAX_ROWS = 100  # beyond these, all the calls of a kind and a name share a row
MAX_ALIKE = 10  # beyond these, the like calls of a fan-out do
MAX_PARTS = 20  # that such a row names
MAX_SIGNALS = 50

_Call: TypeAlias = history.Step | history.Result | history.Wait
_PURGED = "purged"
_FAILURES = (State.DEAD_LETTERED, State.FAILED, State.REJECTED, State.RETRY_SCHEDULED)
_OPEN = (State.RETRY_SCHEDULED, State.RUNNING, State.WAITING, State.ACCEPTED)
# What a reader wants to see first. The states that are not here need no look.
_URGENT: tuple[str, ...] = (*_FAILURES, *_OPEN[1:], "timed_out", State.CANCELLED)


async def build(
    store: Store, workflow: Stored, records: Sequence[Record], access: Access
) -> Timeline:
    """Return a workflow's timeline. The error of a step that is out of reach is left out."""
    large = sum(len(each.data.get("history", ())) for each in records) > step_states.FEW

    async def work_out(compute: Callable[[], T]) -> T:
        """The largest run takes a second, for which a worker on this loop must not be held up."""
        return await asyncio.to_thread(compute) if large else compute()

    run = await work_out(lambda: _Run(workflow, records))
    groups = await work_out(lambda: _grouped(run.calls))
    ids = {call.id for call in run.calls if not isinstance(call, history.Wait)}
    indexed = await step_states.from_indexes(store, ids) if len(ids) > step_states.FEW else None
    found: dict[str, Stored] = {}
    if indexed:
        run.states.update(indexed)
        named = (call for group in groups for call in (*run.foremost(group), group[0]))
        wanted = {call.id for call in named if not isinstance(call, history.Wait)}
        found = await step_states.read_all(store, list(wanted))
    if not indexed or len(found) < len(wanted):  # no index tells what has been purged
        run.states.clear()
        found = await step_states.read_all(store, list(ids))
    run.states.update((each.id, each.state) for each in found.values())
    run.steps = {each.id: each for each in found.values() if access.reaches(each)}
    signals, signal_count = await _signals(store, workflow.id, run.received)
    return Timeline(
        to_datetime(workflow.created_at),
        to_datetime(workflow.ended_at or workflow.now),
        run.waits_for(),
        await work_out(lambda: [run.row(group) for group in groups]),
        run.step_count,
        signals,
        signal_count,
    )


def without_history(records: Sequence[Record]) -> list[Record]:
    """Return what a timeline does not tell: the records other than those of waiting and resuming."""
    return [
        replace(each, data={name: it for name, it in each.data.items() if name != "history"})
        for each in records
        if each.event not in (Event.WAITING, Event.RESUMED)
    ]


class _Run:
    """A history, sorted out. The caller fills in `states` and `steps`, both by a step's ID."""

    def __init__(self, workflow: Stored, records: Sequence[Record]) -> None:
        self.states: dict[str, str] = {}
        self.steps: dict[str, Stored] = {}
        self.received: set[str] = set()
        self._workflow = workflow
        self._parked = next((it for it in reversed(records) if it.event is Event.WAITING), None)
        self._began: dict[str, datetime] = {}  # by path
        self._ended: dict[str, datetime] = {}  # by the ID of a step, or the path of a wait
        self._open: dict[str, history.Wait] = {}  # by path, as is the next
        self._closed: dict[str, str] = {}
        made: list[_Call] = []
        entries: list[history.Entry] = []
        for record in records:
            entries += (some := history.entries_of(record))
            made += self._note(some, record.at)
        steps = dict(history.steps_of(entries))
        self.step_count = len(steps)
        own = {step.id for step in steps.values()}
        self._awaited = {it.id for it in steps.values() if it.awaits and it.source != Source.KEYED}
        self._awaited.update(it.id for it in made if isinstance(it, history.Result))
        self.calls: list[_Call] = [
            steps.get(call.path, call)
            for call in made
            if call.path in steps
            or isinstance(call, history.Wait)
            or (isinstance(call, history.Result) and call.id not in own)
        ]
        if workflow.ended_at:
            self._abandon_all(to_datetime(workflow.ended_at))
        elif any("." in path for path in self._open):
            self._abandon_losers(made)

    def state(self, call: _Call) -> str:
        if state := self.states.get(getattr(call, "id", "")):
            return state
        if isinstance(call, history.Wait):
            return self._closed.get(call.path, State.WAITING)
        keyed = isinstance(call, history.Step) and call.source is Source.KEYED
        return State.ACCEPTED if keyed and not self._workflow.ended_at else _PURGED

    def foremost(self, group: list[_Call]) -> list[_Call]:
        """The most urgent of a group or, if none needs a look, its last."""
        rank = {state: at for at, state in enumerate(_URGENT)}
        urgent = [call for call in group if self.state(call) in rank]
        first = heapq.nsmallest(MAX_PARTS, urgent, lambda call: rank[self.state(call)])
        return first or group[-MAX_PARTS:]

    def row(self, group: list[_Call]) -> TimelineRow:
        first = self._part(group[0])
        if len(group) == 1:
            return TimelineRow(**vars(first))
        counts = Counter(map(self.state, group))
        order = sorted(counts, key=lambda it: _URGENT.index(it) if it in _URGENT else len(_URGENT))
        parts = [self._part(call) for call in self.foremost(group)]
        ends = filter(None, map(self._end, group))
        ended_at = None if counts.keys() & set(_OPEN) else max(ends, default=first.started_at)
        states = {str(state): counts[state] for state in order}
        return TimelineRow(
            first.kind, first.name, str(order[0]), first.started_at, ended_at,
            states=states, parts=parts,
        )  # fmt: skip

    def waits_for(self) -> Awaited | None:
        if self._workflow.state is not State.WAITING or self._parked is None:
            return None
        until = min((it.until for it in self._open.values() if it.until is not None), default=None)
        data = self._parked.data
        # It is woken only when enough have ended, so the record's own count may be stale.
        ended = sum(self.states.get(it) not in _OPEN for it in self._awaited - self._ended.keys())
        steps = max(data.get("steps", 0) - ended, 0)
        return Awaited(steps, data.get("signals", []), _moment(until))

    def _note(self, entries: list[history.Entry], at: datetime) -> Iterator[_Call]:
        """Note when things began and ended, and yield the calls."""
        for entry in entries:
            if isinstance(entry, history.End):
                self._ended[entry.id] = at
            elif isinstance(entry, _Call):
                self._began[entry.path] = at
                if isinstance(entry, history.Wait):
                    self._open[entry.path] = entry
                yield entry
            elif isinstance(entry, history.Received):
                self.received.add(entry.id)
                self._close(entry.path, "received", at)
            elif isinstance(entry, history.Timeout) and (wait := self._open.get(entry.path)):
                self._close(entry.path, "timed_out" if wait.signal else "elapsed", at)
            elif isinstance(entry, history.Unwind):
                self._abandon_all(at, but=UNDO)

    def _close(self, path: str, state: str, at: datetime) -> None:
        self._open.pop(path, None)
        self._closed[path], self._ended[path] = state, at

    def _abandon_all(self, at: datetime, but: str | None = None) -> None:
        for path in [it for it in self._open if not (but and it.startswith(but))]:
            self._close(path, "abandoned", at)

    def _abandon_losers(self, calls: list[_Call]) -> None:
        """No entry says that a wait has lost a race. The code's going on beyond that race does."""
        within: dict[str, tuple[int, list[str]]] = {}  # a branch's latest call, and the waits in it
        for call in calls:
            for branch, position in history.positions(call.path):
                latest, paths = within.get(branch, (position, []))
                if position > latest:
                    for path in self._open.keys() & paths:
                        self._close(path, "abandoned", self._began[call.path])
                    paths = []
                if call.path in self._open:
                    paths.append(call.path)
                within[branch] = position, paths

    def _end(self, call: _Call) -> datetime | None:
        if isinstance(call, history.Wait):
            return self._ended.get(call.path)
        stored = self.steps.get(call.id)
        return _moment(stored.ended_at) if stored else self._ended.get(call.id)

    def _part(self, call: _Call) -> TimelinePart:
        kind, name = _label(call)
        part = TimelinePart(
            kind, name, str(self.state(call)), self._began[call.path], self._end(call)
        )
        if isinstance(call, history.Wait):
            return replace(part, until=_moment(call.until))
        kept = isinstance(call, history.Step) and call.source is Source.KEPT
        if (stored := self.steps.get(call.id)) is None:
            ended_at = part.ended_at or (None if part.state in _OPEN else part.started_at)
            return replace(part, id=call.id, kept=kept, ended_at=ended_at)
        return replace(
            part,
            name=stored.type,
            started_at=to_datetime(stored.created_at),
            id=call.id,
            attempts=stored.attempt,
            error=None if stored.state is State.COMPLETED else load_error(stored.error),
            until=_moment(stored.due_at) if (stored.due_at or 0) > stored.now else None,
            kept=kept,
        )


def _label(call: _Call) -> tuple[Kind, str]:
    if isinstance(call, history.Step):
        return "undo" if call.path[0] == UNDO else "run" if call.awaits else "defer", call.type
    if isinstance(call, history.Result):
        return "result", ""
    return ("receive", call.signal) if call.signal else ("sleep", "")


def _grouped(calls: list[_Call]) -> list[list[_Call]]:
    """Give each call a row, in order, but for those of a fan-out and those of a long run."""
    alike: dict[object, list[_Call]] = {}
    shared = []
    for call in calls:
        shared.append(group := alike.setdefault((call.path.partition(".")[0], _label(call)), []))
        group.append(call)
    rows = [
        group if len(group) > MAX_ALIKE else [call]
        for call, group in zip(calls, shared, strict=True)
        if len(group) <= MAX_ALIKE or call is group[0]
    ]
    if len(rows) <= MAX_ROWS:
        return rows
    alike = {}
    for call in calls:
        alike.setdefault(_label(call), []).append(call)
    return list(alike.values())


async def _signals(
    store: Store, workflow_id: str, received: set[str]
) -> tuple[list[SentSignal], int]:
    every = sorted((it.at, it.id) for it in await store.signals(workflow_id) if it.name != ENDS)
    ids = [each for _, each in every[-MAX_SIGNALS:]]
    latest = await store.signals(workflow_id, ids) if ids else []
    return [
        SentSignal(
            it.name,
            load_caller(it.owner, None).id,
            to_datetime(it.at or 0),
            it.id in received,
            shown(it.value_view or it.value),
        )
        for it in sorted(latest, key=lambda it: (it.at, it.id))
    ], len(every)


def _moment(micros: int | None) -> datetime | None:
    return None if micros is None else to_datetime(micros)
