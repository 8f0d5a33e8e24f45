"""Waits until enough nodes have answered a request."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from duly.model.errors import DulyError, Misuse
from duly.replication.link import Answer, PeerLink

Consistency: TypeAlias = Literal["local", "majority", "all"]

_RECOUNT_SECONDS = 0.05


class ConsistencyTimeout(DulyError, TimeoutError):
    """Too few nodes answered in time. A write stands on this node, and goes on spreading."""

    code = "replication.timeout"


def check(consistency: Consistency) -> None:
    if consistency not in get_args(Consistency):
        raise Misuse(f'consistency must be "local", "majority" or "all", not {consistency!r}')


@dataclass(slots=True)
class Peers:
    """The other replicas, by ID. `member` is false once this node has left them."""

    expected: Callable[[], bool]
    links: dict[str, PeerLink] = field(default_factory=dict)
    seen: bool = False
    member: bool = True

    @property
    def known(self) -> bool:
        return self.seen or (self.member and not self.expected())

    def needed(self, consistency: Consistency) -> int:
        """How many peers must answer. A node that has left takes its copy with it, so has no vote."""
        peers = len(self.links)
        if consistency == "all":
            return peers
        return min((peers + self.member) // 2 + 1 - self.member, peers)


@dataclass(slots=True)
class Quorum:
    """One request. Nodes that join meanwhile are asked too, and those that leave cease to count."""

    peers: Peers
    request: bytes
    asked: dict[str, Answer] = field(default_factory=dict)
    _answered: set[str] = field(default_factory=set)

    def ask(self) -> None:
        """Send it to each peer that has neither answered nor yet failed to."""
        for node, link in self.peers.links.items():
            if node not in self.asked and node not in self._answered:
                self.asked[node] = link.send(self.request)

    async def reach(
        self,
        consistency: Consistency,
        timeout: float,
        accept: Callable[[bytes], Awaitable[bool]] | None = None,
    ) -> None:
        """`accept` takes each reply of a read, and says whether it counts."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while not self._reached(consistency):
            if (left := deadline - loop.time()) <= 0:
                raise ConsistencyTimeout(self._explain(consistency, timeout, accept is None))
            self.ask()
            pause = min(left, _RECOUNT_SECONDS)
            if useful := [a for a in self.asked.values() if not a.done() or a.result() is not None]:
                await asyncio.wait(useful, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            else:
                await asyncio.sleep(pause)
            for node in [node for node, answer in self.asked.items() if answer.done()]:
                reply = self.asked.pop(node).result()
                if reply is not None and (accept is None or await accept(reply)):
                    self._answered.add(node)

    def _reached(self, consistency: Consistency) -> bool:
        answers = len(self._answered & self.peers.links.keys())
        return self.peers.known and answers >= self.peers.needed(consistency)

    def _explain(self, consistency: Consistency, timeout: float, write: bool) -> str:
        links = self.peers.links
        silent = sorted(repr(links[node].member.name) for node in links.keys() - self._answered)
        cause = (
            f"no answer from {', '.join(silent[:5])}{' and others' if len(silent) > 5 else ''}"
            if self.peers.known
            else "this node has yet to learn who the members are"
        )
        stands = "the write stands here and will spread, so do not repeat it; " if write else ""
        return (
            f'"{consistency}" was not reached within {timeout:g} s: {cause}; {stands}'
            "see `duly cluster`, or allow a longer timeout"
        )
