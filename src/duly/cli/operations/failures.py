"""The commands for what needs attention: `failures` and `dismiss`."""

from typing import Annotated

import typer

from duly.cli.core.command import Commands, complete
from duly.cli.core.loading import load_app
from duly.cli.core.options import CallerOption
from duly.cli.core.terminal import report, report_rows
from duly.cli.operations.filters import TypeOption
from duly.cli.operations.many import report_count
from duly.engine.app import runtime_of
from duly.engine.commands.access import Access
from duly.engine.commands.failures import Cause, Selection, dismiss_all
from duly.model.caller import as_caller
from duly.model.errors import Misuse

commands = Commands()


@commands.command()
def failures(name: TypeOption = None) -> None:
    """Count by cause the dead letters and failed operations that need attention."""
    app = load_app()
    found = complete(app, app.failures(name))
    rows = [(it.type, it.state, f"{it.count:,}", it.cause or "-", _error(it)) for it in found]
    header = "TYPE", "STATE", "COUNT", "CAUSE", "LATEST ERROR"
    report_rows([it.to_dict() for it in found], [header, *rows], "nothing needs attention")


def _error(it: Cause) -> str:
    if it.cause is None:
        return "too many to group"
    return (it.error.message or it.error.code)[:200] if it.error else "-"


@commands.command()
def dismiss(
    reason: Annotated[str, typer.Option("--reason", metavar="TEXT", help="For the audit log.")],
    operation_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="A dead letter, or one that failed.")
    ] = None,
    name: TypeOption = None,
    cause: Annotated[
        str | None, typer.Option("--cause", metavar="CAUSE", help="As `duly failures` names it.")
    ] = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="With --type: do it. Without this, it is a dry run.")
    ] = False,
    caller: CallerOption = None,
) -> None:
    """Say that one failure, or those of a type or a cause, need no more attention."""
    if operation_id is not None and name is None and cause is None:
        app = load_app()
        handle = app.handle(operation_id)
        changed = complete(app, handle.dismiss(reason, caller=caller))
        how = "is dismissed" if changed else "was dismissed or replayed before"
        report({"id": handle.id, "changed": changed}, f"operation {handle.id} {how}")
    elif operation_id is None and name is not None:
        app, access = load_app(), Access(as_caller(caller))
        work = dismiss_all(runtime_of(app), Selection(name, cause), access, reason, confirm)
        report_count(complete(app, work), confirm, "dismissed")
    else:
        raise Misuse(
            "give either the ID of one operation, or --type TYPE and perhaps --cause CAUSE"
        )
