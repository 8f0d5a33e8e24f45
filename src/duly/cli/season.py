"""`duly season`: from the rules, through events and rulings, to sealed standings."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from duly.cli import season_payouts
from duly.cli import season_views as views
from duly.cli.errors import REFUSED
from duly.cli.options import AppOption, JsonOption, StoreOption
from duly.cli.season_loading import Account, Limit, Reason, Season, ask
from duly.cli.sinks import read_file
from duly.cli.terminal import say, show_json, show_table
from duly.cli.times import read_instant
from duly.model.errors import Misuse

if TYPE_CHECKING:
    from duly.seasons import Rules, Seasons
    from duly.seasons.ranking.standings import Standings

commands = typer.Typer(name="season", help="Rank, seal, pay and correct.", no_args_is_help=True)
commands.add_typer(season_payouts.commands)

_RULES = "The rules, in TOML; - is stdin."


@commands.command()
def create(
    season: Season,
    file: Annotated[str, typer.Option("--rules", metavar="FILE", help=_RULES)],
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Create a season."""
    given = _read_rules(file, "--rules")
    it = ask(spec, store, lambda seasons: seasons.create(season, given), create_store=True)
    views.report(it, as_json, f"season {season} is created, and is {it.status}")


@commands.command()
def rules(
    season: Season,
    file: Annotated[str, typer.Argument(metavar="FILE", help=_RULES)],
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Add a version of the rules. After the seal, it applies only through `correct`."""
    given = _read_rules(file, "FILE")
    it = ask(spec, store, lambda seasons: seasons.add_rules(season, given))
    views.report(it, as_json, f"season {season} has rules version {it.rule_version}")
    if it.status in ("final", "corrected"):
        say(f"the season is sealed; apply them with: duly season correct {season} --reason TEXT")


@commands.command("list")
def list_seasons(
    as_json: JsonOption = False, spec: AppOption = None, store: StoreOption = None
) -> None:
    """List seasons."""
    found = ask(spec, store, lambda seasons: seasons.list())
    views.report(found, as_json)
    if not found:
        say("there are no seasons; make one with: duly season create SEASON --rules FILE")


@commands.command()
def status(
    season: Season, as_json: JsonOption = False, spec: AppOption = None, store: StoreOption = None
) -> None:
    """Show a season's status, its events by count, which shards lag, and its cutoffs."""
    it = ask(spec, store, lambda seasons: seasons.describe(season))
    if as_json:
        views.report(it, as_json)
    else:
        views.show_facts(it, "rules", "lags", "cutoffs")
        if it.cutoffs:
            print("\ncutoffs:")
            views.show_rows(it.cutoffs, "season", "through", "digest", "parts", "sheet")


@commands.command("import")
def import_file(
    season: Season,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="CSV or JSON Lines.")],
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=NAME", help="Such as account=Player; repeat for more."),
    ] = None,
    occurred_at: Annotated[
        str | None, typer.Option(metavar="TIME", help="For a file without times.")
    ] = None,
    received_at: Annotated[
        str | None,
        typer.Option(metavar="occurred|TIME", help="When the events arrived. Default: now."),
    ] = None,
    zone: Annotated[
        str | None,
        typer.Option("--zone", metavar="ZONE", help="Of times without one, as Europe/Oslo."),
    ] = None,
    dates: Annotated[
        Literal["dmy", "mdy"] | None, typer.Option(help="How to read 03/04/2026.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Such as cp1252.")] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Import the good rows of a file with bad ones.")
    ] = False,
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Import events, and say what became of them. A repeat changes nothing."""
    pairs = [given.partition("=") for given in column or ()]
    columns = {field: name for field, _, name in pairs if field and name}
    if len(columns) < len(pairs):
        raise Misuse("give each --column as FIELD=NAME, such as account=Player, and once a field")
    it = ask(
        spec,
        store,
        lambda seasons: seasons.import_file(
            season,
            file,
            columns=columns,
            occurred_at=occurred_at,
            received_at=received_at,
            zone=zone,
            dates=dates,
            encoding=encoding,
            skip_bad=skip_bad,
            progress=views.progress(),
        ),
    )
    views.report(it, as_json, it.summary())
    if not it.stored:
        raise typer.Exit(REFUSED)


@commands.command()
def watermark(
    season: Season,
    shard: Annotated[str, typer.Option(metavar="NAME", help="One that the rules name.")],
    position: Annotated[int, typer.Option(metavar="N", help="It has sent positions 1 to N.")],
    time: Annotated[
        str, typer.Option("--time", metavar="TIME", help="Those are all that occurred before it.")
    ],
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Say how far a shard has come."""
    at = read_instant(time, "--time")
    it = ask(
        spec,
        store,
        lambda seasons: seasons.watermark(season, shard=shard, position=position, time=at),
    )
    views.report(it, as_json)


