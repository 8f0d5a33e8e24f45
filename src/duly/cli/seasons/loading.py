"""Finds the app's `Seasons` for a command, and names what the commands share."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from duly.access import tokens
from duly.cli.core.command import complete
from duly.cli.core.loading import load_app
from duly.engine.app import runtime_of
from duly.model.caller import LOCAL, Caller
from duly.model.errors import Forbidden

if TYPE_CHECKING:
    from duly.seasons import Seasons

T = TypeVar("T")

Season = Annotated[str, typer.Argument(metavar="SEASON", help="The season's name.")]
Account = Annotated[str, typer.Argument(metavar="ACCOUNT", help="As its events name it.")]
Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="Why. It is kept.")]
Limit = Annotated[int, typer.Option("--limit", min=1, metavar="N", help="How many to list.")]
After = Annotated[
    str | None, typer.Option("--after", metavar="CURSOR", help="As the page before said.")
]
Token = Annotated[
    str | None, typer.Option("--token", metavar="TOKEN", help="Of who acts. Default: local.")
]


def ask(work: Callable[["Seasons"], Awaitable[T]], *, create_store: bool = False) -> T:
    """Do the work with the app's `Seasons`, which has its hooks, or else with a plain one."""
    from duly.seasons import Seasons

    app = load_app(create_store=create_store)
    return complete(app, work(runtime_of(app).features.get(Seasons) or Seasons(app)))


def act(
    token: str | None,
    work: Callable[["Seasons", Caller], Awaitable[T]],
    *,
    create_store: bool = False,
) -> T:
    """Do work that changes something, as the holder of `--token`, or else as `local`."""

    async def as_its_holder(seasons: "Seasons") -> T:
        if token is None:
            return await work(seasons, LOCAL)
        if caller := await tokens.Verifier(seasons.app).caller(token.strip()):
            return await work(seasons, caller)
        raise Forbidden(
            "the token is wrong, expired or revoked; "
            "make one with: duly token create CALLER --role operator"
        )

    return ask(as_its_holder, create_store=create_store)
