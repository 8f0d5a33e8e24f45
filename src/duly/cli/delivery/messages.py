"""`duly send` submits a message, `duly publish` an event, and `duly message` finds and changes messages."""

import base64
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from duly.cli.core.command import Commands, complete
from duly.cli.core.files import read_file
from duly.cli.core.options import (
    AfterOption,
    CallerOption,
    KeyOption,
    SinceOption,
    UntilOption,
    read_duration,
    read_instant,
    read_past,
    spell,
)
from duly.cli.core.terminal import (
    json_wanted,
    printable,
    report,
    report_rows,
    say,
    show_json,
    show_table,
)
from duly.cli.delivery import sinks
from duly.cli.operations.many import report_count, run_many
from duly.engine.commands.bulk import Bulk
from duly.model.caller import as_caller
from duly.model.errors import MalformedValue, Misuse, Violation

if TYPE_CHECKING:
    from duly.delivery.messages import MessageStatus, Try

commands = Commands()
messages = Commands(name="message", help="Find and change messages.", no_args_is_help=True)
commands.add_typer(messages)

Id = Annotated[str | None, typer.Argument(metavar="ID", help="As `duly send` printed it.")]
Reference = Annotated[
    str | None, typer.Option("--reference", metavar="NAME", help="Your own name for the message.")
]
Delay = Annotated[
    str | None, typer.Option("--delay", metavar="DURATION", help="From now: 90, 15m, 1h30m.")
]
At = Annotated[str | None, typer.Option("--at", metavar="TIME", help="As 2030-01-31T09:00:00Z.")]
Tag = Annotated[str | None, typer.Option("--tag", metavar="TAG", help="A label to list by.")]
StateOption = Annotated[
    str | None, typer.Option("--state", metavar="STATE", help="Such as pending or failed.")
]
DestinationOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only those to this destination.")
]
EventOption = Annotated[str | None, typer.Option(metavar="TYPE", help="Only events of this type.")]
TenantOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only those of this tenant.")
]
SinkTypeOption = Annotated[str | None, typer.Option(metavar="TYPE", help="Such as http or kafka.")]

Payload = Annotated[
    str | None,
    typer.Option("--payload", metavar="JSON", help="Or @FILE. Default: JSON from stdin."),
]
SendingTenant = Annotated[
    str | None, typer.Option("--tenant", metavar="NAME", help="Send as a caller of this tenant.")
]


@commands.command(context_settings=sinks.TAKES_STRAYS)
def send(
    ctx: typer.Context,
    url: sinks.UrlOption = None,
    method: sinks.MethodOption = None,
    header: sinks.HeaderOption = None,
    secret: sinks.SecretOption = None,
    timeout: sinks.TimeoutOption = None,
    whole: sinks.SinkOption = None,
    destination: Annotated[
        str | None, typer.Option(metavar="NAME", help="A sink that an operator has saved.")
    ] = None,
    payload: Payload = None,
    payload_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Send its bytes, not JSON; - is stdin.")
    ] = None,
    delay: Delay = None,
    at: At = None,
    tag: Tag = None,
    reference: Reference = None,
    key: KeyOption = None,
    caller: CallerOption = None,
    tenant: SendingTenant = None,
) -> None:
    """Store a message for a worker to deliver, now or later, and print its ID."""
    sinks.refuse_strays(ctx)
    if (destination is None) == (url is None and whole is None):
        raise Misuse("say where the message goes, with one of --url, --sink and --destination")
    if delay is not None and at is not None:
        raise Misuse("give --delay or --at, not both")
    if whole == "-" and (payload or payload_file or "-") == "-":
        raise Misuse("--sink - takes stdin; give the payload with --payload or --payload-file")
    seconds = 0.0 if delay is None else read_duration(delay, "--delay")
    message = {
        "sink": sinks.describe_sink(url, method, header, secret, timeout, whole),
        "destination": destination,
        "delay_seconds": seconds if at is None else None,
        "deliver_at": None if at is None else read_instant(at, "--at"),
        "tag": tag,
        "reference": reference,
        **_payload(payload, payload_file),
    }
    delivery = sinks.load_delivery(create_store=True)
    sender = replace(as_caller(caller), tenant=tenant)
    receipt = complete(delivery.app, delivery.submit(message, key=key, caller=sender))
    if receipt.replayed:
        say("the key was used before; this is the first answer")
    report(receipt, receipt.message_id)


