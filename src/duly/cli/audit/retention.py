"""The commands that remove data, and that keep it: `purge` and `hold`."""

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from duly.audit.holds import list_holds, place_hold, release_hold
from duly.audit.retention import erase, purge
from duly.cli.core.command import Commands, complete
from duly.cli.core.loading import load_app
from duly.cli.core.options import CallerOption, read_period, spell
from duly.cli.core.terminal import json_wanted, one_line, report, say, show_json
from duly.model.errors import Misuse
from duly.model.ids import parse_id

commands = Commands()
holds = Commands(help="Bar every purge of an operation.", no_args_is_help=True)
commands.add_typer(holds, name="hold")

_Id = Annotated[str, typer.Argument(metavar="ID", help="The operation's ID.")]
_Period = Annotated[
    str | None,
    typer.Option(metavar="AGE", help="How long to keep them, such as 30d. Default: the app's."),
]


@commands.command("purge")
def purge_command(
    ids: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ID]...", help="Erase these finished operations and their replays."
        ),
    ] = None,
    payloads: _Period = None,
    outcomes: _Period = None,
    journals: _Period = None,
    dead_letters: _Period = None,
    tombstones: _Period = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="NAME", help="Purge this type, whichever app it is of."),
    ] = None,
    all_types: Annotated[
        bool, typer.Option("--all-types", help="Purge the types of every app, past or present.")
    ] = False,
    overtake: Annotated[
        bool, typer.Option("--overtake", help="Do not wait for observers that are behind.")
    ] = False,
    confirm: Annotated[bool, typer.Option("--confirm", help="Purge; do not only count.")] = False,
    caller: CallerOption = None,
) -> None:
    """Count what is past its retention period and, with --confirm, remove it for good."""
    flags = {
        "payloads": payloads,
        "outcomes": outcomes,
        "journals": journals,
        "dead_letters": dead_letters,
        "tombstones": tombstones,
    }
    periods: dict[str, Any] = {
        name: read_period(text, f"--{name.replace('_', '-')}")
        for name, text in flags.items()
        if text is not None
    }
    if ids and (periods or types or all_types):
        raise Misuse(
            "give IDs or periods and types, not both: an operation that is named is erased whole"
        )
    app = load_app()
    retention = replace(app.retention, **periods)
    if ids:
        work = erase(app, *ids, confirm=confirm, caller=caller)
    else:
        work = purge(
            app,
            retention,
            types=types or None,
            all_types=all_types,
            overtake=overtake,
            confirm=confirm,
            caller=caller,
        )
    counts = asdict(complete(app, work))
    if json_wanted.get():
        show_json({"confirmed": confirm, **counts})
        return
    for name, count in counts.items():
        print(f"{name.replace('_', ' '):<13}{count:>11,}")
    if not ids and all(getattr(retention, name) is None for name in flags):
        say("no period is set; give one, such as --payloads 30d, or use App(retention=...)")
    if counts["unread"]:
        say(
            "the unread wait up to 7 days for an observer (`duly observer list`), unless --overtake"
        )
    if not confirm:
        say("this was a dry run; add --confirm to purge")


@holds.command()
def place(
    operation_id: _Id,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why; it goes into the audit log.")],
    caller: CallerOption = None,
) -> None:
    """Keep an operation, finished or not, until the hold is released."""
    app = load_app()
    hold = complete(app, place_hold(app, operation_id, reason, caller=caller))
    report(hold.to_dict(), f"operation {hold.operation_id} is held")


@holds.command()
def release(
    operation_id: _Id,
    hold_id: Annotated[
        str | None,
        typer.Option(
            "--hold", metavar="ID", help="Which hold. Default: the caller's, or the only one."
        ),
    ] = None,
    caller: CallerOption = None,
) -> None:
    """Release one hold. An operation can be purged again once it has none."""
    app, operation_id = load_app(), parse_id(operation_id)

    async def work() -> tuple[bool, int]:
        released = await release_hold(app, operation_id, hold_id=hold_id, caller=caller)
        return released, sum(it.operation_id == operation_id for it in await list_holds(app))

    released, left = complete(app, work())
    text = "is released" if released else "was not held"
    if left:
        text = f"{'lost one hold' if released else 'has no such hold'}, and is still held by {left}"
    report({"id": operation_id, "released": released}, f"operation {operation_id} {text}")


@holds.command("list")
def list_command() -> None:
    """List holds: the operation, when and by whom it was held, why, and the hold's ID."""
    app = load_app()
    found = complete(app, list_holds(app))
    if json_wanted.get():
        show_json([hold.to_dict() for hold in found])
        return
    for hold in found:
        print(
            one_line(
                f"{hold.operation_id}  {spell(hold.at)}  {hold.actor}  {hold.reason}  (hold {hold.id})"
            )
        )
    if not found:
        say("there are no holds")
