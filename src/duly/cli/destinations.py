"""`duly destination`: adds, updates, deletes and lists named sinks."""

from typing import Annotated

import typer

from duly.cli import sinks
from duly.cli.loading import complete
from duly.cli.options import AppOption, JsonOption, StoreOption
from duly.cli.terminal import one_line, say, show_json, show_table
from duly.cli.times import spell
from duly.model.errors import Misuse

commands = typer.Typer(
    name="destination", help="Save sinks under names, for messages.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="What messages call it.")]


@commands.command(
    "update",
    help="Replace a destination's whole sink. Pending messages follow it.",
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
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Add or update a destination, as the command's name says."""
    sinks.refuse_strays(ctx)
    exists = ctx.command.name == "update"
    if (sink := sinks.describe_sink(url, method, header, secret, timeout, whole)) is None:
        raise Misuse("say where messages go, with --url or --sink")
    delivery = sinks.load_delivery(spec, store, create_store=not exists)
    saved = complete(delivery.app, delivery.destinations.put(name, sink, exists=exists))
    if as_json:
        show_json(saved.model_dump(mode="json"))
    else:
        print(one_line(f"destination {name} is {'updated' if exists else 'added'}: {saved.sink}"))


@commands.command()
def delete(
    name: Name, as_json: JsonOption = False, spec: AppOption = None, store: StoreOption = None
) -> None:
    """Delete a destination. Messages that name it fail when they fall due."""
    delivery = sinks.load_delivery(spec, store)
    deleted = complete(delivery.app, delivery.destinations.delete(name))
    if as_json:
        show_json(deleted.model_dump(mode="json"))
    else:
        print(f"destination {name} is deleted")


@commands.command("list")
def list_destinations(
    as_json: JsonOption = False, spec: AppOption = None, store: StoreOption = None
) -> None:
    """List destinations, without their secrets."""
    delivery = sinks.load_delivery(spec, store)
    found = complete(delivery.app, delivery.destinations.list())
    if as_json:
        show_json([it.model_dump(mode="json") for it in found])
    elif found:
        rows = [(it.name, it.sink_type, it.version, spell(it.updated_at), it.sink) for it in found]
        show_table([("NAME", "TYPE", "VERSION", "UPDATED", "SINK"), *rows])
    else:
        say("there are no destinations; add one with: duly destination add NAME --url URL")
