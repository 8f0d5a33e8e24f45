"""An assignment as text. Every node reads it every second, so it names each node only once."""

from functools import lru_cache

import msgspec

from duly.cluster.port import Assignment, Seats


class _Packed(msgspec.Struct):
    epoch: int
    nodes: list[str]
    queues: dict[str, list[tuple[int, int | None]]]  # seats, as positions in `nodes`


def pack(assignment: Assignment) -> str:
    positions: dict[str, int] = {}

    def position(node: str) -> int:
        return positions.setdefault(node, len(positions))

    queues = {
        queue: [(position(a), None if b is None else position(b)) for a, b in seats]
        for queue, seats in assignment.partitions.items()
    }
    return msgspec.json.encode(_Packed(assignment.epoch, list(positions), queues)).decode()


@lru_cache(maxsize=4)
def unpack(text: str) -> Assignment:
    """No text stands for the assignment before the first."""
    if not text:
        return Assignment()
    packed = msgspec.json.decode(text, type=_Packed)
    nodes = packed.nodes
    partitions = {
        queue: tuple(Seats(nodes[a], None if b is None else nodes[b]) for a, b in seats)
        for queue, seats in packed.queues.items()
    }
    return Assignment(packed.epoch, partitions)
