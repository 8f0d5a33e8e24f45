"""`Delivery`: the one implementation behind HTTP, gRPC, the command line and Python."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from duly.delivery import intake
from duly.delivery.destinations import Destinations
from duly.delivery.history import appointed, status_of
from duly.delivery.http import HttpSink
from duly.delivery.kafka import KafkaSink
from duly.delivery.messages import (
    STATES,
    Envelope,
    Message,
    MessageState,
    MessageStatus,
    Move,
    NotPending,
    Receipt,
)
from duly.delivery.sending import Sender
from duly.delivery.sinks import Sink
from duly.engine import repair
from duly.engine.admit import admit, prepare
from duly.engine.app import App
from duly.engine.repeats import first_request, make_key
from duly.engine.session import Session
from duly.engine.twins import twin
from duly.model.caller import Caller, as_caller, load_caller
from duly.model.errors import DeclarationError, Misuse, NotFound, WrongState
from duly.model.ids import parse_id
from duly.model.keys import reference_digest
from duly.model.states import MESSAGE_TYPE, State
from duly.model.time import Duration, due_time, to_datetime, to_micros, to_seconds
from duly.store.port import Admission, Key, Query, Stored

MAX_PAGE = 1001
_SEND_SECONDS = 60  # for a sink that sets itself no limit
_FAILED = frozenset({State.FAILED, State.DEAD_LETTERED})

Asker = Caller | str | None
Submitted = Message | Mapping[str, Any]


class Delivery:
    """Adds messages to an app. Its workers deliver them, and `duly serve` takes them over HTTP.

    A caller sees its own messages, and an operator those of its tenant, or all. Each coroutine
    has a blocking twin, named with `_sync`.
    """

    def __init__(self, app: App, sinks: Iterable[type[Sink]] = ()) -> None:
        if Delivery in app.features:
            raise DeclarationError("this app has a Delivery already; use app.features[Delivery]")
        self.app = app
        self.sinks: dict[str, type[Sink]] = {}
        kinds: list[type[Sink]] = [HttpSink, KafkaSink, *sinks]
        for kind in kinds:
            self.register(kind)
        self.destinations = Destinations(self)
        declare = app.operation(MESSAGE_TYPE, queue="messages", timeout=_SEND_SECONDS)
        sender = Sender(self)
        self._operation = declare(sender.send)
        app.chores.append(sender.warm_up)
        app.features[Delivery] = self

    def register(self, kind: type[Sink]) -> type[Sink]:
        """Add a kind of sink. It can be used as a class decorator."""
        is_sink = isinstance(kind, type) and issubclass(kind, Sink)
        name = kind.model_fields["type"].default if is_sink else None
        if (
            not isinstance(name, str)
            or kind.send is Sink.send
            or not inspect.iscoroutinefunction(kind.send)
        ):
            raise DeclarationError(
                'a sink is a subclass of duly.delivery.Sink with type: Literal["sms"] = "sms" '
                "and `async def send(self, parcel, shared)`"
            )
        if name in self.sinks:
            raise DeclarationError(f'the sink type "{name}" is used twice; give this one another')
        self.sinks[name] = kind
        return kind

    def parse(self, raw: bytes) -> Message:
        """Read a message's JSON."""
        return intake.parse(raw)

    async def read_sink(self, data: object, *, inline: bool) -> Sink:
        """Check a sink's settings: a message's own if `inline`, else a destination's."""
        return await intake.read_sink(self.sinks, data, inline)

    async def submit(
        self, message: Submitted, *, key: str | None = None, caller: Asker = None
    ) -> Receipt:
        """Store a message. Raises `Duplicate` while its reference is in use."""
        [receipt] = await self._store([await intake.seal(self, message)], key, as_caller(caller))
        return receipt

    async def submit_many(
        self, messages: Iterable[Submitted], *, key: str | None = None, caller: Asker = None
    ) -> list[Receipt]:
        """Store up to 1,000 messages, or none if any is invalid. `key` stands for the whole batch."""
        envelopes = await intake.seal_all(self, list(messages))
        return await self._store(envelopes, key, as_caller(caller)) if envelopes else []

    async def query(
        self, id: str | None = None, *, reference: str | None = None, caller: Asker = None
    ) -> MessageStatus:
        """Return a message's state and history. A reference names only an unfinished one."""
        session = await self.app.session()
        return await _status(session, await _find(session, id, reference, as_caller(caller)))

    async def cancel(
        self, id: str | None = None, *, reference: str | None = None, caller: Asker = None
    ) -> MessageStatus:
        """Cancel a pending message, after which no attempt starts. Otherwise raises `NotPending`."""
        session, asker = await self.app.session(), as_caller(caller)
        stored = await _find(session, id, reference, asker)
        if (state := await repair.cancel(session, stored.id, asker)) is not State.CANCELLED:
            raise _too_late(stored.id, state, "only a pending one can be cancelled")
        return await _status(session, await repair.read(session, stored.id))

    async def reschedule(
        self,
        id: str | None = None,
        *,
        reference: str | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        caller: Asker = None,
    ) -> MessageStatus:
        """Move a pending message to after `delay`, or to `at`. Otherwise raises `NotPending`."""
        seconds = None if delay is None else to_seconds(delay, "delay")
        move = intake.checked(Move, {"delay_seconds": seconds, "deliver_at": at})
        session, asker = await self.app.session(), as_caller(caller)
        stored = await _find(session, id, reference, asker)
        try:
            due = due_time(move.delay_seconds, move.deliver_at)
            await repair.reschedule(session, stored.id, asker, *due)
        except WrongState as error:
            raise _too_late(stored.id, error.state, "only a pending one can be moved") from None
        return await _status(session, await repair.read(session, stored.id))

    async def redeliver(self, id: str, *, caller: Asker = None) -> Receipt:
        """Send a failed message now, as a new one that is linked to it. A repeat returns that one."""
        session = await self.app.session()
        stored = await _find(session, id, None, as_caller(caller))
        if stored.state not in _FAILED:
            raise _too_late(stored.id, stored.state, "only a failed one can be redelivered")
        [admission] = await repair.replays(session, [stored], _FAILED)
        if name := (await _status(session, stored)).reference:
            digest = reference_digest(MESSAGE_TYPE, load_caller(stored.owner, None), name)
            admission = admission._replace(reference=digest)
        [refusal] = await admit(session, [admission])
        made = first_request(self._operation, refusal).id if refusal else admission.id
        replayed = refusal is not None
        at = to_datetime((await repair.read(session, made)).created_at)
        return Receipt(
            message_id=made, state=MessageState.PENDING, deliver_at=at, replayed=replayed
        )

    async def search(
        self,
        *,
        state: MessageState | str | None = None,
        tag: str | None = None,
        sink_type: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        after: str | None = None,
        limit: int = 100,
        caller: Asker = None,
    ) -> list[MessageStatus]:
        """List messages by when they were submitted, newest first. `after` is a page's last ID."""
        if not 1 <= limit <= MAX_PAGE:
            raise Misuse("limit must be from 1 to 1,000; page with after")
        states: Sequence[State | None] = [None]
        if state is not None and not (states := [s for s in STATES if STATES[s] == state.upper()]):
            raise Misuse(f"{state!r} is no state; the states are {', '.join(MessageState)}")
        session, asker = await self.app.session(), as_caller(caller)
        labels = {"tag": tag, "sink_type": sink_type}
        found: dict[str, Stored] = {}
        for each in states:
            query = Query(
                state=each,
                type=MESSAGE_TYPE,
                since=None if since is None else to_micros(since, "since"),
                until=None if until is None else to_micros(until, "until"),
                owner=None if "operator" in asker.roles else asker.owner,
                tenant=asker.tenant,
                shows=[f'"{k}":{json.dumps(v)}' for k, v in labels.items() if v is not None],
                after=None if after is None else parse_id(after),
                limit=limit,
            )
            found |= {stored.id: stored for stored in await session.store.search(query)}
        return [await _status(session, found[each]) for each in sorted(found, reverse=True)[:limit]]

    submit_sync = twin(submit)
    submit_many_sync = twin(submit_many)
    query_sync = twin(query)
    cancel_sync = twin(cancel)
    reschedule_sync = twin(reschedule)
    redeliver_sync = twin(redeliver)
    search_sync = twin(search)

    async def _store(
        self, envelopes: list[Envelope], key: str | None, caller: Caller
    ) -> list[Receipt]:
        session = await self.app.session()
        keys = self._keys(envelopes, key, caller, session.store.hash_key)
        admissions = [
            self._admission(envelope, its_key, caller, session.store.hash_key)
            for envelope, its_key in zip(envelopes, keys, strict=True)
        ]
        # The one most likely to be refused goes first and alone, so that a batch is refused whole.
        parts = [admissions]
        if len(admissions) > 1:
            gate = await _first_in_use(session, admissions) or (admissions[0] if key else None)
            parts = [[gate], [each for each in admissions if each is not gate]] if gate else parts
        answers = {admission.id: (admission.id, False) for admission in admissions}
        for part in parts:
            for admission, refusal in zip(part, await admit(session, part), strict=True):
                if refusal:
                    answers[admission.id] = first_request(self._operation, refusal).id, True
        made = list(answers.values())
        stored = await session.store.read([message_id for message_id, _ in made])
        if gone := [message_id for message_id, _ in made if message_id not in stored]:
            raise repair.purged(gone[0], "everything")
        return [
            Receipt(
                message_id=message_id,
                state=MessageState.PENDING,
                deliver_at=appointed(envelope, stored[message_id].created_at),
                replayed=replayed,
            )
            for envelope, (message_id, replayed) in zip(envelopes, made, strict=True)
        ]

    def _admission(
        self, envelope: Envelope, key: Key | None, caller: Caller, hash_key: bytes
    ) -> Admission:
        name = envelope.reference and reference_digest(MESSAGE_TYPE, caller, envelope.reference)
        due = due_time(envelope.delay_seconds, envelope.deliver_at)
        text = self._operation.values.encode(envelope)
        return prepare(self._operation, text, caller, hash_key, *due, reference=name, key=key)

    def _keys(
        self, envelopes: list[Envelope], key: str | None, caller: Caller, hash_key: bytes
    ) -> Sequence[Key | None]:
        """One for each message, each with the fingerprint of the whole batch."""
        if key is None:
            return [None] * len(envelopes)
        own = [make_key(self._operation, caller, key, each, hash_key) for each in envelopes]
        whole = hashlib.sha256("".join(each.fingerprint for each in own).encode()).hexdigest()[:32]
        return [Key(f"{each.digest}/{place}", whole, each.ttl) for place, each in enumerate(own)]


