"""Admission: checks values, and stores new operations before anyone is told that they exist."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from duly.engine.commands import joining
from duly.engine.commands.key_conflicts import reconciled
from duly.engine.commands.keys import gated, lane_of
from duly.engine.commands.tagging import tagged
from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.engine.support import traces
from duly.engine.support.batcher import MAX_BYTES, MAX_ITEMS
from duly.engine.support.current import current_attempt
from duly.engine.support.sync import background_loop, calling_thread, to_loop
from duly.model.caller import Caller, dump_roles
from duly.model.errors import DulyError, Forbidden, InvalidValue, KeyConflict, Misuse, Violation
from duly.model.failure import describe, wordless
from duly.model.ids import new_id
from duly.model.keys import fingerprint, key_digest, reference_digest
from duly.model.options import Terms
from duly.model.retry import Reject
from duly.model.tags import Tags
from duly.model.time import SECOND, Expiry, to_seconds
from duly.model.violations import MAX_VIOLATIONS
from duly.store.drivers import Host, Link, link_to
from duly.store.port import Admission, Key, Refusal

# A value, its delay and its due time in microseconds, its key, its reference, a priority and
# an expiry in place of its type's, and its tags. As named tuples, this and the next would cost a
# bulk enqueue a tenth of its rate.
Request: TypeAlias = tuple[
    Any, int, int | None, str | Key | None, str | None, int | None, Expiry | None, Tags
]
# What answers a request. Its `id` is that of the operation that it made, or gave way to.
Admitted: TypeAlias = Admission | Refusal
EPHEMERAL = '"{}" is ephemeral, so its value cannot be stored; run it inline'


async def admit(
    runtime: Runtime,
    spec: OperationSpec,
    caller: Caller,
    request: Request,
    connection: object = None,
) -> Admitted:
    """Check, authorize and store one request. For many, `prepare_all` and then `store_all`.

    It may begin on a caller's own thread, with no loop, and end there if the store allows.
    """
    if spec.ephemeral:
        raise Misuse(EPHEMERAL.format(spec.name))
    value = spec.values.coerce(request[0])
    text = spec.values.encode(value)
    if spec.authorizer:
        await to_loop()
        await authorize(spec, caller, [value], [text])
    loop = asyncio._get_running_loop()
    if (session := runtime.session_on(loop or background_loop())) is None:
        await to_loop()
        session = await runtime.session()
        loop = session.loop
    admission = prepare(runtime, spec, caller, session.store.hash_key, request, value, text)
    if (
        connection is not None
        or session.framework
        or joining.current_transaction()
        or traces.has_sdk()
    ):
        await to_loop()
        answers = await store_all(session, (admission,), connection)
        return (await reconciled(session, spec, [admission], answers))[0]
    refusals = None
    if loop is None:
        if (refusals := session.admit_here(admission)) == [None]:
            return admission
        await to_loop()
    [refusal] = refusals or await session.admissions.submit((admission,), len(text))
    return (await reconciled(session, spec, [admission], [refusal]))[0] if refusal else admission


async def prepare_all(
    runtime: Runtime, spec: OperationSpec, caller: Caller, requests: Sequence[Request]
) -> list[Admission]:
    """Check and authorize requests. If any is invalid or forbidden, it raises, and none is stored."""
    if spec.ephemeral:
        raise Misuse(EPHEMERAL.format(spec.name))
    values, texts = encode_all(spec, requests)
    if spec.authorizer:
        await authorize(spec, caller, values, texts)
    hash_key = (await runtime.store()).hash_key
    return [
        prepare(runtime, spec, caller, hash_key, request, value, text)
        for request, value, text in zip(requests, values, texts, strict=True)
    ]


async def store_all(
    session: Session, admissions: Sequence[Admission], connection: object = None
) -> list[Admitted]:
    """Store admissions in order: over `connection`, or else in the running handler's transaction.

    With neither, they share commits with whoever else is admitting.
    """
    if admissions and traces.has_sdk():
        return await traces.send(admissions, lambda traced: _store(session, traced, connection))
    return await _store(session, admissions, connection)


async def _store(
    session: Session, admissions: Sequence[Admission], connection: object
) -> list[Admitted]:
    if connection is not None:
        host = session.host("connection=")
        link = await link_to(connection, calling_thread())
        return await _admit_over(session, admissions, host, link)
    async with joining.joined(session) as way:
        if way is not None:
            return await _admit_over(session, admissions, *way)
    refusals: list[Refusal | None] = []
    for chunk, size in _chunks(admissions):
        refusals += await session.admissions.submit(chunk, size)
    return [refusal or each for each, refusal in zip(admissions, refusals, strict=True)]


async def authorize(
    spec: OperationSpec, caller: Caller, values: list[Any], texts: list[str]
) -> None:
    """Ask the type's hook. Nothing is stored yet, so what it raises goes to the caller, scrubbed."""
    assert spec.authorizer is not None
    try:
        await spec.authorizer.check(caller, values)
    except Forbidden:
        raise
    except Exception as error:
        secrets = [secret for text in texts for secret in spec.values.secrets(text, None)]
        found = describe(wordless(error) if spec.ephemeral else error, secrets)
        if isinstance(error, Reject):
            raise Forbidden(found.message or found.code, error.kind == "unauthenticated") from None
        raise DulyError(f'authorize of "{spec.name}" raised {found.message}') from None


