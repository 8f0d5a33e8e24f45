"""`Run`: one workflow in memory. It moves only by `apply`, whether an entry is new or is read back."""

import heapq
import itertools
import json
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from duly.engine.declare.spec import OperationSpec
from duly.engine.support.moves import load_error
from duly.engine.workflow.branches import BranchWait, Driver, Join, waiting_calls
from duly.engine.workflow.calls import (
    Child,
    ChildCall,
    Ending,
    QuietCall,
    ResultCall,
    StepCall,
    Taken,
    WaitCall,
)
from duly.model import history
from duly.model.caller import Caller, load_caller
from duly.model.codec import Codec
from duly.model.errors import Cancelled, DulyError, Failed, NotFound, Rejected, ended
from duly.model.history import UNDO, Source
from duly.model.retry import Fail, Reject, decisive
from duly.model.sealed import require_clear
from duly.model.states import State
from duly.store.port import Verdict

C = TypeVar("C", bound=BranchWait)
Recorded: TypeAlias = history.Step | history.Result | history.Wait


class Misfit(DulyError):
    """A run's history is not what its workflow's code does now."""

    code = "workflow.misfit"

    def __init__(self, path: str, was: str, now: str) -> None:
        number = ".".join(str(int(it) + 1) if it.isdigit() else it for it in path.split("."))
        super().__init__(
            f"call {number} of this run was to {was}, but the code would now {now}. If the code "
            "has changed, restore it or put the change under flow.patched(name); if it varies "
            "between runs, as the order of a set does, make it repeat itself. Then replay this run"
        )


class ReceivedSignal(NamedTuple):
    """A signal's value and its sender, as stored."""

    value: str | None
    owner: str | None
    roles: str | None


class Undo(NamedTuple):
    """A registered undo, and the path of the call that came next."""

    begin: Callable[[], Awaitable[Any]]
    path: str


@dataclass(frozen=True, slots=True)
class Unwinding:
    """Why a workflow runs its undos: an exception of its own, or who cancelled it."""

    error: BaseException | None = None
    by: str | None = None


