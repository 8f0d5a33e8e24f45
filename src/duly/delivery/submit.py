"""Checks submitted messages, and stores them as operations, once for each key and reference."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from duly.delivery.lookup import FoundDestination, Lookup
from duly.delivery.messages import (
    MAX_BATCH,
    SUBJECT,
    Envelope,
    Message,
    MessageRetry,
    MessageState,
    Receipt,
    checked,
)
from duly.delivery.queries import requested_time
from duly.delivery.sinks import Sink, invalid_sink, read_sink
from duly.engine.commands import joining
from duly.engine.commands.admit import make_key, prepare_all, store_all
from duly.engine.commands.read import purged
from duly.engine.declare.spec import OperationSpec
from duly.engine.handle import handle_for
from duly.engine.runtime.runtime import Runtime
from duly.model.caller import Caller
from duly.model.codec import Codec
from duly.model.errors import InvalidValue, ValueTooLarge, Violation
from duly.model.time import due_time
from duly.model.violations import MAX_VIOLATIONS
from duly.store.port import Admission, Key, Store

MAX_SETTINGS = 64 * 1024

Submitted = Message | Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Submitter:
    """Takes in the messages of one `Delivery`."""

    runtime: Runtime
    spec: OperationSpec
    sinks: Mapping[str, type[Sink]]
    lookup: Lookup

    async def store(
        self, envelopes: list[Envelope], key: str | None, caller: Caller, connection: object
    ) -> list[Receipt]:
        """Store the messages as one batch, and return a receipt for each, in order."""
        store = await self.runtime.store()
        keys = self._keys(envelopes, key, caller, store.hash_key)
        admissions = await self.prepare(envelopes, keys, caller)
        # The one most likely to be refused goes first and alone, so that a batch is refused whole.
        parts = [admissions]
        if len(admissions) > 1:
            first = await _first_in_use(store, admissions) or (admissions[0] if key else None)
            parts = (
                [[first], [each for each in admissions if each is not first]] if first else parts
            )
        return await self.admit(envelopes, admissions, parts, connection)

    async def prepare(
        self, envelopes: list[Envelope], keys: Sequence[Key | None], caller: Caller
    ) -> list[Admission]:
        """Describe the operation of each message."""
        requests = [
            (it, *due_time(it.delay_seconds, it.deliver_at), key, it.reference, None, None, ())
            for it, key in zip(envelopes, keys, strict=True)
        ]
        return await prepare_all(self.runtime, self.spec, caller, requests)

    async def admit(
        self,
        envelopes: list[Envelope],
        admissions: list[Admission],
        parts: list[list[Admission]],
        connection: object,
    ) -> list[Receipt]:
        """Store the admissions in these parts, and return a receipt for each, in order."""
        session = await self.runtime.session()
        answers = {admission.id: (admission.id, False) for admission in admissions}
        for part in parts:
            stored = await store_all(session, part, connection)
            for admission, admitted in zip(part, stored, strict=True):
                if admitted.verdict:
                    earlier = handle_for(self.runtime, self.spec.name, admitted)
                    answers[admission.id] = earlier.id, True
        made = list(answers.values())
        found = await joining.read(session, [message_id for message_id, _ in made]) if made else {}
        times = {message_id: it.created_at for message_id, it in found.items()}
        if unseen := [message_id for message_id, _ in made if message_id not in times]:
            if connection is None:
                raise purged(unseen[0], "everything")
            times |= dict.fromkeys(unseen, await session.store.now())  # they are not yet committed
        return [
            Receipt(
                message_id=message_id,
                state=MessageState.PENDING,
                deliver_at=requested_time(envelope, times[message_id]),
                replayed=replayed,
            )
            for envelope, (message_id, replayed) in zip(envelopes, made, strict=True)
        ]

    async def envelopes(self, messages: Sequence[Submitted], caller: Caller) -> list[Envelope]:
        """Return what is stored for a batch, or refuse all of it."""
        if len(messages) > MAX_BATCH:
            remedy = f"holds more than the limit of {MAX_BATCH:,}; send it in parts"
            raise InvalidValue("the batch", [Violation("messages", "too_long", remedy)])
        envelopes: list[Envelope] = []
        found: list[Violation] = []
        references: set[str] = set()
        known: dict[str, FoundDestination] = {}
        too_large = False
        for index, message in enumerate(messages):
            try:
                envelopes.append(envelope := await self.envelope(message, caller, known))
                if envelope.reference in references:
                    twice = Violation("reference", "duplicate", "is used twice in this batch")
                    raise InvalidValue(SUBJECT, [twice])
                references.update(filter(None, [envelope.reference]))
            except InvalidValue as error:
                too_large |= isinstance(error, ValueTooLarge)
                found += invalid_sink(error.violations, f"messages.{index}").violations
        if found:
            kind = ValueTooLarge if too_large else InvalidValue
            raise kind("the batch", found[:MAX_VIOLATIONS])
        return envelopes

    async def envelope(
        self, given: Submitted, caller: Caller, known: dict[str, FoundDestination]
    ) -> Envelope:
        """Return what is stored for a message. `known` keeps the destinations that a batch has named."""
        message = checked(Message, given)
        body, settings, owner = message.body(), None, None
        if message.sink is not None:
            sink = await read_sink(self.sinks, message.sink, inline=True)
            try:
                settings = _codec(type(sink)).encode_plain(sink)
            except InvalidValue as error:
                raise invalid_sink(error.violations) from None
            if len(settings) > MAX_SETTINGS:
                rule = "its settings are over the limit of 64 KiB"
                raise invalid_sink([Violation("", "too_large", rule)])
        else:
            if (name := message.destination or "") not in known:
                known[name] = await self._destination(name, caller)
            sink, owner = self.lookup.sink(known[name]), known[name].entry.address.tenant
        is_json = message.payload_base64 is None
        return Envelope(
            delay_seconds=message.delay_seconds or (None if message.deliver_at else 0.0),
            deliver_at=message.deliver_at,
            tag=message.tag,
            reference=message.reference,
            sink_type=sink.type,
            # A destination's address is shown only to operators.
            shown=None if settings is None else sink.shown(),
            destination=message.destination,
            event=None,
            body=(body if is_json else base64.b64encode(body)).decode(),
            is_json=is_json,
            sink=settings,
            retry=spelled_out(message.retry.attempts, message.retry.delay),
            destination_tenant=owner,
            format=2,
        )

    async def _destination(self, name: str, caller: Caller) -> FoundDestination:
        """The refusal is the same whether or not another owner has the name."""
        if found := await self.lookup.find(name, caller):
            return found
        remedy = "there is none of this name; an operator adds one with `duly destination add`"
        if caller.tenant is not None:
            remedy += (
                ", giving --tenant for this tenant or --shared for all (shared=True in Python)"
            )
        raise InvalidValue(SUBJECT, [Violation("destination", "unknown", remedy)])

    def _keys(
        self, envelopes: list[Envelope], key: str | None, caller: Caller, hash_key: bytes
    ) -> Sequence[Key | None]:
        """One for each message, each with the fingerprint of the whole batch."""
        if key is None:
            return [None] * len(envelopes)
        own = [
            make_key(self.runtime, self.spec, caller, key, each.canonical(), hash_key)
            for each in envelopes
        ]
        whole = hashlib.sha256("".join(each.fingerprint for each in own).encode()).hexdigest()[:32]
        return [Key(f"{each.digest}/{place}", whole, each.ttl) for place, each in enumerate(own)]


@lru_cache
def spelled_out(attempts: int, delay: float) -> MessageRetry:
    """A value with no unset field is stored without marks, and so is read fastest."""
    return MessageRetry(attempts=attempts, delay=delay)


@lru_cache
def _codec(kind: type[Sink]) -> Codec[Sink]:
    return Codec(kind, "the sink")


async def _first_in_use(store: Store, admissions: list[Admission]) -> Admission | None:
    for admission in admissions:
        if admission.reference and await store.referenced(admission.reference):
            return admission
    return None
