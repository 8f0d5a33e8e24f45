"""`Cluster`: makes this process a node, and tells how the cluster stands."""

from collections import Counter
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from duly.cluster import roll
from duly.cluster.node import Node, coordinator_for
from duly.cluster.port import CoordinatorUnavailable, View
from duly.engine.app import App, runtime_of
from duly.engine.support.sync import twin
from duly.engine.worker.worker import Worker
from duly.model.caller import Caller, as_caller
from duly.model.errors import Forbidden
from duly.model.time import SECOND, to_datetime

_RECENT = 3600 * SECOND


class NodeStatus(BaseModel):
    """A node, the timers in its wheel, and how many partitions it is primary and standby for."""

    id: str
    name: str
    worker_id: int
    address: str | None
    queues: list[str]
    wheel: int
    started_at: datetime
    primaries: int
    standbys: int


class Departure(BaseModel):
    """A node that `left` when it was told to stop, or was `lost`: it died, froze or was cut off.

    A lost node was last heard of at `last_seen_at`, and may have run for 10 seconds more.
    """

    id: str
    name: str
    address: str | None
    queues: list[str]
    how: Literal["left", "lost"]
    started_at: datetime
    last_seen_at: datetime


class ClusterStatus(BaseModel):
    """`degraded` says why the coordinator cannot be reached. Nodes are referred to by ID.

    `partitions` has, for each queue, the primary and the standby of each of its 64 partitions.
    `departures` are the last day's, latest first, and `recently_lost` counts the last hour's losses.
    """

    coordinator: str
    degraded: str | None
    controller: str | None
    epoch: int
    nodes: list[NodeStatus]
    departures: list[Departure]
    recently_lost: int
    partitions: dict[str, list[tuple[str, str | None]]]


class Cluster:
    """The processes that share an app's store. `duly serve` and `duly worker` join by themselves."""

    def __init__(self, app: App) -> None:
        self._runtime = runtime_of(app)

    def node(
        self,
        worker: Worker | None = None,
        *,
        name: str | None = None,
        address: str | None = None,
        host: str | None = None,
    ) -> Node:
        """Return a node to run with `async with`, which takes its share of `worker`'s timers.

        `name` and `address` are for people; the name is the host and process ID by default.
        `host` is where it listens for other nodes if the app replicates data; loopback by default.
        """
        return Node(self._runtime, worker, name, address, host)

    async def status(self, *, caller: Caller | str | None = None) -> ClusterStatus:
        """Read the nodes and partitions. With the coordinator down, give the last that is known."""
        (operator := as_caller(caller)).require("operator")
        if operator.tenant is not None:
            raise Forbidden(
                "the cluster serves every tenant; ask as an operator that has no tenant"
            )
        session = await self._runtime.session()
        node: Node | None = self._runtime.features.get(Node)
        now, degraded = await session.store.now(), None
        kept = node.readers if node else {}
        coordinator = kept.get(session) or coordinator_for(session)
        try:
            view = await coordinator.view()
        except CoordinatorUnavailable as error:
            view, degraded = node.view if node else View(), str(error)
        finally:
            if session not in kept:  # also if the node has ended meanwhile
                await coordinator.close()
        if degraded or not view.members:
            await session.store.check_writable()  # which would be the graver cause of either
        members = {member.id for member in view.members}
        gone = await roll.departed(
            session.store, now, members, None if degraded else coordinator.name
        )
        return _describe(coordinator.name, view, degraded, gone, now)

    @property
    def degraded(self) -> str | None:
        """Why this process's node cannot reach the coordinator, if it cannot."""
        node: Node | None = self._runtime.features.get(Node)
        return node.degraded if node else None

    status_sync = twin(status)


def _describe(
    coordinator: str, view: View, degraded: str | None, gone: list[roll.RollEntry], now: int
) -> ClusterStatus:
    partitions = view.assignment.partitions
    seats = [each for queue in partitions.values() for each in queue]
    primaries = Counter(each.primary for each in seats)
    standbys = Counter(each.standby for each in seats)
    nodes = [
        NodeStatus(
            id=member.id,
            name=member.name,
            worker_id=member.worker_id,
            address=member.address,
            queues=list(member.queues),
            wheel=member.wheel,
            started_at=to_datetime(member.started_at),
            primaries=primaries[member.id],
            standbys=standbys[member.id],
        )
        for member in view.members
    ]
    return ClusterStatus(
        coordinator=coordinator,
        degraded=degraded,
        controller=view.controller,
        epoch=view.assignment.epoch,
        nodes=nodes,
        departures=[_departure(entry) for entry in gone],
        recently_lost=sum(not entry.left and now - entry.seen < _RECENT for entry in gone),
        partitions={queue: list(partitions[queue]) for queue in sorted(partitions)},
    )


def _departure(entry: roll.RollEntry) -> Departure:
    return Departure(
        id=entry.member.id,
        name=entry.member.name,
        address=entry.member.address,
        queues=list(entry.member.queues),
        how="left" if entry.left else "lost",
        started_at=to_datetime(entry.member.started_at),
        last_seen_at=to_datetime(entry.seen),
    )
