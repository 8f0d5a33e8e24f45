"""`duly destination`: keeps named sinks, and tries them out."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from duly.cli.core.command import Commands, complete
from duly.cli.core.options import read_duration, read_past, spell
from duly.cli.core.terminal import (
    json_wanted,
    one_line,
    report,
    report_rows,
    say,
    show_json,
    show_table,
)
from duly.cli.delivery import sinks
from duly.model.caller import LOCAL, Caller
from duly.model.errors import Misuse
from duly.model.limit import Limit

if TYPE_CHECKING:
    from duly.delivery.destinations import Destination

commands = Commands(
    name="destination", help="Save sinks under names, for messages.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="What messages call it.")]
Tenant = Annotated[
    str | None, typer.Option("--tenant", metavar="NAME", help="The tenant whose destination it is.")
]
Sharing = Annotated[
    bool | None,
    typer.Option("--shared/--not-shared", help="Let every tenant send to it.", show_default=False),
]


@commands.command(
    "update",
    help="Change a destination's sink, events or limit. Pending messages follow it.",
    context_settings=sinks.TAKES_STRAYS,
)
@commands.command("add", help="Save a sink under a new name.", context_settings=sinks.TAKES_STRAYS)
def save(
    ctx: typer.Context,
    name: Name,
    url: sinks.UrlOption = None,
    method: sinks.MethodOption = None,
    header: sinks.HeaderOption = None,
    secret: sinks.SecretOption = None,
    timeout: sinks.TimeoutOption = None,
    whole: sinks.SinkOption = None,
    event: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TYPE", help="Published events to get, as 'order.*'. Repeat for more."
        ),
    ] = None,
    no_events: Annotated[
        bool, typer.Option("--no-events", help="Get no published events.")
    ] = False,
    running: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Deliveries under way at once.")
    ] = None,
    per_second: Annotated[
        float | None, typer.Option(metavar="N", help="Deliveries that start each second.")
    ] = None,
    default_limit: Annotated[
        bool, typer.Option("--default-limit", help="Take its own limit away.")
    ] = False,
    tenant: Tenant = None,
    shared: Sharing = None,
) -> None:
    """Add or update a destination, as the command's name says."""
    sinks.refuse_strays(ctx)
    exists = ctx.command.name == "update"
    sink = sinks.describe_sink(url, method, header, secret, timeout, whole)
    if event and no_events:
        raise Misuse("give --event or --no-events, not both")
    events, limit = [] if no_events else event or None, _limit(running, per_second, default_limit)
    if sink is None and (not exists or (events, limit, shared) == (None, None, None)):
        raise Misuse("say where messages go, with --url or --sink")
    if shared and tenant is not None:
        raise Misuse("a shared destination has no tenant; give --shared or --tenant, not both")
    delivery, caller = sinks.load_delivery(create_store=not exists), _operator(tenant)
    work = delivery.destinations.put(
        name, sink, events=events, limit=limit, shared=shared, exists=exists, caller=caller
    )
    saved = complete(delivery.app, work)
    _report(saved, f"destination {name} is {'updated' if exists else 'added'}: {saved.sink}")


@commands.command()
def show(name: Name, tenant: Tenant = None) -> None:
    """Show a destination's events, limit and state, without its secrets."""
    delivery = sinks.load_delivery()
    it = complete(delivery.app, delivery.destinations.show(name, caller=_operator(tenant)))
    if json_wanted.get():
        show_json(it)
        return
    facts = {
        "name": it.name,
        "serves": _serves(it),
        "sink": it.sink,
        "events": " ".join(it.events),
        "state": _state(it),
        "failing since": it.failing_since and spell(it.failing_since),
        "disabled": it.disabled_at and f"{spell(it.disabled_at)} ({it.disabled_reason})",
        "running": it.running,
        "per second": it.per_second,
        "old secret until": it.old_secret_until and spell(it.old_secret_until),
        "version": it.version,
        "updated": it.updated_at and spell(it.updated_at),
    }
    show_table([(name, fact) for name, fact in facts.items() if fact])


