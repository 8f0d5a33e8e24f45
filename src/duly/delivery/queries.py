"""Finds the messages that a caller may see, and reads their statuses and attempts."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from duly.delivery import saved
from duly.delivery.messages import (
    STATES,
    Envelope,
    Label,
    MessageState,
    MessageStatus,
    Payload,
    Sent,
    Try,
    message_state,
)
from duly.delivery.saved import DestinationName
from duly.engine.commands import joining
from duly.engine.commands.access import Access
from duly.engine.commands.read import find, no_value, purged, referenced
from duly.engine.commands.search import Filter
from duly.engine.commands.status import summarize
from duly.engine.runtime.runtime import Runtime
from duly.model.caller import Caller, load_caller
from duly.model.errors import Misuse
from duly.model.journal import Record
from duly.model.keys import reference_digest
from duly.model.sealed import ENCRYPTED, SEALED_FACTS, is_sealed, require_clear, stand_in
from duly.model.states import MESSAGE_TYPE, Event, State
from duly.model.time import to_datetime
from duly.store.port import Store, Stored

MAX_PAGE = 1001  # a page, and one more to tell whether another follows
FAILED = State.FAILED, State.DEAD_LETTERED
_MILLISECOND = timedelta(milliseconds=1)
_STATUS = re.compile(r"\w+\.(\d{3})")


class _Shown(Label):
    """The part of a message's projected value that its status is made from."""

    destination_tenant: str | None = None


def access_for(caller: Caller) -> Access:
    """A caller reaches its own messages, and an operator those of its tenant, or all."""
    owner = None if "operator" in caller.roles else caller.owner
    answer = "there is no such message; a reference names one only until it ends"
    return Access(caller, owner, caller.tenant, MESSAGE_TYPE, answer)


async def message_id(
    runtime: Runtime, id: str | None, reference: str | None, caller: Caller
) -> str:
    """Return the ID that was given or that the reference names, or else one that matches no message."""
    if (id is None) == (reference is None):
        raise Misuse("give either the message's ID or its reference")
    if reference is not None:
        digest = reference_digest(MESSAGE_TYPE, caller, reference)
        id = await referenced(runtime, digest)
    return id or ""


def message_filter(
    state: str | None = None,
    tag: str | None = None,
    sink_type: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    after: str | None = None,
    limit: int = 100,
    destination: str | None = None,
    event: str | None = None,
    reference: str | None = None,
) -> Filter:
    """Put filters for messages into terms of operations. One message state stands for several."""
    if not 1 <= limit <= MAX_PAGE:
        raise Misuse("limit must be from 1 to 1,000; page with after")
    states = [s for s in STATES if STATES[s] == (state or "").upper()]
    if state is not None and not states:
        raise Misuse(f"{state!r} is no state; the states are {', '.join(MessageState)}")
    labels = {"tag": tag, "destination": destination, "event": event, "reference": reference}
    return Filter(
        any_of=states,
        since=since,
        until=until,
        tags={name: text for name, text in labels.items() if text is not None},
        once_shown=_as_shown(labels),
        shows=_as_shown({"sink_type": sink_type}),  # as a tag, it would cost every message a write
        after=after,
        limit=limit,
    )


def to_redeliver(wanted: Filter) -> Filter:
    """Check that a `message_filter` says which failed messages are meant, for `Bulk.redeliver`."""
    if wanted == message_filter():
        raise Misuse(
            "with no filter, every failed message would be redelivered; give a destination, "
            "an event, a tag or a time, or else the state failed"
        )
    if not set(wanted.any_of) <= set(FAILED):
        raise Misuse("only failed messages can be redelivered; leave the state out, or give failed")
    return replace(wanted, type=MESSAGE_TYPE)


def tags_of(label: Label) -> dict[str, str | None]:
    """The tags of a message's operation."""
    return {
        "tag": label.tag,
        "destination": label.destination,
        "event": label.event,
        "reference": label.reference,
    }


def _as_shown(labels: dict[str, str | None]) -> list[str]:
    return [f'"{name}":{json.dumps(text)}' for name, text in labels.items() if text is not None]


async def status(store: Store, stored: Stored) -> MessageStatus:
    """Read one message's status. Raises if it has just been purged."""
    if not (found := await statuses(store, [stored])):
        joining.refuse_uncommitted(stored.id)
        raise purged(stored.id, "everything")
    return found[0]


async def statuses(store: Store, page: Sequence[Stored]) -> list[MessageStatus]:
    """Read the statuses of a page of messages, without any that have just been purged."""
    if not page:
        return []
    payloads = await store.payloads([stored.id for stored in page])
    cause_ids = list({stored.causation_id for stored in page if stored.causation_id})
    causes = await store.read(cause_ids) if cause_ids else {}
    # A message that a handler submitted has a cause too, but not another message.
    originals = {cause.id for cause in causes.values() if cause.type == MESSAGE_TYPE}
    page = [stored for stored in page if stored.id in payloads]
    labels = {it.id: _label(payloads[it.id].value_view or "{}") for it in page}
    warnings = await _warnings(store, page, labels)
    return [
        _status_of(
            stored,
            labels[stored.id],
            await store.journal(stored.id),
            outcome=payloads[stored.id].outcome,
            redelivery_of=stored.causation_id if stored.causation_id in originals else None,
            warning=warnings.get(stored.id),
        )
        for stored in page
    ]