async def _first_in_use(session: Session, admissions: list[Admission]) -> Admission | None:
    for admission in admissions:
        if admission.reference and await session.store.referenced(admission.reference):
            return admission
    return None


async def _find(session: Session, id: str | None, reference: str | None, caller: Caller) -> Stored:
    """A malformed ID, an unknown one and another caller's all get the same answer."""
    if (id is None) == (reference is None):
        raise Misuse("give either the message's ID or its reference")
    missing = NotFound("there is no such message; a reference names one only until it ends")
    if reference is not None:
        id = await session.store.referenced(reference_digest(MESSAGE_TYPE, caller, reference))
    try:
        id = parse_id(id or "")
    except NotFound:
        raise missing from None
    stored = (await session.store.read([id])).get(id)
    found = stored or (await session.store.tombstones([id])).get(id)
    if found is None or found.type != MESSAGE_TYPE:
        raise missing
    oversees = "operator" in caller.roles and caller.tenant in (
        None,
        load_caller(found.owner, None).tenant,
    )
    if found.owner != caller.owner and not oversees:
        raise missing
    return stored or await repair.read(session, id)


async def _status(session: Session, stored: Stored) -> MessageStatus:
    store = session.store
    if (payloads := (await store.payloads([stored.id])).get(stored.id)) is None:
        raise repair.purged(stored.id, "everything")
    # A message that a handler submitted has a cause too, but not another message.
    cause = stored.causation_id and (await store.read([stored.causation_id])).get(
        stored.causation_id
    )
    redelivery_of = cause.id if cause and cause.type == MESSAGE_TYPE else None
    return status_of(stored, payloads, await store.journal(stored.id), redelivery_of)


def _too_late(message_id: str, state: State, rule: str) -> NotPending:
    return NotPending(f"message {message_id} is {STATES[state]}; {rule}", STATES[state])