@commands.command()
def publish(
    event: Annotated[str, typer.Argument(metavar="TYPE", help="Such as order.paid.")],
    payload: Payload = None,
    key: KeyOption = None,
    caller: CallerOption = None,
    tenant: SendingTenant = None,
) -> None:
    """Store an event for each destination that asked for its type, and list the messages."""
    if payload is None and sys.stdin.isatty():
        raise Misuse("give the payload with --payload, or as JSON on stdin")
    data, delivery = _json_text("-" if payload is None else payload), sinks.load_delivery()
    sender = replace(as_caller(caller), tenant=tenant)
    made = complete(delivery.app, delivery.publish(event, data, key=key, caller=sender))
    if any(it.replayed for it in made):
        say("the key was used before; this is the first answer")
    report_rows(
        made,
        [("ID", "DESTINATION"), *((it.message_id, it.destination) for it in made)],
        "no destination has asked for this type; see: duly destination list",
    )


@messages.command("payload")
def show_payload(
    message_id: Annotated[str, typer.Argument(metavar="ID", help="As `duly send` printed it.")],
    caller: CallerOption = None,
) -> None:
    """Print a message's payload. A file or a pipe gets its very bytes."""
    delivery = sinks.load_delivery()
    it = complete(delivery.app, delivery.payload(message_id, caller=caller))
    if json_wanted.get() and not it.is_json:
        show_json({"payload_base64": base64.b64encode(it.body).decode()})
    elif json_wanted.get():
        print(f'{{"payload": {it.body.decode()}}}')  # reading it could round a number
    elif sys.stdout.isatty():
        print(printable(it.body.decode(errors="backslashreplace")))
    else:
        sys.stdout.buffer.write(it.body)


@messages.command()
def show(message_id: Id = None, reference: Reference = None, caller: CallerOption = None) -> None:
    """Show a message's state and each attempt, without its payload or secrets."""
    delivery = sinks.load_delivery()
    it = complete(delivery.app, delivery.query(message_id, reference=reference, caller=caller))
    if json_wanted.get():
        show_json(it)
        return
    facts = {
        "id": it.message_id,
        "state": it.state,
        "destination": it.destination,
        "tenant": it.tenant,
        "event": it.event,
        "sink": it.sink,
        "tag": it.tag,
        "reference": it.reference,
        "redelivery of": it.redelivery_of,
        "redelivered as": it.redelivered_as,
        "warning": it.warning,
        "created": spell(it.created_at, "milliseconds"),
        "deliver at": spell(it.deliver_at, "milliseconds"),
        "next attempt": it.history and it.next_attempt_at and spell(it.next_attempt_at),
        "ended": it.ended_at and spell(it.ended_at, "milliseconds"),
    }
    show_table([(name, fact) for name, fact in facts.items() if fact])
    if it.history:
        print()
        show_table([("ATTEMPT", "STARTED", "LATE", "TOOK", "RESULT"), *map(_attempt, it.history)])
    if replies := [(each.attempt, each.reply) for each in it.history if each.reply]:
        print()
        show_table([("ATTEMPT", "REPLY"), *replies])


@messages.command("list")
def list_messages(
    state: StateOption = None,
    tag: Tag = None,
    destination: DestinationOption = None,
    event: EventOption = None,
    reference: Reference = None,
    tenant: TenantOption = None,
    sink_type: SinkTypeOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The size of a page.")] = 100,
    after: AfterOption = None,
    caller: CallerOption = None,
) -> None:
    """List messages, newest first."""
    delivery = sinks.load_delivery()
    work = delivery.search(
        state=state,
        tag=tag,
        destination=destination,
        event=event,
        reference=reference,
        sink_type=sink_type,
        since=None if since is None else read_past(since, "--since"),
        until=None if until is None else read_past(until, "--until"),
        after=after,
        limit=limit,
        caller=replace(as_caller(caller), tenant=tenant),
    )
    page = complete(delivery.app, work)
    report_rows(
        page,
        [("ID", "STATE", "ATTEMPTS", "DELIVER AT", "TAG", "TO"), *map(_row, page)],
        "no messages match",
    )
    if len(page) == limit:
        say(f"there may be more; continue with --after {page[-1].message_id}")


