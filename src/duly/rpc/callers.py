"""Who is the caller of a gRPC call."""

from collections.abc import Mapping
from urllib.parse import unquote

from duly.audit import tokens
from duly.engine.app import App
from duly.model.caller import LOCAL, Caller
from duly.model.errors import Forbidden, Unauthenticated
from duly.model.locality import forwarded, is_loopback


class Gate:
    """Admits the holders of the `client` role or, while nothing guards the app, this machine."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._tokens = tokens.Verifier(app)

    async def identify(self, peer: str, metadata: Mapping[str, str]) -> Caller:
        """Return the caller, or refuse the call."""
        if text := tokens.presented(metadata.get("authorization", "")):
            caller = await self._tokens.holder(text)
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
        if not is_loopback(_host(peer)):
            raise Forbidden("only calls from this machine are served")
        if forwarded(metadata):
            raise Forbidden("a forwarded call is not local; connect directly, without a proxy")
        return LOCAL


def _host(peer: str) -> str:
    """A peer is spelled `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
