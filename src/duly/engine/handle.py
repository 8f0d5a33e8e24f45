"""The handle: follows and steers one operation."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from duly.engine.commands import failures, read
from duly.engine.commands.access import UNBOUNDED, Access
from duly.engine.commands.admit import Admitted, key_conflict
from duly.engine.commands.cancel import cancel
from duly.engine.commands.replay import replay
from duly.engine.commands.reschedule import reschedule
from duly.engine.commands.signal import signal
from duly.engine.commands.status import Inspection, Status, Summary
from duly.engine.runtime.runtime import Runtime
from duly.engine.support.current import acting_caller
from duly.engine.support.sync import twin
from duly.engine.workflow import calls
from duly.engine.workflow.branches import driving
from duly.model.caller import LOCAL, Caller
from duly.model.errors import Duplicate
from duly.model.journal import Record
from duly.model.time import Duration, due_time
from duly.store.port import Admission, Verdict

O_co = TypeVar("O_co", covariant=True)


class Handle(Generic[O_co]):
    """An operation's ID, with methods. It holds no connection, and works on any loop or thread.

    `replayed` says that an earlier request made the operation.
    """

    __slots__ = ("_runtime", "id", "replayed")

    def __init__(self, runtime: Runtime, operation_id: str, replayed: bool = False) -> None:
        self._runtime = runtime
        self.id = operation_id
        self.replayed = replayed

    async def result(self, timeout: Duration | None = None) -> O_co:
        """Wait for the outcome. A timeout ends the wait, not the operation.

        Raises `Rejected`, `Failed` (for a dead letter too), `Cancelled` or `TimeoutError`.
        """
        outcome: O_co
        if driving():
            outcome = await calls.result(self.id, timeout)
        else:
            outcome = await read.result(self._runtime, self.id, timeout)
        return outcome

    async def status(self, wait: Duration = 0) -> Status[O_co]:
        """Return where the operation stands, having waited up to `wait` for it to end."""
        return await read.status(self._runtime, self.id, wait)

    async def value(self, *, caller: Caller | str | None = None) -> Any:
        """Return the stored value, whole. Any caller but `local` reaches only its own operations."""
        asker = acting_caller(caller)
        access = UNBOUNDED if asker.owner == LOCAL.owner else Access(asker, owner=asker.owner)
        return await read.value(self._runtime, self.id, access)

    async def cancel(self, *, force: bool = False, caller: Caller | str | None = None) -> bool:
        """Cancel it, and say whether that is stored: false only if it has ended in another way.

        A waiting operation never runs, and a running one is interrupted. One whose `def` handler
        has yet to return stays `running` until then, and its result is discarded. A workflow
        cancels the steps that it waits for and runs its undos; with `force` it ends without undos.
        """
        return (await cancel(self._runtime, self.id, Access(acting_caller(caller)), force)).stored

    async def signal(
        self,
        value: BaseModel,
        *,
        key: str | None = None,
        caller: Caller | str | None = None,
        connection: object = None,
    ) -> bool:
        """Send a workflow one of its signals, and say whether it is new and no repeat under `key`.

        With `connection`, it exists only if you commit. Raises `WrongState` after the workflow's end.
        """
        access = Access(acting_caller(caller))
        return await signal(self._runtime, self.id, access, value, key=key, connection=connection)

    async def reschedule(
        self,
        delay: Duration | None = None,
        at: datetime | None = None,
        *,
        caller: Caller | str | None = None,
    ) -> None:
        """Make it due after `delay`, at `at`, or now. Raises `WrongState` unless it waits."""
        access = Access(acting_caller(caller))
        await reschedule(self._runtime, self.id, access, *due_time(delay, at))

    async def replay(
        self, *, again: bool = False, caller: Caller | str | None = None
    ) -> "Handle[O_co]":
        """Run a dead letter again, as a new operation that it caused. A repeat returns that one.

        A workflow may have failed instead, and keeps its finished steps that were not undone.
        With `again`, it may have ended in any way, and each call makes one with an origin of its own.
        """
        made = await replay(self._runtime, self.id, Access(acting_caller(caller)), again=again)
        return Handle(self._runtime, made.id, made.verdict is not None)

    async def dismiss(self, reason: str, *, caller: Caller | str | None = None) -> bool:
        """Say that a dead letter, or one that failed, needs no more attention. It is kept as it is.

        The audit log gets `caller` and `reason`. Returns `False` if it was dismissed or replayed before.
        """
        return await failures.dismiss(self._runtime, self.id, Access(acting_caller(caller)), reason)

    async def journal(self, *, caller: Caller | str | None = None) -> list[Record]:
        """Return its canonical records in order. That takes the role auditor, and is recorded."""
        return await read.journal(self._runtime, self.id, Access.overseeing(acting_caller(caller)))

    async def inspect(self) -> Inspection:
        """Return its summary, its journal, and its value and outcome as they are safe to show.

        A workflow's has its `timeline`.
        """
        return await read.inspect(self._runtime, self.id)

    async def steps(self) -> list[Summary]:
        """Return a workflow's steps so far, undos included, in the order that they began."""
        return await read.steps(self._runtime, self.id)

    result_sync = twin(result)
    status_sync = twin(status)
    value_sync = twin(value)
    signal_sync = twin(signal)
    cancel_sync = twin(cancel)
    reschedule_sync = twin(reschedule)
    replay_sync = twin(replay)
    dismiss_sync = twin(dismiss)
    journal_sync = twin(journal)
    inspect_sync = twin(inspect)
    steps_sync = twin(steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<duly.Handle {self.id}>"


def handle_for(runtime: Runtime, name: str, admitted: Admitted | calls.Taken) -> Handle[Any]:
    """Return the handle that answers a request, or raise why it was refused."""
    if type(admitted) is Admission or admitted.verdict is None:  # the first test is the cheaper
        return Handle(runtime, admitted.id)
    if admitted.verdict is Verdict.CONFLICT:
        raise key_conflict(name)
    if admitted.verdict is Verdict.DUPLICATE:
        raise Duplicate(
            f"operation {admitted.id} has this reference and has not ended; "
            "wait for it, move it or cancel it",
            Handle(runtime, admitted.id),
        )
    return Handle(runtime, admitted.id, replayed=True)


class Replays(list[Handle[Any]]):
    """The replays that `App.replay_all` made, in order.

    `left_out` maps the ID of each dead letter that it left out to that of a later operation with
    the same `serial_by` key, or to `None` if later operations have been purged.
    """

    def __init__(self, made: list[Handle[Any]], left_out: dict[str, str | None]) -> None:
        super().__init__(made)
        self.left_out = left_out
