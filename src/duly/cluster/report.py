"""The cluster as an operator is shown it."""

from collections import Counter
from datetime import datetime

from pydantic import BaseModel

from duly.cluster.port import View
from duly.model.time import to_datetime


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


class ClusterStatus(BaseModel):
    """`degraded` says why the coordinator cannot be reached. Nodes are referred to by ID.

    `partitions` has, for each queue, the primary and the standby of each of its 64 partitions.
    """

    coordinator: str
    degraded: str | None
    controller: str | None
    epoch: int
    nodes: list[NodeStatus]
    partitions: dict[str, list[tuple[str, str | None]]]


def report(coordinator: str, view: View, degraded: str | None = None) -> ClusterStatus:
    """Describe a view."""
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
        partitions={queue: list(partitions[queue]) for queue in sorted(partitions)},
    )