def _label(view: str) -> _Shown:
    return _Shown(shown=stand_in(view)) if is_sealed(view) else _Shown.model_validate_json(view)


async def _warnings(
    store: Store, page: Sequence[Stored], labels: Mapping[str, _Shown]
) -> dict[str, str]:
    """Say, by ID, which of the pending messages have a destination that cannot take them."""
    pending = [
        (stored, DestinationName(label.destination_tenant, label.destination))
        for stored in page
        if message_state(stored.state) is MessageState.PENDING
        if (label := labels[stored.id]).destination
    ]
    wanted = list({to for _, to in pending})
    entries = await saved.read(store, wanted, saved.StoredDestination.listed) if wanted else {}
    warnings = {}
    for stored, to in pending:
        if to not in entries:
            warnings[stored.id] = "destination deleted"
        elif not entries[to].saved.serves(load_caller(stored.owner, None).tenant):
            warnings[stored.id] = "destination not shared"
        elif entries[to].saved.disabled_at:
            warnings[stored.id] = "destination disabled"
    return warnings


async def payload(runtime: Runtime, id: str, access: Access) -> Payload:
    """Read a message's payload. That is recorded, unless the caller is its sender."""
    joining.refuse_uncommitted(id)
    stored, store = await find(runtime, id, access), await runtime.store()
    found = (await store.payloads([stored.id])).get(stored.id)
    if found is None or found.value is None:
        raise no_value(stored)
    require_clear(found.value, f"the payload of message {stored.id}")
    if entries := access.entries("payload_read", stored):
        await store.audit(entries)
    it: Envelope = runtime.specs[MESSAGE_TYPE].values.decode(found.value)
    return Payload(it.body.encode() if it.is_json else base64.b64decode(it.body), it.is_json)


def requested_time(label: Label, created_at: int) -> datetime:
    """The time that was asked for when the message was stored."""
    stored_at = to_datetime(created_at)
    if label.deliver_at is not None:
        return max(label.deliver_at, stored_at)
    return stored_at + timedelta(seconds=label.delay_seconds or 0)


def _status_of(
    stored: Stored,
    label: Label,
    records: list[Record],
    *,
    outcome: str | None,
    redelivery_of: str | None,
    warning: str | None,
) -> MessageStatus:
    """Only the projected value is read, so nothing sensitive can get in."""
    summary = summarize(stored)
    moves = [_due(record) for record in records if record.event is Event.RESCHEDULED]
    first = summary.created_at if redelivery_of else requested_time(label, stored.created_at)
    if label.shown == ENCRYPTED and records:  # so the time that was asked for is unknown
        first = _due(records[0])
    history = _tries(records, outcome)
    return MessageStatus(
        message_id=stored.id,
        state=message_state(stored.state),
        deliver_at=moves[-1] if moves else first,
        next_attempt_at=summary.due_at,
        created_at=summary.created_at,
        ended_at=summary.ended_at,
        tag=label.tag,
        reference=label.reference,
        sink_type=label.sink_type,
        sink=label.shown,
        destination=label.destination,
        event=label.event,
        tenant=load_caller(stored.owner, None).tenant,
        redelivery_of=redelivery_of,
        attempts=len(history),
        history=history,
        redelivered_as=summary.replay_id,
        warning=warning,
    )


def _tries(records: list[Record], outcome: str | None) -> list[Try]:
    """An attempt that was only postponed for a busy receiver is no try, but makes the next one late."""
    tries: list[Try] = []
    owed: datetime | None = None
    for record in records:
        if record.event is Event.ATTEMPT_STARTED:
            owed = owed or _due(record)
            late = (record.at - owed) / _MILLISECOND
            tries.append(Try(attempt=len(tries) + 1, started_at=record.at, late_ms=late))
        elif record.data.get("reason") == "postponed":
            tries.pop()
        else:
            owed = None
            if record.attempt and tries and tries[-1].duration_ms is None:
                _close(tries[-1], record, outcome)
    return tries


def _close(last: Try, record: Record, outcome: str | None) -> None:
    last.duration_ms = (record.at - last.started_at) / _MILLISECOND
    if record.event is Event.COMPLETED:
        if outcome and is_sealed(outcome):
            last.reply = stand_in(outcome)
        elif outcome:
            sent = Sent.model_validate_json(outcome)
            last.status, last.reply = sent.status, sent.reply
    elif error := record.data.get("error"):
        last.error, last.detail = error["code"], error["message"] or None
        last.status = int(found[1]) if (found := _STATUS.fullmatch(error["code"])) else None
        last.reply = ENCRYPTED if SEALED_FACTS in record.data else record.data.get("reply")
    else:
        last.error = "attempt.interrupted"


def _due(record: Record) -> datetime:
    return datetime.fromisoformat(record.data["due_at"])
