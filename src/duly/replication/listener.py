"""Listens for other nodes: binds the address, answers peers, and refuses everyone else."""

import asyncio
import ipaddress
import logging
import os
import re
import socket
from collections.abc import Awaitable, Callable

from duly.crdt import MalformedState
from duly.model.errors import DulyError, Misuse
from duly.replication.protocol import REQUEST, Channel, Request, Traffic, Unacceptable, decode

log = logging.getLogger("duly.replication")

MAX_STRANGERS = 128
GREETING_SECONDS = 5
REMEDY = "set DULY_GOSSIP=HOST[:PORT] on that node to an address that the others can reach"
_ENDPOINT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]{1,253}))(?::([0-9]{1,5}))?")


def count_refusal(traffic: Traffic, error: Exception) -> None:
    """The 1st, 2nd, 4th, 8th and so on are logged, so that no stranger fills the log."""
    traffic.refused += 1
    if traffic.refused.bit_count() == 1:
        reason = error if isinstance(error, Unacceptable) else "its key or its state is malformed"
        log.warning("refused gossip (%d so far): %s", traffic.refused, reason)


class Listener:
    """A refusal ends the connection, since nothing after it can be trusted."""

    def __init__(
        self, key: bytes, node: str, answer: Callable[[Request], Awaitable[bytes]], traffic: Traffic
    ) -> None:
        self._key, self._node, self._answer, self._traffic = key, node, answer, traffic
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._strangers: dict[asyncio.StreamWriter, None] = {}  # oldest first

    async def start(self, sock: socket.socket) -> None:
        self._server = await asyncio.start_server(self._accept, sock=sock)

    def close(self) -> None:
        self._server.close()
        for task, writer in self._connections.items():
            writer.transport.abort()
            task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._strangers) >= MAX_STRANGERS:  # a peer proves itself at once, so is the newest
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.transport.abort()
        self._strangers[writer] = None
        # Or the connection of a machine that has vanished is kept for ever.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        task = asyncio.create_task(self._serve(reader, writer))
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            channel = await self._greet(reader, writer)
            while True:
                reply = await self._answer(decode(REQUEST, await channel.receive()))
                self._traffic.sent += channel.send(reply)
                await writer.drain()
        except (Unacceptable, MalformedState, Misuse) as error:
            count_refusal(self._traffic, error)
        except (OSError, EOFError):
            pass  # the peer dials again when it has something to say
        except DulyError as error:
            log.warning("could not answer a peer: %s", error)
        finally:
            writer.transport.abort()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Channel:
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                return await Channel.open(reader, writer, self._key, self._node, dialled=False)
        except (OSError, EOFError):
            raise Unacceptable("it did not prove itself") from None
        finally:
            self._strangers.pop(writer, None)


def split_endpoint(endpoint: str) -> tuple[str, int]:
    """The host and the port, which is 0 if none is given."""
    found = _ENDPOINT.fullmatch(endpoint)
    if not found or int(found[3] or 0) > 65535:
        raise Misuse("DULY_GOSSIP must be HOST or HOST:PORT, as in 10.0.0.5:7946 or [::1]")
    return found[1] or found[2], int(found[3] or 0)


def bind(host: str | None) -> tuple[socket.socket, str]:
    """A listening socket and its endpoint: by `DULY_GOSSIP`, else on `host`, else on loopback."""
    setting = os.environ.get("DULY_GOSSIP", "").strip()
    host, port = split_endpoint(setting) if setting else (host or "127.0.0.1", 0)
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
