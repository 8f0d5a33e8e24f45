"""Sends a signal to a workflow."""

import contextlib
from collections.abc import Callable
from typing import Any

from duly.engine.commands import joining
from duly.engine.commands.access import UNBOUNDED, Access
from duly.engine.commands.read import find
from duly.engine.declare.handler import ask
from duly.engine.declare.signals import SignalSpec, signal_for, signal_named
from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.runtime import Runtime
from duly.engine.support.sync import calling_thread
from duly.model.caller import ANONYMOUS, dump_roles, load_caller
from duly.model.errors import DulyError, Forbidden, KeyConflict, Misuse, WrongState
from duly.model.failure import describe
from duly.model.ids import new_id
from duly.model.keys import fingerprint, key_digest
from duly.model.options import Options
from duly.model.retry import Reject
from duly.store.drivers import link_to
from duly.store.inbox import MAX_WAITING, SignalFate, StoredSignal
from duly.store.port import Hint, Stored


class InboxFull(DulyError):
    """A workflow has as many signals waiting as it may."""

    code = "signal.too_many"


async def signal(
    runtime: Runtime,
    operation_id: str,
    access: Access,
    value: object,
    *,
    name: str | None = None,
    key: str | None = None,
    connection: object = None,
    parse: bool = False,
) -> bool:
    """Store a signal, and say whether it is new rather than a repeat under its key.

    Without a `name`, the value's type tells which signal it is. With `parse`, the value is JSON.
    """
    session, way, stored = await runtime.session(), None, None
    if connection is not None:
        way = session.host("connection="), await link_to(connection, calling_thread())
        stored = (await way[0].read(way[1], [operation_id])).get(operation_id)
    tenant = None if access.owner is access.tenant is None else access.caller.tenant
    wider = Access(access.caller, tenant=tenant, not_found=access.not_found)
    stored = stored or await find(runtime, operation_id, wider)
    declared = _declared(runtime, stored, access, name, value)
    codec, hash_key, sender = declared.values, session.store.hash_key, access.caller
    if parse and isinstance(value, str | bytes):
        value = codec.parse(value, only_fields=True)
    text = codec.encode(checked := codec.coerce(value))
    if declared.authorize:
        await _authorize(declared, declared.authorize, stored, access, checked, text)
    new = StoredSignal(
        stored.id,
        signal_id := new_id(),
        declared.name,
        signal_id if key is None else key_digest(stored.type, sender, key),
        f"{declared.name} {fingerprint(checked, hash_key)}",
        sender.owner,
        dump_roles(frozenset(sender.roles)),
        text,
        codec.projection.view(text, hash_key),
    )
    own = sender.owner == stored.owner  # whose signals are the workflow's ordinary input
    entries = [] if own else access.entries("signalled", stored, signal=declared.name)
    async with contextlib.nullcontext(way) if way else joining.joined(session) as joined:
        [sent] = await (joined[0].send(joined[1], [new]) if joined else session.store.send([new]))
        if sent is SignalFate.STORED and entries:
            await (joined[0].audit(joined[1], entries) if joined else session.store.audit(entries))
    if sent is SignalFate.STORED:
        (session.hint_later if joined else session.hint)(Hint.DUE)
    elif sent is not SignalFate.REPLAYED:
        raise await _refusal(runtime, stored.id, sent)
    return sent is SignalFate.STORED


def _declared(
    runtime: Runtime, stored: Stored, access: Access, name: str | None, value: object
) -> SignalSpec:
    """Beyond the caller's own reach, only a signal with a rule of its own is known to exist."""
    try:
        spec = _workflow(runtime, stored)
        declared = signal_for(spec, type(value)) if name is None else signal_named(spec, name)
    except DulyError:
        if access.reaches(stored):
            raise
    else:
        if declared.authorize or access.reaches(stored):
            return declared
    raise access.missing(stored.id)


def _workflow(runtime: Runtime, stored: Stored) -> OperationSpec:
    if not Options.load(stored.options).workflow:
        raise Misuse(
            f'operation {stored.id} is a "{stored.type}", and only a workflow takes signals'
        )
    if (spec := runtime.specs.get(stored.type)) is None:
        raise Misuse(
            f'a signal is checked against the code of "{stored.type}", which this process lacks; '
            "send it from the app that declares that (--app, on the command line)"
        )
    return spec


async def _authorize(
    declared: SignalSpec,
    hook: Callable[..., Any],
    to: Stored,
    access: Access,
    value: Any,
    text: str,
) -> None:
    sender = access.caller
    try:
        allowed = await ask(hook, [(sender, load_caller(to.owner, to.roles), value)])
        why = f'this caller may not send the signal "{declared.name}" to this workflow'
    except Exception as error:
        found = describe(error, declared.values.secrets(text, None))
        if not isinstance(error, Reject):
            raise DulyError(f'authorize of "{declared.name}" raised {found.message}') from None
        allowed, why = False, found.message or found.code
    if not allowed:
        anonymous = sender.owner == ANONYMOUS.owner
        raise Forbidden(why, anonymous) if access.reaches(to) else access.missing(to.id)


async def _refusal(runtime: Runtime, operation_id: str, sent: SignalFate) -> DulyError:
    if sent is SignalFate.CONFLICT:
        return KeyConflict(
            "this key was used for another signal to this workflow; "
            "send the same one to repeat that request, or use a new key"
        )
    if sent is SignalFate.FULL:
        return InboxFull(
            f"workflow {operation_id} has {MAX_WAITING:,} signals that it has not received; "
            "send this one again once it has caught up"
        )
    state = (await find(runtime, operation_id, UNBOUNDED)).state
    return WrongState(f"workflow {operation_id} is {state}, so it takes no more signals", state)
