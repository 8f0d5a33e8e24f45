"""`duly token`: creates, lists and revokes the bearer tokens of the HTTP API."""

from typing import Annotated

import typer

from duly.access import local_token, tokens
from duly.cli.core.command import Commands, complete, names_a_store
from duly.cli.core.loading import load_app
from duly.cli.core.options import read_duration, spell
from duly.cli.core.terminal import json_wanted, report, report_rows, say, show_json
from duly.model.caller import ROLES, Caller

commands = Commands(name="token", help="Give and take back access.", no_args_is_help=True)


@commands.command()
def create(
    caller: Annotated[str, typer.Argument(metavar="CALLER", help="The ID of who will use it.")],
    role: Annotated[
        list[str] | None,
        typer.Option(
            "--role",
            metavar="ROLE",
            help=f"One of {', '.join(sorted(ROLES))}; repeat for more. Default: client.",
        ),
    ] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Confine the caller to a tenant.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long it works: 12h, 90d.")
    ] = None,
) -> None:
    """Print a new token, once."""
    holder = Caller(caller, tenant, role or ["client"])
    lifetime = None if expires is None else read_duration(expires, "--expires")
    app = load_app(create_store=True)
    token, secret = complete(app, tokens.create(app, holder, lifetime))
    if json_wanted.get():
        show_json(token.to_dict() | {"token": secret})
    else:
        say(f"token {token.id} is created; keep it now, as it cannot be shown again")
        print(secret)


@commands.command(json=None)
def local() -> None:
    """Print your own token, which has every role. It is made if it is missing or revoked."""
    # A store that nobody named, and that is not there yet, is not the one that a server uses.
    app = load_app(create_store=names_a_store())
    print(complete(app, local_token.obtain(app)).text)


@commands.command("list")
def list_tokens() -> None:
    """List tokens, oldest first, without their secrets."""
    app = load_app()
    found = complete(app, tokens.listed(app))
    report_rows(
        [token.to_dict() for token in found],
        [("ID", "CALLER", "TENANT", "ROLES", "STATE", "EXPIRES"), *map(_row, found)],
        "there are no tokens; make one with: duly token create CALLER",
    )


@commands.command()
def revoke(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="As `duly token list` shows it.")],
) -> None:
    """Revoke a token. Every server refuses it within a second."""
    app = load_app()
    token = complete(app, tokens.revoke(app, token_id))
    report(token.to_dict(), f"token {token.id} is revoked")


def _row(token: tokens.Token) -> tuple[str, ...]:
    caller, expiry = token.caller, spell(token.expires_at) if token.expires_at else "never"
    names = caller.id, caller.tenant or "-", ",".join(sorted(caller.roles))
    return token.id, *names, token.state, expiry
