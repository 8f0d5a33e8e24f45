"""`duly season`, on the standings: seals, shows and verifies them."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from duly.cli.core.command import Commands
from duly.cli.core.terminal import json_wanted, one_line, report, say, show_json, show_table
from duly.cli.seasons.loading import Season, Token, act, ask
from duly.model.errors import Misuse
from duly.process.exit_codes import REFUSED

if TYPE_CHECKING:
    from duly.seasons import Seasons
    from duly.seasons.ranking.standings import Standings

commands = Commands()


@commands.command()
def seal(
    season: Season,
    force: Annotated[
        bool, typer.Option("--force", help="Although a shard lags. It then needs approval.")
    ] = False,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Why it is forced.")] = None,
    token: Token = None,
) -> None:
    """Make the standings final. Exits with 1 if a shard lags or has a gap, or no event counts."""
    if force != (reason is not None):
        raise Misuse("give --force and --reason together, or neither")
    it = act(token, lambda seasons, who: seasons.seal(season, force=reason, caller=who))
    report(it, f"{season} is sealed as cutoff {it.id}; {it.ranked:,} are ranked")
    for concern in dict.fromkeys([*it.missing, *it.concerns]):
        say(one_line(f"{'missing' if concern in it.missing else 'forced'}: {concern}"))
    if it.awaits_approval:
        say(f"before payout, a second caller runs: duly season approve {season} {it.id} --token T")


@commands.command()
def standings(
    season: Season,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: all.")] = None,
    around: Annotated[
        str | None, typer.Option(metavar="ACCOUNT", help="It and its neighbours.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show the standings, live or sealed."""
    if as_csv and json_wanted.get():
        raise Misuse("give --csv or --json, not both")

    async def gather(seasons: "Seasons") -> list["Standings"]:
        pages = [await seasons.standings(season, top=top, around=around)]
        while pages[-1].next and top is None and around is None:
            pages.append(await seasons.standings(season, after=pages[-1].next))
        return pages

    pages = ask(gather)
    last, rows = pages[-1], [row for page in pages for row in page.standings]
    if json_wanted.get():
        listed = [row.model_dump(mode="json") for row in rows]
        show_json({"status": last.status, "cutoff": last.cutoff, "standings": listed})
        return
    heading = f"{season} is {last.status}" + (f", at cutoff {last.cutoff}" if last.cutoff else "")
    if as_csv:
        from duly.seasons.ranking.standings import write_csv

        write_csv(rows, sys.stdout)
        say(heading)
    else:
        show_table([[heading]])
        show_table([("RANK", "ACCOUNT", "SCORE"), *((r.rank, r.account, r.score) for r in rows)])


@commands.command()
def verify(
    season: Season,
    cutoff: Annotated[str | None, typer.Option(metavar="ID", help="Default: the newest.")] = None,
) -> None:
    """Compute a cutoff again from the events. Exits with 1 if it differs."""
    it = ask(lambda seasons: seasons.verify(season, cutoff=cutoff))
    verdict = "follows from" if it.ok else "differs from"
    said = f"cutoff {it.cutoff.id} {verdict} the events, whose digest is {it.digest}"
    report(it, "\n".join([said, *it.differences]))
    if not it.ok:
        raise typer.Exit(REFUSED)
