"""Brings a run up to date from its journal, and checks on the way that its code still fits."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from duly.engine.workflow.calls import Ending, StepCall
from duly.engine.workflow.run import Misfit, ReceivedSignal, Run, describe
from duly.model import history
from duly.model.errors import DulyError
from duly.model.history import Source
from duly.model.journal import Record
from duly.model.retention import Part
from duly.model.sealed import Bound, require_clear
from duly.store.port import Payloads, Store, Stored

PAGE = 200  # operations whose values and outcomes are held at once


class Incomplete(DulyError):
    """Something that a run needs in order to go on is no longer in the store."""

    code = "workflow.incomplete"

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} is gone from the store, so this run cannot tell what it has done; "
            "replay it with `again` to start anew"
        )


async def read_journal(store: Store, operation_id: str, after: int, upto: int) -> list[Record]:
    """Return the records that follow one sequence, of which none may be missing up to the other."""
    records = await store.journal(operation_id, after)
    if sum(record.sequence <= upto for record in records) < upto - after:
        raise Incomplete(f"part of the journal of {operation_id}")
    return records


async def catch_up(
    run: Run, store: Store, operation_id: str, upto: int, body: Callable[[], Awaitable[Any]]
) -> None:
    """Apply what has been recorded since the run's `sequence`. It has no effect on the store."""
    records = await read_journal(store, operation_id, run.sequence, upto)
    resumes = list(filter(None, map(history.entries_of, records)))
    entries = [entry for each in resumes for entry in each]
    firsts = {id(each[0]) for each in resumes}
    run.cancel_asked_by = run.cancel_asked_by or history.canceller(records)
    run.known_patches.update(it.name for it in entries if isinstance(it, history.Patch))
    run.replaying = True
    for at in range(0, len(entries), PAGE):
        page = await _Page.read(store, operation_id, entries[at : at + PAGE])
        for entry in entries[at : at + PAGE]:
            if id(entry) in firsts:
                run.abandoned.clear()  # the resume that begins here has cancelled them
            run.apply(entry, page.given(run, entry))
            if not run.started:
                run.start(body)
    run.replaying = False
    run.log.clear()


def ending_of(stored: Stored, payloads: Payloads | None) -> Ending:
    """Return how an operation ended, from its rows."""
    if payloads is None or payloads.outcome_lost or stored.purged & Part.OUTCOME:
        raise Incomplete(f"the outcome of {stored.id}")
    outcome = payloads.outcome or payloads.answer
    require_clear(outcome, Bound.OUTCOME.describe(stored.id))
    return Ending(stored.state, stored.error, outcome, stored.type)


def kept_ending(text: str | None) -> Ending:
    """Read the copy that a run keeps of how another's operation ended."""
    require_clear(text, "a kept ending")
    return msgspec.json.decode(text or "", type=Ending)


class _Page:
    """What some entries refer to: steps, signals, and the kept endings of others' operations."""

    def __init__(
        self,
        steps: dict[str, Stored],
        payloads: dict[str, Payloads],
        kept: dict[str, ReceivedSignal],
    ) -> None:
        self._steps, self._payloads, self._kept = steps, payloads, kept

    @classmethod
    async def read(
        cls, store: Store, operation_id: str, entries: Sequence[history.Entry]
    ) -> "_Page":
        def ids(*kinds: Any) -> list[str]:
            return list({it.id for it in entries if isinstance(it, kinds)})

        ends, steps = ids(history.End), ids(history.End, history.Step)
        kept = ids(history.Received, history.End)
        return cls(
            await store.read(ends) if ends else {},
            await store.payloads(steps) if steps else {},
            {
                it.id: ReceivedSignal(it.value, it.owner, it.roles)
                for it in (await store.signals(operation_id, kept) if kept else ())
            },
        )

    def given(self, run: Run, entry: history.Entry) -> Ending | ReceivedSignal | None:
        """Return what goes with an entry. A step's value is compared with the call's."""
        match entry:
            case history.Step(source=Source.NEW | Source.KEYED | Source.KEPT):
                found = self._payloads.get(entry.id)
                check_value(run, entry, found.value if found else None)
            case history.End() if entry.id in self._kept:
                return kept_ending(self._kept[entry.id].value)
            case history.End() if entry.id in self._steps:
                return ending_of(self._steps[entry.id], self._payloads.get(entry.id))
            case history.Received() if entry.id in self._kept:
                return self._kept[entry.id]
            case history.End() | history.Received():
                raise Incomplete(f"its step or signal {entry.id}")
        return None


def check_value(run: Run, entry: history.Step, stored: str | None) -> None:
    """Refuse to give a step's result to a call that asks for something else."""
    call = run.driver.calls.get(entry.path)
    if isinstance(call, StepCall) and call.spec.name == entry.type and not call.repeats(stored):
        raise Misfit(entry.path, describe(entry), "give it another value")