@messages.command()
def cancel(message_id: Id = None, reference: Reference = None, caller: CallerOption = None) -> None:
    """Cancel a pending message."""
    delivery = sinks.load_delivery()
    it = complete(delivery.app, delivery.cancel(message_id, reference=reference, caller=caller))
    report(it, f"message {it.message_id} is cancelled")


@messages.command()
def reschedule(
    message_id: Id = None,
    reference: Reference = None,
    delay: Delay = None,
    at: At = None,
    caller: CallerOption = None,
) -> None:
    """Move a pending message to another time."""
    if (delay is None) == (at is None):
        raise Misuse("give the new time with one of --delay and --at")
    delivery = sinks.load_delivery()
    work = delivery.reschedule(
        message_id,
        reference=reference,
        delay=None if delay is None else read_duration(delay, "--delay"),
        at=None if at is None else read_instant(at, "--at"),
        caller=caller,
    )
    it = complete(delivery.app, work)
    report(it, f"message {it.message_id} is due at {spell(it.deliver_at, 'milliseconds')}")


@messages.command()
def redeliver(
    message_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="Of a failed message.")
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Also one that was delivered, or sent again before.")
    ] = False,
    state: StateOption = None,
    tag: Tag = None,
    destination: DestinationOption = None,
    event: EventOption = None,
    reference: Reference = None,
    tenant: TenantOption = None,
    sink_type: SinkTypeOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="With filters: do not only count.")
    ] = False,
    caller: CallerOption = None,
) -> None:
    """Send a failed message again, as a new one, and print its ID; or all that the filters match."""
    from duly.delivery.queries import access_for, message_filter, to_redeliver

    start = None if since is None else read_past(since, "--since")
    end = None if until is None else read_past(until, "--until")
    wanted = message_filter(
        state, tag, sink_type, start, end, destination=destination, event=event, reference=reference
    )
    if message_id is not None and wanted != message_filter():
        raise Misuse("give either the ID of one message, or filters such as --destination NAME")
    if message_id is None and again:
        raise Misuse("--again takes the ID of one message; with filters, each is sent only once")
    delivery, acting = sinks.load_delivery(), replace(as_caller(caller), tenant=tenant)
    if message_id is None:
        wanted, access = to_redeliver(wanted), access_for(acting)
        count, _ = run_many(delivery.app, wanted, access, confirm, "redelivered", Bulk.redeliver)
        report_count(count, confirm, "redelivered", "message")
        return
    receipt = complete(delivery.app, delivery.redeliver(message_id, again=again, caller=acting))
    report(receipt, receipt.message_id)


def _payload(text: str | None, file: str | None) -> dict[str, Any]:
    if file is None:
        if text is None and sys.stdin.isatty():
            raise Misuse("give the payload with --payload or --payload-file, or as JSON on stdin")
        return {"payload": _json_text("-" if text is None else text)}
    if text is not None:
        raise Misuse("give --payload or --payload-file, not both")
    encoded = base64.b64encode(read_file(file, "--payload-file")).decode()
    return {"payload_base64": encoded}


def _json_text(given: str) -> object:
    from duly.delivery import payloads

    named = given == "-" or given.startswith("@")
    text = read_file(given.removeprefix("@"), "--payload") if named else os.fsencode(given)
    try:
        return payloads.as_written(text)
    except ValueError as error:
        problem = f"it cannot be read as JSON ({error}); check its quoting, encoding and depth"
        raise MalformedValue("--payload", [Violation("", "malformed", problem)]) from None


def _row(it: "MessageStatus") -> tuple[object, ...]:
    receiver = it.destination or it.sink
    remark = "redelivered" if it.redelivered_as else it.warning
    state = f"{it.state} ({remark})" if remark else it.state
    return it.message_id, state, it.attempts, spell(it.deliver_at), it.tag or "-", receiver


def _attempt(it: "Try") -> tuple[object, ...]:
    late, took = ("-" if ms is None else f"{ms:,.0f} ms" for ms in (it.late_ms, it.duration_ms))
    fine = "under way" if it.duration_ms is None else "delivered"
    result = ": ".join(
        map(str, filter(None, (it.error, it.detail) if it.error else (fine, it.status)))
    )
    return it.attempt, spell(it.started_at, "milliseconds"), late, took, result
