"""The `build` command: writes an app's manifest, or checks it."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from duly.cli.core.command import AppArgument, Commands, complete, store_option
from duly.cli.core.loading import load_app
from duly.cli.core.terminal import json_wanted, one_line, say, show_json
from duly.manifest import manifest
from duly.manifest.changes import ManifestChange, compare
from duly.manifest.stored_runs import Findings, check_runs
from duly.process.exit_codes import REFUSED

commands = Commands()


@commands.command()
def build(
    target: AppArgument = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The manifest.")] = Path(
        "duly.manifest.json"
    ),
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Write nothing; exit 1 if it is missing or stale or, with --store, "
            "if an unfinished workflow would not fit the code.",
        ),
    ] = False,
) -> None:
    """Write the manifest of operations, routes, schedules and schemas, and name what changed."""
    resumes = check and store_option() is not None
    app = load_app(target, create_store=not resumes, required=True)
    built = actual = manifest.describe(app)
    changes: list[ManifestChange] = []
    try:
        changes = compare(built := manifest.read(output), actual)
        status = "stale" if changes else "current"
    except manifest.ManifestError as error:
        status = "broken" if output.exists() else "missing"
        if check:
            say(f"error: {error}")
        elif status == "broken":
            say(f"{output} could not be read, so its changes are not known")
    if not check:
        manifest.write(actual, output)
        status = "written"
    runs = complete(app, check_runs(app, built.operations)) if resumes else None
    if json_wanted.get():
        result = {"file": str(output), "status": status, "changes": list(map(asdict, changes))}
        show_json(result | ({"runs": _to_dict(runs)} if runs else {}))
    else:
        remedy = "; run duly build" if status == "stale" else ""
        lines = [] if status in ("missing", "broken") else [f"{output} is {status}{remedy}"]
        for line in (*changes, *lines, *(_lines(runs) if runs else ())):
            print(one_line(str(line)))
    if status not in ("written", "current") or (runs and runs.unfit):
        raise typer.Exit(REFUSED)


def _to_dict(runs: Findings) -> dict[str, object]:
    named = list(map(asdict, runs.named))
    return {"checked": runs.checked, "unfit": dict(runs.unfit), "named": named}


def _lines(runs: Findings) -> list[object]:
    if not runs.unfit:
        return [f"unfinished runs: {runs.checked:,} checked, and all fit"]
    counts = ", ".join(f'{count:,} of "{name}"' for name, count in sorted(runs.unfit.items()))
    return [*runs.named, f"unfinished runs: {runs.checked:,} checked; {counts} would not fit"]
