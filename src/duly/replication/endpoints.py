"""Where a node listens for its peers, and what it tells them to dial."""

import ipaddress
import os
import re
import socket

from duly.model.errors import Misuse

REMEDY = "set DULY_GOSSIP=HOST[:PORT] on that node to an address that the others can reach"
_ENDPOINT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]{1,253}))(?::([0-9]{1,5}))?")


def split(endpoint: str) -> tuple[str, int]:
    """The host and the port, which is 0 if none is given."""
    found = _ENDPOINT.fullmatch(endpoint)
    if not found or int(found[3] or 0) > 65535:
        raise Misuse("DULY_GOSSIP must be HOST or HOST:PORT, as in 10.0.0.5:7946 or [::1]")
    return found[1] or found[2], int(found[3] or 0)


def bind(host: str | None) -> tuple[socket.socket, str]:
    """A listening socket and its endpoint: by `DULY_GOSSIP`, else on `host`, else on loopback."""
    setting = os.environ.get("DULY_GOSSIP", "").strip()
    host, port = split(setting) if setting else (host or "127.0.0.1", 0)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        sock = socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        raise Misuse(
            f"cannot listen for other nodes on {host} port {port}: {error}; set DULY_GOSSIP to an"
            " address of this machine, with no port if several processes share the setting"
        ) from None
    # Connections inherit this. Without it a run of acknowledgements waits 40 ms.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host, port = sock.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = _own_address(family)
    return sock, f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _own_address(family: socket.AddressFamily) -> str:
    """A container's name resolves only inside it, and Debian's resolves to loopback."""
    name = socket.gethostname()
    try:
        found = [str(info[4][0]) for info in socket.getaddrinfo(name, None, family)]
    except OSError:
        return name
    addresses = map(ipaddress.ip_address, found)
    return next((str(a) for a in addresses if not (a.is_loopback or a.is_link_local)), name)
