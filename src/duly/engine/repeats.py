"""Requests that are made again: their keys, and the first answer that they get."""

from typing import TYPE_CHECKING, Any

from duly.engine import repair, settle
from duly.engine.handle import Handle
from duly.engine.session import Session
from duly.model.caller import Caller
from duly.model.errors import Duplicate, InProgress, KeyConflict, Misuse, ended
from duly.model.keys import fingerprint, key_digest
from duly.model.states import State
from duly.model.time import SECOND, to_seconds
from duly.store.port import Key, Refusal, Verdict

if TYPE_CHECKING:
    from duly.engine.operation import Operation


def make_key(
    operation: "Operation[Any, Any]", caller: Caller, key: str, value: Any, hash_key: bytes
) -> Key:
    """Return what is stored for an idempotency key."""
    if operation.ephemeral:
        raise Misuse(
            f'"{operation.name}" is ephemeral and keeps no answer to repeat; ask without a key'
        )
    ttl = round(to_seconds(operation.app.retention.idempotency, "idempotency") * SECOND)
    return Key(key_digest(operation.name, caller, key), fingerprint(value, hash_key), ttl)


def first_request(operation: "Operation[Any, Any]", refusal: Refusal) -> Handle[Any]:
    """Return the handle of the request that this one repeats, or raise why it is no repeat."""
    if refusal.verdict is Verdict.CONFLICT:
        raise KeyConflict(
            f'this idempotency key was used for "{operation.name}" with another value; '
            "send the same value to repeat that request, or use a new key"
        )
    if refusal.verdict is Verdict.DUPLICATE:
        raise Duplicate(
            f"operation {refusal.id} has this reference and has not ended; "
            "wait for it, move it or cancel it",
            Handle(operation.app, refusal.id),
        )
    return Handle(operation.app, refusal.id, replayed=True)


async def first_answer(
    operation: "Operation[Any, Any]", session: Session, first: Handle[Any]
) -> Any:
    """Return the outcome that the first request got, or raise what it got instead."""
    stored = await repair.read(session, first.id)
    if stored.inline and stored.due is not None and stored.due <= stored.now:
        # Its process has died, and there may be no worker to say so.
        await session.move(stored.type, settle.lost_inline(stored))
        stored = await repair.read(session, first.id)
    if not stored.state.terminal:
        raise InProgress(first.id)
    if stored.state is State.COMPLETED:
        return await first.result(timeout=0)
    ending = ended(first.id, stored.state, settle.load_error(stored.error))
    ending.replayed = True
    raise ending
