"""The commands of rewards: `duly season` pays and corrects them, and `duly wallet` spends them."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from duly.cli.core.command import Commands
from duly.cli.core.options import spell
from duly.cli.core.terminal import json_wanted, one_line, report, say, show_json, show_table
from duly.cli.seasons import approvals, views
from duly.cli.seasons.loading import Account, After, Limit, Reason, Season, Token, act, ask
from duly.process.exit_codes import REFUSED

if TYPE_CHECKING:
    pass

commands = Commands()

Confirm = Annotated[bool, typer.Option("--confirm", help="Do it. Without this, it is a dry run.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="As `duly season review` lists it.")]


@commands.command()
def pay(
    season: Season,
    confirm: Confirm = False,
    without_held: Annotated[
        bool, typer.Option("--without-held", help="Pay though held events would change it.")
    ] = False,
    without_rulings: Annotated[
        bool, typer.Option("--without-rulings", help="Pay though rulings wait for `correct`.")
    ] = False,
    limit: Limit = 1000,
    token: Token = None,
) -> None:
    """Pay what the sealed standings earn, once. A dry run unless --confirm."""
    it = act(
        token,
        lambda seasons, who: seasons.pay(
            season,
            confirm=confirm,
            without_held=without_held,
            without_rulings=without_rulings,
            limit=limit,
            caller=who,
        ),
    )
    views.show_payout(it)


@commands.command()
def correct(
    season: Season,
    reason: Reason,
    confirm: Confirm = False,
    limit: Limit = 1000,
    token: Token = None,
) -> None:
    """Seal a new cutoff, and adjust the rewards to it. A dry run unless --confirm."""
    it = act(
        token,
        lambda seasons, who: seasons.correct(
            season, reason, confirm=confirm, limit=limit, caller=who
        ),
    )
    views.show_payout(it)


@commands.command()
def review(season: Season, limit: Limit = 1000, after: After = None) -> None:
    """Show whether the season is finished, and what waits for `approve` or `resolve`."""
    it = ask(lambda seasons: seasons.awaiting(season, after=after, limit=limit))
    if json_wanted.get():
        show_json(it)
    else:
        views.show_facts(it, "next", "held", "completion", "items")
        if it.items:
            print("\nitems:")
            views.show_rows(it.items, "sends")
        views.show_sends(it.items)
        if not after and (proposal := ask(lambda seasons: seasons.proposal(season, limit=20))):
            print("\nfor approval:")
            approvals.show_proposal(proposal)
        views.show_completion(it.completion)
    if it.held:
        say(one_line(f"the payout waits: {it.held.advice()}"))
    views.show_more(it.next)


@commands.command()
def resolve(
    season: Season,
    item: Id,
    verdict: Annotated[
        Literal["happened", "resend", "write_off"],
        typer.Option(help="The provider did it; it did not, so send it again; or give it up."),
    ],
    reason: Reason,
    token: Token = None,
) -> None:
    """Settle a provider's transfer that needs review."""
    it = act(token, lambda seasons, who: seasons.resolve(season, item, verdict, reason, caller=who))
    report(it, it.summary())


@commands.command()
def reconcile(season: Season) -> None:
    """Compare what is earned, what is recorded and what is held. Exits with 1 on a mismatch."""
    it = ask(lambda seasons: seasons.reconcile(season))
    report(it, it.summary())
    if not it.ok:
        raise typer.Exit(REFUSED)


@commands.command()
def explain(season: Season, account: Account) -> None:
    """Tell why an account got its rank and its reward."""
    it = ask(lambda seasons: seasons.explain(season, account))
    report(it, "\n".join(it.sentences))


wallet_commands = Commands(name="wallet", help="Show and spend rewards.", no_args_is_help=True)


@wallet_commands.command()
def show(account: Account, limit: Limit = 100, after: After = None) -> None:
    """Show an account's balances, and its history with the reason for each adjustment."""
    it = ask(lambda seasons: seasons.wallet(account, after=after, limit=limit))
    if json_wanted.get():
        show_json(it)
        return
    if it.balances:
        show_table([("REWARD", "BALANCE"), *it.balances.items()])
    else:
        say(f"{account} holds nothing")
    if it.withheld:
        print("\nwithheld while it is flagged:")
        views.show_rows(it.withheld)
    if it.put_off:
        print("\nto be taken from its next rewards:")
        show_table(list(it.put_off.items()))
    if it.entries:
        print("\nhistory:")
        views.show_rows(it.entries, "counterpart")
    if it.adjustments:
        print("\nadjustments:")
        rows = [
            (spell(a.at), a.season, a.reward, f"{a.amount:+}", views.parts(a) or "paid", a.reason)
            for a in it.adjustments
        ]
        show_table([("AT", "SEASON", "REWARD", "CHANGE", "RESULT", "REASON"), *rows])
    views.show_more(it.next)


@wallet_commands.command()
def spend(
    account: Account,
    reward: Annotated[str, typer.Argument(metavar="REWARD", help="Such as gems.")],
    amount: Annotated[int, typer.Argument(metavar="AMOUNT", help="A whole number.")],
    key: Annotated[str, typer.Option("--key", metavar="KEY", help="A repeat with it spends once.")],
    token: Token = None,
) -> None:
    """Spend from an account's wallet. Exits with 1 if it holds too little."""
    it = act(
        token, lambda seasons, who: seasons.spend(account, reward, amount, key=key, caller=who)
    )
    if it.replayed:
        say("the key was used before; this is the first answer")
    report(it, f"{account} spent {amount} {reward}, which left {it.balance}")
