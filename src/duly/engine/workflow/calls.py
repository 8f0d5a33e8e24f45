"""What a workflow's code can wait for, and how many ends of steps it takes before it can go on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from duly.engine.commands.admit import Request, encode_all
from duly.engine.declare.spec import OperationSpec
from duly.engine.workflow.branches import Branch, BranchWait, Join
from duly.model.caller import Caller
from duly.model.errors import InvalidValue, Misuse
from duly.model.history import Source
from duly.model.time import Duration, due_time
from duly.store.port import Verdict


class Ending(NamedTuple):
    """How an operation ended, as stored. With no `state`, there is no such operation."""

    state: str | None
    error: str | None
    outcome: str | None
    type: str | None = None


class Taken(NamedTuple):
    """The operation that a step is, or with a `verdict`, the one that it gave way to."""

    id: str
    verdict: Verdict | None


class Child:
    """An operation whose end the workflow may wait for. Only that of its `own` comes by the inbox."""

    __slots__ = ("calls", "ending", "id", "source", "type")

    def __init__(self, operation_id: str, name: str | None, source: Source) -> None:
        self.id, self.type, self.source = operation_id, name, source
        self.ending: Ending | None = None
        self.calls: list[BranchWait] = []

    @property
    def own(self) -> bool:
        """Whether this run admitted it."""
        return self.source is Source.NEW


class ChildCall(BranchWait):
    """A call that may come to wait for the end of its `child`."""

    __slots__ = ("child",)
    child: Child | None


class StepCall(ChildCall):
    """`defer`, or `run` if it `awaits`. It is answered with a `Taken` and the outcome, if any."""

    __slots__ = ("awaits", "caller", "request", "spec", "text", "value")

    def __init__(
        self,
        spec: OperationSpec,
        caller: Caller | str | None,
        request: Request,
        encoded: tuple[Any, str],
        awaits: bool,
    ) -> None:
        self.spec, self.caller, self.request, self.awaits = spec, caller, request, awaits
        self.value, self.text = encoded
        self.child = None

    def repeats(self, stored: str | None) -> bool:
        """Whether a stored value is what this call asks for, apart from fields that it leaves unset."""
        if stored is None or stored == self.text:
            return True
        try:
            return _alike(self.value, self.spec.values.decode(stored))
        except InvalidValue:
            return False

    def __str__(self) -> str:
        return f'{"run" if self.awaits else "defer"} "{self.spec.name}"'


class ResultCall(ChildCall):
    """A handle's `result`."""

    __slots__ = ("id",)

    def __init__(self, operation_id: str) -> None:
        self.id, self.child = operation_id, None

    def __str__(self) -> str:
        return "wait for a handle's result"


class WaitCall(BranchWait):
    """`receive` or `sleep`. It ends after `delay` or at `until`, in microseconds, if it has one."""

    __slots__ = ("delay", "signal", "until")

    def __init__(self, signal: str | None, delay: int | None, until: int | None = None) -> None:
        self.signal, self.delay, self.until = signal, delay, until

    def __str__(self) -> str:
        return f'receive "{self.signal}"' if self.signal else "sleep"


class QuietCall(BranchWait):
    """Waits until every step that the workflow was waiting for has ended."""

    __slots__ = ()


def step(
    spec: OperationSpec, caller: Caller | str | None, request: Request, connection: object = None
) -> StepCall:
    """The call for a `defer`."""
    return _checked(spec, caller, request, connection, awaits=False)


def awaited_step(spec: OperationSpec, caller: Caller | str | None, request: Request) -> StepCall:
    """The call for a `run`."""
    return _checked(spec, caller, request, None, awaits=True)


async def steps(
    spec: OperationSpec,
    caller: Caller | str | None,
    requests: Sequence[Request],
    connection: object,
) -> list[Taken]:
    """`defer_many`. If any value is invalid, no step begins."""
    _check(spec, connection)
    encoded = zip(*encode_all(spec, requests), strict=True)
    calls = [StepCall(spec, caller, *pair, False) for pair in zip(requests, encoded, strict=True)]
    return [taken for taken, _ in await Join(lambda call: call, calls)]


async def result(operation_id: str, timeout: Duration | None) -> Any:
    """A handle's `result`."""
    if timeout is None:
        return await ResultCall(operation_id)

    async def too_late() -> None:
        await WaitCall(None, due_time(timeout, None, ("timeout", ""))[0])
        raise TimeoutError(f"operation {operation_id} has not ended in time")

    return await Join(lambda it: it, [ResultCall(operation_id), too_late()], race=True)


def _checked(
    spec: OperationSpec, by: Caller | str | None, it: Request, connection: object, awaits: bool
) -> StepCall:
    _check(spec, connection)
    value = spec.values.coerce(it[0])
    return StepCall(spec, by, it, (value, spec.values.encode(value)), awaits)


def _check(spec: OperationSpec, connection: object) -> None:
    if spec.ephemeral:
        raise Misuse(f'"{spec.name}" is ephemeral, so it cannot be a step; run it inside a step')
    if connection is not None:
        raise Misuse("a step commits with its workflow, so it takes no connection=; leave that out")


def _alike(asked: Any, stored: Any) -> bool:
    if isinstance(asked, BaseModel) and type(stored) is type(asked):
        return all(
            _alike(getattr(asked, n), getattr(stored, n, None)) for n in asked.model_fields_set
        )
    if isinstance(asked, list | tuple) and isinstance(stored, list | tuple):
        return len(asked) == len(stored) and all(map(_alike, asked, stored))
    if isinstance(asked, dict) and isinstance(stored, dict):
        return asked.keys() == stored.keys() and all(_alike(v, stored[k]) for k, v in asked.items())
    return bool(asked == stored)


def ends_needed(branch: Branch) -> int:
    """How many of its own steps must end, at least, before any code can run; 0 if none would help."""
    call = branch.call
    if not isinstance(call, Join):
        return int(_own_child(call) is not None)
    whole = not call.race and len(call.results) == len(call.items)
    last_calls: set[str] = set()  # no code follows these before the whole join has ended
    least = 0
    for each in call.active.values():
        if whole and each.plain and (child := _own_child(each.call)):
            last_calls.add(child.id)
        elif (needed := ends_needed(each)) == 1:
            return 1
        elif needed:
            least = min(least or needed, needed)
    return min(filter(None, (least, len(last_calls))), default=0)


def _own_child(call: BranchWait | None) -> Child | None:
    return call.child if isinstance(call, ChildCall) and call.child and call.child.own else None
