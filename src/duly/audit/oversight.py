"""Operators and auditors at work: each is kept to its tenant, and what they do is recorded."""

import contextlib
from collections.abc import Sequence
from typing import Any

from duly.engine import repair
from duly.engine.app import App
from duly.engine.handle import Handle
from duly.model.caller import Caller
from duly.model.errors import NotFound
from duly.model.states import State
from duly.store.records import AuditEntry

# A tenant's page is sifted from at most this many entries, so that no request reads the whole log.
_SIFTED = 5000


async def find(app: App, caller: Caller, operation_id: str) -> Handle[Any]:
    """Return an operation's handle. Another tenant's is refused just as an unknown one is."""
    with contextlib.suppress(NotFound):
        handle = app.handle(operation_id)
        if await _visible(app, caller, [handle.id]):
            return handle
    raise NotFound("there is no operation with this ID; take one from /api/v1/operations")


async def cancel(app: App, caller: Caller, handle: Handle[Any]) -> State:
    """Cancel an operation, and return its state."""
    session = await app.session()
    state = await repair.cancel(session, handle.id, caller)
    if state is State.CANCELLED:
        await session.store.audit([AuditEntry("operation.cancelled", caller.id, handle.id)])
    return state


async def replay(app: App, caller: Caller, letter: Handle[Any]) -> Handle[Any]:
    """Replay a dead letter. A repeat is recorded too, as the first may have died before its entry."""
    made = await letter.replay()
    await (await app.session()).store.audit([_replayed(caller, letter.id, made.id)])
    return made


async def replay_all(app: App, caller: Caller, name: str) -> list[Handle[Any]]:
    """Replay the dead letters of a type, whatever their tenant."""
    made, store = await app.replay_all(name), (await app.session()).store
    for at in range(0, len(made), 100):
        replays = await store.read([handle.id for handle in made[at : at + 100]])
        await store.audit([_replayed(caller, r.causation_id, r.id) for r in replays.values()])
    return made


async def replay_each(app: App, caller: Caller, ids: Sequence[str]) -> int:
    """Replay dead letters that the caller oversees, in order, and return how many had no replay."""
    session, count = await app.session(), 0
    for at in range(0, len(ids), 100):
        found = await session.store.read(ids[at : at + 100])
        letters = [found[key] for key in ids[at : at + 100] if key in found]
        made = await repair.replay(session, letters) if letters else []
        pairs = zip(letters, made, strict=True)
        await session.store.audit([_replayed(caller, old.id, new) for old, (new, _) in pairs])
        count += sum(not earlier for _, earlier in made)
    return count


async def log(
    app: App, caller: Caller, after: str | None, limit: int, operation_id: str | None
) -> tuple[list[AuditEntry], str | None]:
    """Return a page of the audit log, and the `after` of the next page if there may be one."""
    caller.require("auditor")
    size = limit + 1 if caller.tenant is None else max(limit + 1, _SIFTED)
    entries = shown = await (await app.session()).store.audit_log(after, size, operation_id)
    if caller.tenant is not None:
        own = await _visible(app, caller, [e.operation_id for e in entries if e.operation_id])
        shown = [e for e in entries if e.operation_id in own or _tenant_of(e) == caller.tenant]
    if len(shown) > limit:
        return shown[:limit], shown[limit - 1].id
    return shown, entries[-1].id if len(entries) == size else None


async def _visible(app: App, caller: Caller, ids: Sequence[str]) -> set[str]:
    """Those of the operations, purged or not, that are within the caller's tenant if it has one."""
    found = await repair.known((await app.session()).store, ids)
    return {key for key, it in found.items() if caller.oversees(it.owner)}


def _tenant_of(entry: AuditEntry) -> str | None:
    return entry.data.get("tenant") if entry.action.startswith("token.") else None


def _replayed(caller: Caller, letter_id: str | None, replay_id: str) -> AuditEntry:
    return AuditEntry("operation.replayed", caller.id, letter_id, {"replay_id": replay_id})
