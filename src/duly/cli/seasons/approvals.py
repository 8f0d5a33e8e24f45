"""`duly season`, for the second person: shows what waits, and approves or rejects it."""

from typing import TYPE_CHECKING, Annotated

import typer

from duly.cli.core.command import Commands
from duly.cli.core.terminal import json_wanted, one_line, report, say, show_json, show_table
from duly.cli.seasons import views
from duly.cli.seasons.loading import Limit, Reason, Season, Token, act, ask
from duly.model.caller import Caller
from duly.process.exit_codes import REFUSED

if TYPE_CHECKING:
    from duly.seasons import Seasons
    from duly.seasons.approvals.deciding import Rejection
    from duly.seasons.approvals.proposals import Proposal
    from duly.seasons.rewards.money import Approval

commands = Commands()

Ids = Annotated[
    list[str],
    typer.Argument(metavar="ID...", help="Adjustments, or a cutoff for all that waits under it."),
]


@commands.command()
def proposal(season: Season, limit: Limit = 100) -> None:
    """Show what waits for approval: why, what changed, and the rewards that will move."""
    it = ask(lambda seasons: seasons.proposal(season, limit=limit))
    if json_wanted.get():
        show_json(it)
    elif it:
        show_proposal(it)
    else:
        say("nothing waits for approval")


@commands.command()
def approve(
    season: Season,
    items: Ids,
    token: Annotated[
        str, typer.Option("--token", metavar="TOKEN", help="Of the operator who approves.")
    ],
) -> None:
    """Approve what another operator made. Exits with 1 if one more operator must approve too."""

    async def each(seasons: "Seasons", who: Caller) -> list["Approval"]:
        return [await seasons.approve(season, item, caller=who) for item in items]

    made = act(token, each)
    report(made if len(made) > 1 else made[0], "\n".join(it.summary() for it in made))
    if not all(it.approved_by for it in made):
        raise typer.Exit(REFUSED)


@commands.command()
def reject(season: Season, items: Ids, reason: Reason, token: Token = None) -> None:
    """Refuse for good what waits for approval. The next `correct` proposes anew."""

    async def each(seasons: "Seasons", who: Caller) -> list["Rejection"]:
        return [await seasons.reject(season, item, reason, caller=who) for item in items]

    made = act(token, each)
    report(made if len(made) > 1 else made[0], "\n".join(it.summary() for it in made))


def show_proposal(it: "Proposal") -> None:
    """Print all that an approver should know."""
    cutoff = it.cutoff
    totals = {"gains": it.gained, "losses": it.lost}
    facts = [
        ("cutoff", cutoff.id),
        ("made by", ", ".join(cutoff.makers) or cutoff.actor),
        ("reason", cutoff.reason),
        *(("needs approval as", concern) for concern in cutoff.concerns),
        *(("rules changed", change) for change in it.rule_changes),
        *((name, f"{n:,} {reward}") for name, sums in totals.items() for reward, n in sums.items()),
    ]
    show_table([fact for fact in facts if fact[1]])
    for title, rows in ("rulings", it.rulings), ("moves", it.moves), ("decisions", it.decisions):
        if rows:
            print(f"\n{title}:")
            views.show_rows(rows, *["id"] * cutoff.forced)
    if it.more:
        print(f"and {it.more:,} more moves; list them with a higher --limit")
    if cutoff.rejected_by or not (cutoff.forced or it.moves):
        say("it is rejected; undo its cause if need be, and propose anew with: duly season correct")
    else:
        command = f"duly season approve {cutoff.season} {cutoff.id} --token T"
        say(one_line(f"another operator approves all of it with: {command}"))
