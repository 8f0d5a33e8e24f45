"""How much unfinished work there is, by type and by lane, and how far a store counts it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# So many fair lanes are looked at, and beyond them those of a sample of operations.
LANES = 1000
SAMPLED = 200


class LaneDepth(NamedTuple):
    """What is due in a fair lane or, under the name "", outside any. `sample` is an operation in it."""

    lane: str
    due: int
    oldest_wait: int
    sample: str = ""


class Depth(NamedTuple):
    """The unfinished operations of a type. If `capped`, the counts may be too low."""

    type: str
    waiting: int  # for an attempt: due, due later, or behind another in a lane
    due: int
    running: int
    oldest_wait: int  # since the earliest fell due, or 0
    capped: bool
    asleep: int = 0  # workflows that wait for steps, a signal or a time, and so for no worker
    lanes: Sequence[LaneDepth] = ()  # the parts of `due`, the largest first


class SerialLane(NamedTuple):
    """A `serial_by` lane: the operation whose turn it is, and how many wait behind that."""

    first: str
    behind: int


def depth_of(
    name: str, waiting: int, running: int, capped: bool, asleep: int, parts: Iterable[LaneDepth]
) -> Depth:
    """Add up what is due of a type. A lane may come as one part for each rank."""
    lanes: dict[str, LaneDepth] = {}
    for part in parts:
        if same := lanes.get(part.lane):
            wait = max(same.oldest_wait, part.oldest_wait)
            lanes[part.lane] = same._replace(due=same.due + part.due, oldest_wait=wait)
        elif part.due:
            lanes[part.lane] = part
    found = sorted(lanes.values(), key=lambda it: (-it.due, it.lane))
    due, wait = sum(it.due for it in found), max((it.oldest_wait for it in found), default=0)
    return Depth(name, waiting, due, running, wait, capped, asleep, tuple(found))
