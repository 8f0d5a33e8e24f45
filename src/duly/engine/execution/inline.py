"""Runs an operation within its request. It is journaled and holds a lease like any other."""

import asyncio
import contextlib
import contextvars
import time
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from duly.engine.commands import joining, read
from duly.engine.commands.admit import admit, authorize, key_conflict, make_key, new_admission
from duly.engine.declare.spec import OperationSpec
from duly.engine.execution.attempt import Attempt, Owner
from duly.engine.execution.isolation.pool import ChildPool
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.engine.support import moves
from duly.model.caller import Caller
from duly.model.errors import InProgress, Misuse, NotFound, StoreError, StoreUnavailable, ended
from duly.model.states import State
from duly.model.time import SECOND
from duly.store.port import Admission, Claim, Settlement, Verdict

O = TypeVar("O")  # noqa: E741


@dataclass(frozen=True, slots=True)
class Execution(Generic[O]):
    """An inline operation's ID and outcome. `replayed` says that an earlier request made them."""

    id: str
    outcome: O
    replayed: bool = False


class _InlineOwner(Owner):
    """Owns the one attempt of an inline operation, which holds no slot."""

    def __init__(self, runtime: Runtime, session: Session, resources: Any, keyed: bool) -> None:
        super().__init__(runtime, session, resources)
        self.keyed = keyed
        self.settled: asyncio.Future[Settlement | None] = session.loop.create_future()

    def ended(self, attempt: Attempt, applied: Settlement | None) -> None:
        if not self.settled.done():
            self.settled.set_result(applied)


async def execute(
    runtime: Runtime, spec: OperationSpec, caller: Caller, value: object, given_key: str | None
) -> Execution[Any]:
    """Admit a value as running, run its handler, and return once the ending is stored."""
    if spec.signals is not None:
        return await _wait_for_workflow(runtime, spec, caller, value, given_key)
    value = spec.values.coerce(value)
    text = spec.values.encode(value)
    if spec.authorizer:
        await authorize(spec, caller, [value], [text])
    session, key = await runtime.session(), None
    if given_key is not None:
        key = make_key(runtime, spec, caller, given_key, value, session.store.hash_key)
    if spec.waits_its_turn:
        raise Misuse(
            f'"{spec.name}" cannot run inline, since it must wait its turn under serial_by '
            "or limit; defer it, and wait for the handle's result"
        )
    await joining.refuse_other_writer(session, "run inline operations")
    request = _InlineOwner(runtime, session, await runtime.resources(session), key is not None)
    if spec.isolate:
        request.pool = ChildPool.for_inline(runtime, session)
    lease = round(session.lease * SECOND)
    admission = new_admission(
        spec, text, caller, session.store.hash_key, lease, inline=True, key=key
    )
    work = _run(spec, request, admission, caller)
    if key is None:
        return await work
    # A caller who gives up will ask again, and is owed this answer rather than a cancellation.
    task = session.spawn(work, contextvars.copy_context())
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # it is journaled
    return await asyncio.shield(task)


async def _wait_for_workflow(
    runtime: Runtime, spec: OperationSpec, caller: Caller, value: object, key: str | None
) -> Execution[Any]:
    made = await admit(runtime, spec, caller, (value, 0, None, key, None, None, None, ()))
    if made.verdict is Verdict.CONFLICT:
        raise key_conflict(spec.name)
    return Execution(made.id, await read.result(runtime, made.id, None), made.verdict is not None)


async def _run(
    spec: OperationSpec, request: _InlineOwner, admission: Admission, caller: Caller
) -> Execution[Any]:
    session, claim, asked_at = request.session, _first_claim(admission), time.monotonic()
    if spec.ephemeral:
        admission = admission._replace(value=None, value_view=None)
    admitted = session.admissions.submit([admission], len(admission.value or ""))
    try:
        [refusal] = await asyncio.shield(admitted)
    except asyncio.CancelledError:
        cancel = moves.cancelled(claim, caller.id)
        session.spawn(_withdraw(session, admitted, claim.type, cancel))
        raise
    if refusal is not None:
        if refusal.verdict is Verdict.CONFLICT:
            raise key_conflict(spec.name)
        return Execution(refusal.id, await _first_answer(request.runtime, refusal.id), True)
    attempt = Attempt(request, spec, claim, asked_at)
    attempt.start()
    try:
        settlement = await request.settled
    except asyncio.CancelledError:
        attempt.interrupt(moves.cancelled(claim, caller.id))
        raise
    if settlement is not None:
        state, error = settlement.state, settlement.error
    else:  # someone else ended it, or the store is away
        stored = (await session.store.read([claim.id]))[claim.id]
        state, error = stored.state, stored.error
    if state is State.COMPLETED:
        return Execution(claim.id, attempt.outcome)
    if state is State.RUNNING:
        raise StoreUnavailable(
            f"operation {claim.id} ran, but the store was unreachable for a whole lease; "
            "it will be recorded as lost"
        )
    raise ended(claim.id, state, moves.load_error(error))


async def _withdraw(
    session: Session, admitted: "asyncio.Future[Any]", name: str, cancel: Settlement
) -> None:
    with contextlib.suppress(StoreError):  # its lease will run out instead
        await admitted
        await session.move(name, cancel)


def _first_claim(a: Admission) -> Claim:
    return Claim(
        a.id, a.type, a.priority, fence=1, sequence=2, attempt=1, failures=0, losses=0,
        inline=True, lost=False, late=0, owner=a.owner, roles=a.roles, correlation_id=a.correlation_id,
        causation_id=a.causation_id, value=a.value, value_view=a.value_view, trace=a.trace,
        options=a.options,
    )  # fmt: skip


async def _first_answer(runtime: Runtime, first_id: str) -> Any:
    """Return the outcome that the first request got, or raise what it got instead."""
    try:
        stored = await read.find(runtime, first_id)
    except NotFound:  # the key shows that it existed, also when its tombstone has gone
        raise read.purged(first_id, "everything") from None
    if stored.inline and stored.due is not None and stored.due <= stored.now:
        # Its process has died, and there may be no worker to say so.
        await (await runtime.session()).move(stored.type, moves.lost_inline(stored))
        stored = await read.find(runtime, first_id)
    if not stored.state.terminal:
        raise InProgress(first_id)
    if stored.state is State.COMPLETED:
        return await read.result(runtime, first_id, 0)
    ending = ended(first_id, stored.state, moves.load_error(stored.error))
    ending.replayed = True
    raise ending
