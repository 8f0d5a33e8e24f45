"""Turns one event into a message for each of a tenant's destinations that asked for its type."""

from datetime import UTC, datetime

from duly.delivery import saved
from duly.delivery.events import asks_for, check_type
from duly.delivery.messages import (
    MAX_BATCH,
    Envelope,
    Message,
    MessageRetry,
    Published,
    Receipt,
    checked,
)
from duly.delivery.saved import StoredDestination
from duly.delivery.submit import Submitter, spelled_out
from duly.engine.commands.admit import key_conflict, make_key
from duly.model.caller import Caller
from duly.model.errors import InvalidValue, Violation
from duly.model.time import rfc3339
from duly.store.port import Admission, Key, Store, Verdict

TEST = "duly.test"


async def publish(
    submitter: Submitter,
    event: str,
    payload: object,
    retry: object,
    key: str | None,
    caller: Caller,
    connection: object,
) -> list[Published]:
    """Store the messages in one commit, and return their receipts by the destinations' names."""
    runtime, spec = submitter.runtime, submitter.spec
    given = {"payload": payload, "destination": "any", "retry": retry or MessageRetry()}
    message = checked(Message, given)
    model = Envelope(
        **dict.fromkeys(("deliver_at", "tag", "reference", "sink_type", "shown", "destination")),
        delay_seconds=0,
        event=check_type(event),
        body=message.body().decode(),
        is_json=True,
        sink=None,
        retry=spelled_out(message.retry.attempts, message.retry.delay),
        destination_tenant=caller.tenant,
        format=2,
    )
    store = await runtime.store()
    whole = None
    if key is not None:
        whole = make_key(runtime, spec, caller, key, model.canonical(), store.hash_key)
    entries = await _subscribers(store, event, caller.tenant)
    body = _body(event, model.body)
    envelopes = [
        model.model_copy(
            update={"body": body, "destination": it.address.name, "sink_type": it.saved.type}
        )
        for it in entries
    ]
    keys = [whole and _key_for(whole, it) for it in entries]
    admissions = await submitter.prepare(envelopes, keys, caller)
    first = await _first_published(store, admissions) if whole and entries else {}
    began = min(first.values(), default=None)
    # A repeat adds nothing for a destination that was saved since.
    places = [
        place
        for place, it in enumerate(entries)
        if began is None or place in first or it.saved.updated_at < began
    ]
    envelopes, admissions = [envelopes[at] for at in places], [admissions[at] for at in places]
    receipts = await submitter.admit(envelopes, admissions, [admissions], connection)
    return [
        Published(**dict(receipt), destination=entries[place].address.name)
        for place, receipt in zip(places, receipts, strict=True)
    ]


async def send_test(submitter: Submitter, name: str, caller: Caller) -> Receipt:
    """Store a test event for one destination, whichever types it asked for."""
    given = {"payload": {"destination": name}, "destination": name, "retry": {"attempts": 1}}
    plain = await submitter.envelope(given, caller, {})
    event = plain.model_copy(update={"event": TEST, "body": _body(TEST, plain.body)})
    return (await submitter.store([event], None, caller, None))[0]


def _body(event: str, data: str) -> str:
    """The form that Standard Webhooks advises."""
    return f'{{"type":"{event}","timestamp":"{rfc3339(datetime.now(UTC))}","data":{data}}}'


async def _subscribers(store: Store, event: str, tenant: str | None) -> list[StoredDestination]:
    """Read from the store itself, so that a destination gets every event that follows its saving."""
    found: list[StoredDestination] = []
    async for entry in saved.owned(store, tenant):
        if asks_for(entry.saved.events, event):
            found.append(entry)
        if len(found) > MAX_BATCH:
            rule = f"over {MAX_BATCH:,} destinations ask for it; give each customer a tenant"
            raise InvalidValue("the event", [Violation("type", "too_many", rule)])
    return found


def _key_for(whole: Key, entry: StoredDestination) -> Key:
    """Each goes by its destination's name, so a repeat matches whichever others come and go."""
    return whole._replace(digest=f"{whole.digest}@{entry.address.name}")


async def _first_published(store: Store, admissions: list[Admission]) -> dict[int, int]:
    """By their places, when those of the messages that repeat an earlier one were first stored."""
    refusals = {at: it for at, it in enumerate(await store.refusals(admissions)) if it}
    if any(it.verdict is Verdict.CONFLICT for it in refusals.values()):
        raise key_conflict(admissions[0].type)
    stored = await store.read([it.id for it in refusals.values()]) if refusals else {}
    return {at: stored[it.id].created_at if it.id in stored else 0 for at, it in refusals.items()}
