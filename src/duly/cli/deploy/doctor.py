"""`duly doctor`: what is wrong with the store, and how to mend it."""

from typing import Annotated

import typer

from duly.cli.core.command import Commands, complete
from duly.cli.core.loading import load_app
from duly.cli.core.terminal import json_wanted, show_json, show_table
from duly.doctor.examination import examine
from duly.process.exit_codes import REFUSED

commands = Commands()


@commands.command()
def doctor(
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help="Take this check's problem for a warning. Repeatable."),
    ] = None,
) -> None:
    """Check the store and its settings, and change nothing. Exits with 1 on a problem."""
    app = load_app()
    findings = complete(app, examine(app, ignore or ()))
    well = all(each.status != "problem" for each in findings)
    if json_wanted.get():
        show_json({"ok": well, "findings": findings})
    else:
        rows: list[tuple[str, str, str]] = []
        for each in findings:
            rows.append((each.status, each.check, each.found))
            if each.remedy:
                rows.append(("", "", f"remedy: {each.remedy}"))
        show_table(rows)
    if not well:
        raise typer.Exit(REFUSED)
