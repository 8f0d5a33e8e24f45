"""`duly season`, before the seal: takes events in, and rules on them."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from duly.cli.core.command import Commands
from duly.cli.core.options import read_instant, spell
from duly.cli.core.terminal import json_wanted, report, report_rows, say
from duly.cli.seasons import views
from duly.cli.seasons.loading import Account, Limit, Reason, Season, Token, act, ask
from duly.model.errors import Misuse
from duly.process.exit_codes import REFUSED

if TYPE_CHECKING:
    from duly.seasons.events.imports import Import

commands = Commands()


@commands.command("import")
def import_file(
    season: Season,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="CSV, JSON or .xlsx, gzipped or not; - is stdin.")
    ],
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=NAME", help="Such as account=Player; repeat for more."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Keep only such rows; NAME!=VALUE drops them."),
    ] = None,
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sheet, or the list in a JSON document.")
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
    epoch: Annotated[
        Literal["s", "ms", "us", "ns", "excel"] | None,
        typer.Option(help="The unit of times that are numbers."),
    ] = None,
    literal: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An account that really is called Total or NULL."),
    ] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Such as cp1252.")] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Import the good rows of a file with bad ones.")
    ] = False,
    insist: Annotated[
        bool, typer.Option("--insist", help="Import what seems to have been imported before.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Store nothing; show the first rows and the top ten.")
    ] = False,
    token: Token = None,
) -> None:
    """Import events, and say what became of them. A repeat changes nothing."""
    pairs = [given.partition("=") for given in column or ()]
    columns = {field.strip(): name.strip() for field, equals, name in pairs if field and equals}
    if len(columns) < len(pairs):
        raise Misuse("give each --column as FIELD=NAME, such as account=Player, and once a field")
    it = act(
        token,
        lambda seasons, caller: seasons.import_file(
            season,
            file,
            columns=columns,
            occurred_at=occurred_at,
            received_at=received_at,
            zone=zone,
            dates=dates,
            encoding=encoding,
            where=where or (),
            table=table,
            epoch=epoch,
            literal=literal or (),
            skip_bad=skip_bad,
            insist=insist,
            dry_run=dry_run,
            caller=caller,
            progress=views.progress(),
        ),
    )
    report(it, it.summary() + (f"\nrecorded as import {it.number}" if it.number else ""))
    if it.preview and not json_wanted.get():
        views.show_facts(it.preview)
    if dry_run:
        say("this was a dry run, and stored nothing; to import, run it again without --dry-run")
    if not it.stored:
        raise typer.Exit(REFUSED)


@commands.command()
def imports(season: Season) -> None:
    """List the imports: each file, how it was read, by whom, and what it added."""
    found = ask(lambda seasons: seasons.imports(season))
    head = ("NUMBER", "AT", "BY", "FILE", "DIGEST", "ROWS", "STATE", "OPTIONS")
    report_rows(found, [head, *map(_import_row, found)], "nothing has been imported")


@commands.command()
def withdraw(
    season: Season,
    number: Annotated[int, typer.Argument(metavar="NUMBER", help="As `imports` lists it.")],
    reason: Reason,
    token: Token = None,
) -> None:
    """Take an import out whole, before the seal. Exits with 1 if a second operator must do so too."""
    it = act(token, lambda seasons, caller: seasons.withdraw(season, number, reason, caller=caller))
    if it.stands:
        report(it, f"import {number} stands, with all its events")
        say("this season needs two operators to withdraw it, each with their own --token")
        raise typer.Exit(REFUSED)
    report(it, f"import {number} is {_state(it)}")
    if (it.removed or 0) < it.events:
        say(
            "its other events stay, since they are void, or a scorer or another import sent them too"
        )


def _import_row(it: "Import") -> tuple[object, ...]:
    counts = ", ".join(f"{count:,} {fate}" for fate, count in it.counts.items() if count)
    options = " ".join(f"{name}={value}" for name, value in it.options.items())
    rows = counts or f"{it.events:,} stored"
    return it.number, spell(it.at), it.actor, it.file, it.digest[:12], rows, _state(it), options


def _state(it: "Import") -> str:
    by = " and ".join(filter(None, (it.withdrawn_by, it.approved_by)))
    return {
        "withdrawal_asked": f"imported; {by} asks to withdraw it ({it.reason})",
        "withdrawing": "partly withdrawn; run `withdraw` again",
        "withdrawn": f"withdrawn by {by} ({it.reason}); events removed: {it.removed or 0:,}",
    }.get(it.state, it.state)


@commands.command()
def watermark(
    season: Season,
    shard: Annotated[str, typer.Option(metavar="NAME", help="One that the rules name.")],
    position: Annotated[int, typer.Option(metavar="N", help="It has sent positions 1 to N.")],
    time: Annotated[
        str, typer.Option("--time", metavar="TIME", help="Those are all that occurred before it.")
    ],
    token: Token = None,
) -> None:
    """Say how far a shard has come."""
    at = read_instant(time, "--time")
    it = act(
        token, lambda seasons, caller: seasons.watermark(season, shard, position, at, caller=caller)
    )
    views.show(it)


@commands.command()
def held(
    season: Season,
    limit: Limit = 100,
    after: Annotated[int, typer.Option(min=0, metavar="N", help="As the page before said.")] = 0,
) -> None:
    """List the events that are held, and why."""
    page = ask(lambda seasons: seasons.held(season, after=after, limit=limit))
    views.show(page)
    if not page:
        say("no event is held")
    views.show_more(page[-1].number if len(page) == limit else None)


@commands.command()
def admit(
    season: Season,
    event_ids: Annotated[list[str], typer.Argument(metavar="EVENT_ID...", help="Held events.")],
    reason: Reason,
    token: Token = None,
) -> None:
    """Let held events count in the next cutoff."""
    made = act(
        token, lambda seasons, caller: seasons.admit(season, event_ids, reason, caller=caller)
    )
    report(made, f"{len(made):,} admitted into the next cutoff")


@commands.command()
def flag(
    season: Season,
    account: Account,
    state: Annotated[
        Literal["pending", "confirmed", "cleared"],
        typer.Option(help="pending withholds the reward; confirmed removes the account."),
    ],
    reason: Reason = "",
    token: Token = None,
) -> None:
    """Flag an account for fraud, or clear it. This moves no paid reward: `correct` does."""
    it = act(
        token, lambda seasons, caller: seasons.flag(season, account, state, reason, caller=caller)
    )
    report(it, f"the flag of {account} is {state}")
    if it.warning:
        say(it.warning)


@commands.command()
def void(
    season: Season,
    event_id: Annotated[str, typer.Argument(metavar="EVENT_ID", help="As `explain` lists it.")],
    reason: Reason,
    token: Token = None,
) -> None:
    """Leave one event out of the next cutoff. This moves no paid reward: `correct` does."""
    it = act(token, lambda seasons, caller: seasons.void(season, event_id, reason, caller=caller))
    report(it, f"event {event_id} is left out of the next cutoff")