@commands.command()
def disable(name: Name, tenant: Tenant = None) -> None:
    """Stop sending to a destination. Its messages are kept as failed."""
    delivery = sinks.load_delivery()
    it = complete(delivery.app, delivery.destinations.disable(name, caller=_operator(tenant)))
    report(it, f"destination {name} is disabled")


@commands.command()
def enable(
    name: Name,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Also send what has failed since: a time, or an age as 2h."
        ),
    ] = None,
    tenant: Tenant = None,
) -> None:
    """Send to a destination again."""
    start, delivery = None if since is None else read_past(since, "--since"), sinks.load_delivery()
    work = delivery.destinations.enable(name, since=start, caller=_operator(tenant))
    it = complete(delivery.app, work)
    missed = f", and {it.redelivered:,} sent again" if start else ""
    report(it, f"destination {name} is enabled{missed}")


@commands.command()
def rotate(
    name: Name,
    overlap: Annotated[
        str, typer.Option(metavar="DURATION", help="How long the old secret still signs too.")
    ] = "1d",
    tenant: Tenant = None,
) -> None:
    """Give a webhook a new signing secret, and print it this once."""
    seconds, delivery = read_duration(overlap, "--overlap"), sinks.load_delivery()
    work = delivery.destinations.rotate(name, overlap=seconds, caller=_operator(tenant))
    _report(complete(delivery.app, work), f"destination {name} has a new secret")


@commands.command("test")
def send_test(name: Name, tenant: Tenant = None) -> None:
    """Store a test message for a destination, and print its ID."""
    delivery = sinks.load_delivery()
    receipt = complete(delivery.app, delivery.send_test(name, caller=_operator(tenant)))
    report(receipt, receipt.message_id)


@commands.command()
def delete(name: Name, tenant: Tenant = None) -> None:
    """Delete a destination. Messages that name it fail when they fall due."""
    from duly.delivery.backlog import fate_of_waiting

    delivery = sinks.load_delivery()
    deleted = complete(delivery.app, delivery.destinations.delete(name, caller=_operator(tenant)))
    report(deleted, f"destination {name} is deleted; {fate_of_waiting(deleted.waiting or 0)}")


@commands.command("list")
def list_destinations(
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The size of a page.")] = 1000,
    after: Annotated[
        str | None, typer.Option(metavar="[TENANT/]NAME", help="The last of the page before.")
    ] = None,
) -> None:
    """List destinations, without their secrets."""
    delivery = sinks.load_delivery()
    work = delivery.destinations.list(after=after, limit=limit, caller=_operator(tenant))
    found = complete(delivery.app, work)
    report_rows(
        found,
        [
            ("NAME", "TYPE", "VERSION", "UPDATED", "SINK", "SERVES", "STATE", "EVENTS"),
            *map(_row, found),
        ],
        "there are no destinations; add one with: duly destination add NAME --url URL",
    )
    if len(found) == limit:
        say(one_line(f"there may be more; continue with --after {found[-1].cursor}"))


def _operator(tenant: str | None) -> Caller:
    return Caller(LOCAL.id, tenant, LOCAL.roles)


def _limit(
    running: int | None, per_second: float | None, default: bool
) -> Limit | Literal[False] | None:
    if running is None and per_second is None:
        return False if default else None
    if default:
        raise Misuse("--default-limit takes the limit away; leave out --running and --per-second")
    return Limit(running=running, per_second=per_second)


def _report(it: "Destination", text: str) -> None:
    """A new secret is all that goes to stdout, so that a script can take it."""
    if it.secret and not json_wanted.get():
        say(one_line(f"{text}; its secret follows, and is not shown again"))
    report(it, it.secret or one_line(text))


def _state(it: "Destination") -> str:
    return "disabled" if it.disabled_at else "failing" if it.failing_since else "enabled"


def _serves(it: "Destination") -> str:
    unowned = "every caller" if it.shared else "callers without a tenant"
    return unowned if it.tenant is None else f"tenant {it.tenant}"


def _row(it: "Destination") -> tuple[object, ...]:
    saved, events = spell(it.updated_at) if it.updated_at else "-", ",".join(it.events) or "-"
    return it.name, it.sink_type, it.version, saved, it.sink, _serves(it), _state(it), events