def make_key(
    runtime: Runtime, spec: OperationSpec, caller: Caller, key: str, value: Any, hash_key: bytes
) -> Key:
    """Return what is stored for an idempotency key."""
    if spec.ephemeral:
        raise Misuse(f'"{spec.name}" is ephemeral and keeps no answer to repeat; ask without a key')
    return key_for(runtime, spec.name, caller, key, fingerprint(value, hash_key))


def key_for(runtime: Runtime, name: str, caller: Caller, key: object, of_value: str) -> Key:
    """As `make_key`, for a type's name and a value's fingerprint."""
    ttl = round(to_seconds(runtime.retention.idempotency, "idempotency") * SECOND)
    return Key(key_digest(name, caller, key), of_value, ttl)


def key_conflict(name: str) -> KeyConflict:
    """The error for a key that was used with another value."""
    return KeyConflict(
        f'this idempotency key was used for "{name}" with another value; '
        "send the same value to repeat that request, or use a new key"
    )


def new_admission(
    spec: OperationSpec,
    text: str,
    caller: Caller,
    hash_key: bytes,
    delay: int = 0,
    at: int | None = None,
    inline: bool = False,
    reference: str | None = None,
    key: Key | None = None,
    priority: int | None = None,
    expiry: Expiry | None = None,
    tags: Tags = (),
    value: object = None,
) -> Admission:
    """Describe a new operation for an encoded value. Inside a handler, it joins that chain."""
    correlation_id = causation_id = None
    if parent := current_attempt.get():
        causation_id = parent.claim.id
        correlation_id = parent.claim.correlation_id or causation_id
    terms, projection = spec.terms, spec.values.projection
    view = projection.view(text, hash_key) if projection.needed else None
    if expiry is not None or spec.gated or spec.tags or tags:
        options = spec.options if expiry is None else spec.options.expiring(expiry)
        if spec.gated and not inline:
            options = gated(spec, options, text, view, caller, hash_key)
        if spec.tags or tags:
            options = tagged(spec, options, text, view, tags, value)
        terms = options.terms()
    if inline:  # which starts at once, and whose due time is its lease
        terms = Terms(terms.options, tags=terms.tags)
    fields = (
        new_id(),
        spec.name,
        spec.queue,
        spec.priority if priority is None else priority,
        caller.owner,
        dump_roles(frozenset(caller.roles)),
        text,
        view,
        delay,
        at,
        correlation_id,
        causation_id,
        inline,
        spec.serial_by and lane_of(spec, spec.serial_by, text, hash_key),
        reference,
        key,
        traces.current(),
        None,
    )
    return tuple.__new__(Admission, fields + terms)  # a third of the cost of `Admission(...)`


def prepare(
    runtime: Runtime,
    spec: OperationSpec,
    by: Caller,
    hash_key: bytes,
    it: Request,
    value: Any,
    text: str,
) -> Admission:
    """Describe a new operation for a request whose value has been checked and encoded."""
    _, delay, at, key, reference, priority, expiry, tags = it
    if reference is not None:
        reference = reference_digest(spec.name, by, reference)
    if key is not None and not isinstance(key, Key):
        key = make_key(runtime, spec, by, key, value, hash_key)
    return new_admission(
        spec, text, by, hash_key, delay, at, False, reference, key, priority, expiry, tags, value
    )


async def _admit_over(
    session: Session, admissions: Sequence[Admission], host: Host, link: Link
) -> list[Admitted]:
    refusals = await host.admit(link, [chunk for chunk, _ in _chunks(admissions)])
    joining.note_written(link, [a.id for a, r in zip(admissions, refusals, strict=True) if not r])
    session.admitted(admissions, refusals)
    if admissions:
        session.admitted_later(admissions[0])
    return [refusal or each for each, refusal in zip(admissions, refusals, strict=True)]


def encode_all(spec: OperationSpec, requests: Sequence[Request]) -> tuple[list[Any], list[str]]:
    """Return each request's value and its JSON, or raise all that is wrong with them."""
    values, texts = [], []
    found: list[Violation] = []
    for index, request in enumerate(requests):
        try:
            values.append(value := spec.values.coerce(request[0]))
            texts.append(spec.values.encode(value))
        except InvalidValue as error:
            found += (
                Violation(f"{index}.{v.field}".rstrip("."), v.code, v.message)
                for v in error.violations
            )
            if len(found) >= MAX_VIOLATIONS:
                break
    if found:
        raise InvalidValue(f'the list of values for "{spec.name}"', found)
    return values, texts


def _chunks(admissions: Sequence[Admission]) -> Iterator[tuple[Sequence[Admission], int]]:
    """A commit is kept short, since heartbeats may be waiting behind it."""
    start = size = 0
    for index, admission in enumerate(admissions):
        if index - start == MAX_ITEMS or size >= MAX_BYTES:
            yield admissions[start:index], size
            start, size = index, 0
        size += len(admission.value or "")
    if admissions:
        yield admissions[start:], size
