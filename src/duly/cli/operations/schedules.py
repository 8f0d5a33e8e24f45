"""`duly schedule`: lists, pauses, resumes, runs and deletes schedules, in code or stored."""

import shlex
from typing import Annotated

import typer

from duly.cli.core.command import Commands, complete, named_app
from duly.cli.core.loading import load_app
from duly.cli.core.options import CallerOption, spell
from duly.cli.core.terminal import json_wanted, one_line, report, report_rows, say
from duly.engine.app import runtime_of
from duly.engine.commands import schedules
from duly.engine.commands.access import Access
from duly.engine.commands.schedules import ScheduleStatus, SkippedTicks
from duly.model.caller import as_operator
from duly.model.errors import Misuse

commands = Commands(name="schedule", help="See and steer schedules.", no_args_is_help=True)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="As `duly schedule list` shows it.")]
_Tenant = Annotated[
    str | None, typer.Option("--tenant", metavar="NAME", help="The tenant whose schedule it is.")
]


@commands.command("list")
def list_(
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="Only this one, with all of its recent skipped ticks."),
    ] = None,
    tenant: _Tenant = None,
    limit: Annotated[int, typer.Option(metavar="N", help="How many a page has.")] = 100,
    after: Annotated[
        str | None, typer.Option(metavar="CURSOR", help="The last cursor of the page before.")
    ] = None,
) -> None:
    """List schedules with their next and last run, and say why ticks were skipped."""
    app = load_app()
    if name is None:
        found = complete(app, schedules.list_all(runtime_of(app), Access(), tenant, after, limit))
    else:
        found = [complete(app, schedules.get(runtime_of(app), name, Access(), tenant))]
    head = "NAME", "TENANT", "TYPE", "SOURCE", "TICKS", "NEXT", "LAST", "LAST STATE"
    none = "no schedules; those in code are listed with --app, or once a worker has started"
    report_rows([it.to_dict() for it in found], [head, *map(_row, found)], none)
    if json_wanted.get():
        return
    if notes := [_note(it, skip) for it in found for skip in it.skipped[: None if name else 1]]:
        print("", *map(one_line, notes), sep="\n")
    if name is None and len(found) == limit:
        say(f"there may be more; add --after {shlex.quote(found[-1].cursor)}")


@commands.command()
def pause(name: _Name, tenant: _Tenant = None, caller: CallerOption = None) -> None:
    """Skip a schedule's ticks until it is resumed."""
    app = load_app()
    changed = complete(app, schedules.pause(runtime_of(app), name, _access(caller), tenant))
    _report(name, changed, "is paused" if changed else "was paused already")


@commands.command()
def resume(name: _Name, tenant: _Tenant = None, caller: CallerOption = None) -> None:
    """Let a schedule go on with its next tick."""
    app = load_app()
    changed = complete(app, schedules.resume(runtime_of(app), name, _access(caller), tenant))
    _report(name, changed, "is resumed" if changed else "was not paused")


@commands.command()
def run(name: _Name, tenant: _Tenant = None, caller: CallerOption = None) -> None:
    """Defer a schedule's operation now, besides its ticks, and print its ID."""
    app = load_app()
    made = complete(app, schedules.run_now(runtime_of(app), name, _access(caller), tenant))
    report({"id": made}, made)


@commands.command()
def delete(name: _Name, tenant: _Tenant = None, caller: CallerOption = None) -> None:
    """Delete a stored schedule, or what is left of one that the code no longer has."""
    app = load_app()
    asked = runtime_of(app), name, _access(caller), tenant

    async def deleting() -> bool:
        if (await schedules.get(*asked)).source == "code" and not named_app():
            raise Misuse(
                f'the schedule "{name}" came from code; pause it, or remove it from the code '
                "and give --app, to show that it is gone"
            )
        return await schedules.delete(*asked)

    _report(name, complete(app, deleting()), "is deleted")


def _access(caller: str | None) -> Access:
    return Access(as_operator(caller))


def _report(name: str, changed: bool, outcome: str) -> None:
    report({"name": name, "changed": changed}, f'the schedule "{name}" {outcome}')


def _row(it: ScheduleStatus) -> tuple[object, ...]:
    ticks = f"every {it.every:,}s" if it.every else f"{it.cron} {it.zone}"
    coming = spell(it.next_at) if it.next_at else "paused"
    last = spell(it.last_at) if it.last_at else "-"
    return it.name, it.tenant or "-", it.type, it.source, ticks, coming, last, it.last_state or "-"


def _note(it: ScheduleStatus, skip: SkippedTicks) -> str:
    whose = f" of {it.tenant}" if it.tenant else ""
    when = " to ".join(dict.fromkeys(map(spell, (skip.first_at, skip.last_at))))
    blocker = f" ({skip.operation_id})" if skip.operation_id else ""
    return f"{it.name}{whose} skipped {when}: {skip.message}{blocker}"
