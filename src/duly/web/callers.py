"""Who is the caller of a request, and what that caller may reach."""

import ipaddress
import re
from collections.abc import Callable
from typing import TypeAlias

from starlette.requests import Request

from duly.model.caller import LOCAL, Caller
from duly.web.problems import Forbidden

Identify: TypeAlias = Callable[[Request], Caller]

ANONYMOUS = Caller("anonymous", roles=())
_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([^:\[\]]+))(?::[0-9]{1,5})?")
_FORWARDING = ("forwarded", "x-forwarded", "x-real-ip", "via")


def anonymous(request: Request) -> Caller:
    """A mounted app cannot tell its callers apart."""
    return ANONYMOUS


def local(request: Request) -> Caller:
    """Trust a request that came straight from this machine, and not from another site's page."""
    headers = request.headers
    if request.client is None or not is_loopback(request.client.host):
        raise Forbidden("only requests from this machine are served")
    if any(name.startswith(_FORWARDING) for name in headers):
        raise Forbidden("a forwarded request is not local; connect directly, without a proxy")
    host = ",".join(headers.getlist("host")).lower()
    parts = _HOST.fullmatch(host)
    if not parts or not is_loopback(parts[1] or parts[2]):
        raise Forbidden("the Host header names another machine; use localhost or 127.0.0.1")
    foreign_origin = any(origin != f"http://{host}" for origin in headers.getlist("origin"))
    if foreign_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise Forbidden("a page of another origin sent this request; open the address directly")
    return LOCAL


def is_loopback(host: str) -> bool:
    """Whether a host is this machine by its very spelling. No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require(caller: Caller, role: str | None) -> None:
    """Refuse a caller who lacks the role that an endpoint asks for."""
    if not holds(caller, role):
        raise Forbidden(f"this needs the role {role}; use `duly serve` or the command line")


def holds(caller: Caller, role: str | None) -> bool:
    """Whether the caller has the role, if one is asked for."""
    return role is None or role in caller.roles
