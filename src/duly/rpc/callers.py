"""Who is the caller of a gRPC call."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import unquote

from duly.audit import tokens
from duly.engine.app import App
from duly.model.caller import LOCAL, Caller
from duly.model.errors import DulyError, Forbidden


class Unauthenticated(DulyError):
    """The call does not prove who makes it."""

    code = "request.unauthenticated"


class Gate:
    """Admits the holders of the `client` role or, while nothing guards the app, this machine."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._tokens = tokens.Verifier(app)

    async def identify(self, peer: str, metadata: Mapping[str, str]) -> Caller:
        """Return the caller, or refuse the call."""
        if text := tokens.presented(metadata.get("authorization", "")):
            if not (caller := await self._tokens.caller(text)):
                raise Unauthenticated("the token is wrong, expired or revoked; ask for a new one")
            if "client" not in caller.roles:
                raise Forbidden("this needs the role client; use a token that has it")
            return caller
        if self._app.authenticate is not None:
            raise Unauthenticated(
                "the app's authenticate reads HTTP requests alone; make a token with "
                "`duly token create CALLER`, and send the metadata authorization: Bearer TOKEN"
            )
        if await self._tokens.required():
            raise Unauthenticated("send the metadata authorization: Bearer TOKEN")
        if not _is_loopback(peer):
            raise Forbidden("only calls from this machine are served")
        if tokens.forwarded(metadata):
            raise Forbidden("a forwarded call is not local; connect directly, without a proxy")
        return LOCAL


def _is_loopback(peer: str) -> bool:
    """A peer is spelled `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    host = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
