"""`duly season`: makes and describes seasons, and gathers the commands of their later life."""

from typing import TYPE_CHECKING, Annotated

import typer

from duly.cli.core.command import Commands
from duly.cli.core.files import read_file
from duly.cli.core.options import spell
from duly.cli.core.terminal import json_wanted, report, say, show_json, show_table
from duly.cli.seasons import approvals, events, payouts, standings, views
from duly.cli.seasons.loading import Season, Token, act, ask
from duly.model.errors import Misuse

if TYPE_CHECKING:
    from duly.seasons import Rules

commands = Commands(name="season", help="Rank, seal, pay and correct.", no_args_is_help=True)
for group in (events, standings, payouts, approvals):
    commands.add_typer(group.commands)

_RULES = "The rules, in TOML; - is stdin."


@commands.command()
def create(
    season: Season,
    file: Annotated[str, typer.Option("--rules", metavar="FILE", help=_RULES)],
    token: Token = None,
) -> None:
    """Create a season."""
    given = _read_rules(file, "--rules")
    it = act(
        token, lambda seasons, who: seasons.create(season, given, caller=who), create_store=True
    )
    report(it, f"season {season} is created, and is {it.status}")


@commands.command()
def rules(
    season: Season,
    file: Annotated[str | None, typer.Argument(metavar="FILE", help=_RULES)] = None,
    token: Token = None,
) -> None:
    """List the versions of the rules, or add one. After the seal, it applies through `correct`."""
    if file is None:
        _list_rules(season)
        return
    given = _read_rules(file, "FILE")
    it = act(token, lambda seasons, who: seasons.add_rules(season, given, caller=who))
    report(it, f"season {season} has rules version {it.rule_version}")
    if it.status in ("final", "corrected"):
        say(f"the season is sealed; apply them with: duly season correct {season} --reason TEXT")


@commands.command("list")
def list_seasons() -> None:
    """List seasons."""
    found = ask(lambda seasons: seasons.list())
    views.show(found)
    if not found:
        say("there are no seasons; make one with: duly season create SEASON --rules FILE")


@commands.command()
def status(season: Season) -> None:
    """Show a season's status, its events by count, which shards lag, and its cutoffs."""
    it = ask(lambda seasons: seasons.describe(season))
    if json_wanted.get():
        show_json(it)
    else:
        views.show_facts(it, "rules", "lags", "cutoffs", "completion")
        if it.cutoffs:
            print("\ncutoffs:")
            views.show_rows(
                it.cutoffs, "season", "through", "digest", "parts", "sheet", "concerns", "makers"
            )
        views.show_completion(it.completion)


def _list_rules(season: str) -> None:
    versions = ask(lambda seasons: seasons.rule_versions(season))
    if json_wanted.get():
        show_json(versions)
        return
    rows: list[tuple[object, ...]] = [("VERSION", "ADDED", "BY", "CHANGES")]
    for it in versions:
        first, *rest = it.changes or ["-"]
        rows += [(it.version, spell(it.created_at), it.actor, first)]
        rows += [("", "", "", change) for change in rest]
    show_table(rows)


def _read_rules(file: str, flag: str) -> "Rules":
    from duly.seasons import Rules

    try:
        return Rules.from_toml(read_file(file, flag).decode())
    except UnicodeDecodeError:
        raise Misuse(f"{file} is not UTF-8; save it as UTF-8") from None