@commands.command()
def held(
    season: Season,
    limit: Limit = 100,
    after: Annotated[int, typer.Option(min=0, metavar="N", help="As the page before said.")] = 0,
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """List the events that are held, and why."""
    page = ask(spec, store, lambda seasons: seasons.held(season, after=after, limit=limit))
    views.report(page, as_json)
    if not page:
        say("no event is held")
    views.show_more(page[-1].number if len(page) == limit else None)


@commands.command()
def admit(
    season: Season,
    event_ids: Annotated[list[str], typer.Argument(metavar="EVENT_ID...", help="Held events.")],
    reason: Reason,
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Let held events count in the next cutoff."""
    made = ask(spec, store, lambda seasons: seasons.admit(season, event_ids, reason))
    views.report(made, as_json, f"{len(made):,} admitted into the next cutoff")


@commands.command()
def flag(
    season: Season,
    account: Account,
    state: Annotated[
        Literal["pending", "confirmed", "cleared"],
        typer.Option(help="pending withholds the reward; confirmed removes the account."),
    ],
    reason: Reason = "",
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Flag an account for fraud, or clear it. This moves no paid reward: `correct` does."""
    it = ask(spec, store, lambda seasons: seasons.flag(season, account, state, reason))
    views.report(it, as_json, f"the flag of {account} is {state}")


@commands.command()
def void(
    season: Season,
    event_id: Annotated[str, typer.Argument(metavar="EVENT_ID", help="As `explain` lists it.")],
    reason: Reason,
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Leave one event out of the next cutoff. This moves no paid reward: `correct` does."""
    it = ask(spec, store, lambda seasons: seasons.void(season, event_id, reason))
    views.report(it, as_json, f"event {event_id} is left out of the next cutoff")


@commands.command()
def seal(
    season: Season,
    force: Annotated[
        bool, typer.Option("--force", help="Although a shard lags. It then needs approval.")
    ] = False,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Why it is forced.")] = None,
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Make the standings final. Exits with 1 if a shard lags or has a gap, or no event counts."""
    if force != (reason is not None):
        raise Misuse("give --force and --reason together, or neither")
    it = ask(spec, store, lambda seasons: seasons.seal(season, force=reason))
    views.report(it, as_json, f"{season} is sealed as cutoff {it.id}; {it.ranked:,} are ranked")
    for missing in it.missing:
        say(f"missing: {missing}")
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
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Show the standings, live or sealed."""
    if as_csv and as_json:
        raise Misuse("give --csv or --json, not both")

    async def gather(seasons: "Seasons") -> list["Standings"]:
        pages = [await seasons.standings(season, top=top, around=around)]
        while pages[-1].next and top is None and around is None:
            pages.append(await seasons.standings(season, after=pages[-1].next))
        return pages

    pages = ask(spec, store, gather)
    last, rows = pages[-1], [row for page in pages for row in page.standings]
    if as_json:
        listed = [row.model_dump(mode="json") for row in rows]
        show_json({"status": last.status, "cutoff": last.cutoff, "standings": listed})
        return
    heading = f"{season} is {last.status}" + (f", at cutoff {last.cutoff}" if last.cutoff else "")
    if as_csv:
        from duly.seasons.files.export import write_csv

        write_csv(rows, sys.stdout)
        say(heading)
    else:
        show_table([[heading]])
        show_table([("RANK", "ACCOUNT", "SCORE"), *((r.rank, r.account, r.score) for r in rows)])


@commands.command()
def verify(
    season: Season,
    cutoff: Annotated[str | None, typer.Option(metavar="ID", help="Default: the newest.")] = None,
    as_json: JsonOption = False,
    spec: AppOption = None,
    store: StoreOption = None,
) -> None:
    """Compute a cutoff again from the events. Exits with 1 if it differs."""
    it = ask(spec, store, lambda seasons: seasons.verify(season, cutoff=cutoff))
    verdict = "follows from" if it.ok else "differs from"
    said = f"cutoff {it.cutoff.id} {verdict} the events, whose digest is {it.digest}"
    views.report(it, as_json, "\n".join([said, *it.differences]))
    if not it.ok:
        raise typer.Exit(REFUSED)


def _read_rules(file: str, flag: str) -> "Rules":
    from duly.seasons import Rules

    try:
        return Rules.from_toml(read_file(file, flag).decode())
    except UnicodeDecodeError:
        raise Misuse(f"{file} is not UTF-8; save it as UTF-8") from None