class Run:
    """`log` gathers the entries that are new. `sequence` is that of the last record applied."""

    def __init__(
        self, spec: OperationSpec, specs: Mapping[str, OperationSpec], seed: Callable[[], bytes]
    ) -> None:
        self.spec = spec
        self.driver = Driver(spec.handler.filename, self._abandon)
        self.log: list[history.Entry] = []
        self.sequence = self.clock = self.step_count = self.wait_count = 0
        self.size = 0  # of the values and outcomes that its code has seen
        self.started = self.began_steps = False
        self.replaying = False  # whether the code is passing through what has been recorded
        self.passed: Callable[[str], bool] = lambda path: False  # likewise in a run that it replays
        self.known_patches: set[str] = set()
        self.children: dict[str, Child] = {}
        self.awaited: set[str] = set()  # its unfinished steps that undos must wait for
        self.polled: dict[str, int] = {}  # others' unfinished children, and since when it waits
        self.keyed: dict[str, StepCall] = {}  # by path, the steps that the store has yet to answer
        self.abandoned: list[str] = []  # to be cancelled, once that is recorded
        self.waits: dict[str, WaitCall] = {}
        self.listeners: dict[str, dict[str, WaitCall]] = {}  # by a signal's name, and then by path
        self.undos: list[Undo] = []
        self.unwinding: Unwinding | None = None
        self.cancel_asked_by: str | None = None
        self.sender: Caller | None = None
        self._specs = specs
        self._seed = seed
        self._patches: dict[str, bool] = {}
        self._timers: list[tuple[int, int, WaitCall]] = []
        self._order = itertools.count()
        self._sensitive: list[tuple[Codec[Any], str]] = []
        self._quiet: QuietCall | None = None

    def start(self, body: Callable[[], Awaitable[Any]]) -> None:
        """Run the workflow's body up to its first calls."""
        self.started = True
        self.driver.start("", body)
        self._advance()

    def apply(self, entry: history.Entry, given: Ending | ReceivedSignal | None = None) -> None:
        """Move on by one entry. An `End` comes with its ending, and a `Received` with its signal."""
        self.log.append(entry)
        match entry:
            case history.Clock():
                self.clock = entry.at
            case history.Step():
                self._begin_step(entry)
            case history.End():
                assert isinstance(given, Ending)
                self._end_step(entry.id, given)
            case history.Answer():
                self._answer(entry)
            case history.Result():
                self._await_result(entry)
            case history.Wait():
                self._begin_wait(entry)
            case history.Received():
                assert isinstance(given, ReceivedSignal)
                self._receive(entry.path, given)
            case history.Timeout():
                self.driver.answer(self._end_wait(entry.path))
            case history.Cancel():
                self.started = True
                self._unwind(Unwinding(by=entry.by), State.CANCELLED)
            case history.Abandoned(admitted=False):
                self._forget(entry.id)
        self._advance()

    @property
    def finished(self) -> bool:
        """Whether its code has ended, undos included."""
        return self.driver.outcome is not None

    def next_timer(self) -> WaitCall | None:
        """The open wait whose time comes first."""
        while self._timers and not self._timers[0][2].open:
            heapq.heappop(self._timers)
        return self._timers[0][2] if self._timers else None

    def patched(self, name: str) -> bool:
        """See `Flow.patched`."""
        if name not in self._patches:
            old = self.replaying or self.passed(self.driver.branch.next_path)
            self._patches[name] = name in self.known_patches or not old
            if self._patches[name]:
                self.log.append(history.Patch(name))
        return self._patches[name]

    def random(self) -> random.Random:
        """The running branch's own generator, so that what others draw does not matter."""
        branch = self.driver.branch
        branch.random = branch.random or random.Random(self._seed() + branch.prefix.encode())
        return branch.random

    def secrets(self) -> Iterator[str]:
        """What is sensitive in the values and outcomes that the code has seen."""
        for codec, text in self._sensitive:
            yield from codec.secrets(text, None)

    def close(self) -> None:
        """Let go of the code. It must not be left to the garbage collector, which would run it on."""
        self.driver.close()

    def _advance(self) -> None:
        driver = self.driver
        driver.advance()
        if driver.outcome and driver.outcome[1] is not None:
            error = decisive(driver.outcome[1], None)
            if self.unwinding or not isinstance(
                error, Reject | Rejected | Fail | Failed | Cancelled
            ):
                raise driver.outcome[1]
            rejected = isinstance(error, Reject | Rejected)
            self._unwind(Unwinding(error), State.REJECTED if rejected else State.FAILED)
            driver.advance()
        if self.unwinding:
            if isinstance(quiet := driver.calls.pop(f"{UNDO}.0", None), QuietCall):
                self._quiet = quiet
            if self._quiet and self._quiet.open and not (self.awaited or self.keyed):
                driver.answer(self._quiet)
                driver.advance()

    def _unwind(self, why: Unwinding, state: State) -> None:
        first, self.unwinding = self.unwinding is None, why
        self.log.append(history.Unwind(state, tuple(_causes(why.error))))
        if first:
            for call in waiting_calls(self.driver.root):
                if (
                    isinstance(call, ResultCall)
                    and call.child
                    and call.child.source != Source.SHARED
                ):
                    self.awaited.add(call.id)
                    self.abandoned.append(call.id)
            self.driver.start(f"{UNDO}.", self._run_undos)

    async def _run_undos(self) -> list[Exception]:
        """Return the errors of those that failed."""
        if self.undos:
            await QuietCall()
        failures = []
        for number, undo in reversed(list(enumerate(self.undos))):
            self.driver.root.position = number + 1
            try:
                await Join(lambda it: it.begin(), [undo])
            except Exception as error:
                failures.append(error)
            else:
                self.log.append(history.Undone(number, undo.path))
        return failures

    def _take(self, entry: Recorded, kind: type[C], fits: Callable[[C], bool]) -> C:
        """Return the new call that an entry records, if the code has made that one."""
        call = self.driver.calls.pop(entry.path, None)
        if not (isinstance(call, kind) and fits(call)):
            raise Misfit(entry.path, describe(entry), str(call or "not make that call"))
        return call

    def _begin_step(self, entry: history.Step) -> None:
        call = self._take(
            entry, StepCall, lambda it: (it.spec.name, it.awaits) == (entry.type, entry.awaits)
        )
        self.step_count += 1
        self._note(call.spec.values, call.text)
        if entry.source is Source.KEYED:
            call.child = Child(entry.id, entry.type, entry.source)
            self.keyed[entry.path] = call
        else:
            self._attach(call, entry.id, entry.source)
        self.began_steps |= entry.source in (Source.NEW, Source.KEYED)

    def _answer(self, entry: history.Answer) -> None:
        call = self.keyed.pop(entry.path)
        if entry.verdict is None:
            self._attach(call, entry.id, Source.NEW)
            if not call.open and call.awaits:
                self.abandoned.append(entry.id)
        elif entry.verdict == Verdict.REPLAYED:
            self._attach(call, entry.id, Source.SHARED)
        else:
            self.driver.answer(call, (Taken(entry.id, Verdict(entry.verdict)), None))

    def _attach(self, call: StepCall, operation_id: str, source: Source) -> None:
        child = self.children.get(operation_id) or Child(operation_id, call.spec.name, source)
        call.child = self.children[operation_id] = child
        if not call.awaits:
            self.driver.answer(call, (_admitted(child, source), None))
            return
        if source is not Source.SHARED:
            self.awaited.add(operation_id)
        self._await(call, child)

    def _await_result(self, entry: history.Result) -> None:
        call = self._take(entry, ResultCall, lambda it: it.id == entry.id)
        self.wait_count += 1
        call.child = self.children.setdefault(entry.id, Child(entry.id, None, Source.SHARED))
        self._await(call, call.child)

    def _await(self, call: ChildCall, child: Child) -> None:
        if child.ending:
            self._deliver(call, child, child.ending)
            return
        child.calls.append(call)
        if not child.own:
            self.polled.setdefault(child.id, self.clock)

    def _end_step(self, operation_id: str, ending: Ending) -> None:
        self.awaited.discard(operation_id)
        self.polled.pop(operation_id, None)
        if child := self.children.get(operation_id):
            child.ending, calls, child.calls = ending, child.calls, []
            for call in calls:
                self._deliver(call, child, ending)

    def _deliver(self, call: BranchWait, child: Child, ending: Ending) -> None:
        if not call.open:
            return
        if ending.state is None:
            missing = NotFound(f"there is no operation {child.id}, or it has been purged")
            self.driver.answer(call, error=missing)
        elif ending.state != State.COMPLETED:
            error = ended(child.id, State.read(ending.state), load_error(ending.error))
            self.driver.answer(call, error=error)
        else:
            outcome = self._decode(child.type or ending.type, ending.outcome)
            if isinstance(call, StepCall):
                outcome = _admitted(child, child.source), outcome
            self.driver.answer(call, outcome)

    def _decode(self, name: str | None, text: str | None) -> Any:
        if text is None:
            return None
        require_clear(text, "the outcome of a step")
        if (spec := self._specs.get(name or "")) is None:
            return json.loads(text)
        self._note(spec.outcomes, text)
        return spec.outcomes.decode(text)

    def _note(self, codec: Codec[Any], text: str) -> None:
        self.size += len(text)
        if codec.projection.needed:
            self._sensitive.append((codec, text))

    def _begin_wait(self, entry: history.Wait) -> None:
        call = self._take(entry, WaitCall, lambda it: it.signal == entry.signal)
        self.wait_count += 1
        self.waits[entry.path], call.until = call, entry.until
        if entry.signal:
            self.listeners.setdefault(entry.signal, {})[entry.path] = call
        if entry.until is not None:
            heapq.heappush(self._timers, (entry.until, next(self._order), call))

    def _receive(self, path: str, message: ReceivedSignal) -> None:
        call = self._end_wait(path)
        assert self.spec.signals is not None
        codec, text = self.spec.signals[call.signal or ""].values, message.value or "null"
        self._note(codec, text)
        self.sender = load_caller(message.owner or "", message.roles)
        self.driver.answer(call, codec.decode(text, whole=True))

    def _end_wait(self, path: str) -> WaitCall:
        if (call := self.waits.pop(path, None)) is None:
            raise Misfit(path, "wait to its end", "give that wait up")
        if call.signal:
            del self.listeners[call.signal][path]
            if not self.listeners[call.signal]:
                del self.listeners[call.signal]
        return call

    def _abandon(self, call: BranchWait) -> None:
        """Its branch has lost a race, or the workflow is unwinding."""
        if isinstance(call, WaitCall) and call.path in self.waits:
            self._end_wait(call.path)
        elif isinstance(call, ChildCall) and (child := call.child):
            if isinstance(call, StepCall) and call.awaits and child.source is not Source.SHARED:
                self.abandoned.append(child.id)
            elif child.id not in self.awaited and not any(it.open for it in child.calls):
                self.polled.pop(child.id, None)

    def _forget(self, operation_id: str) -> None:
        """Drop a step that was abandoned before it was admitted."""
        self.children.pop(operation_id, None)
        self.awaited.discard(operation_id)
        for path, call in list(self.keyed.items()):
            if call.child and call.child.id == operation_id:
                del self.keyed[path]


def describe(entry: Recorded) -> str:
    """Say what a recorded call did."""
    if isinstance(entry, history.Step):
        return f'{"run" if entry.awaits else "defer"} "{entry.type}" (step {entry.id})'
    if isinstance(entry, history.Result):
        return f"wait for the result of {entry.id}"
    return str(WaitCall(entry.signal, None))


def _admitted(child: Child, source: Source) -> Taken:
    return Taken(child.id, Verdict.REPLAYED if source is Source.SHARED else None)


def _causes(error: BaseException | None) -> Iterator[str]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, Rejected | Failed | Cancelled):
            yield error.operation_id
        error = error.__cause__ or error.__context__
