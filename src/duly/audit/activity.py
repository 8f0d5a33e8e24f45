"""What all processes have done in the last hour or day, for charts."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from duly.engine.app import App
from duly.engine.meters import BOUNDS
from duly.engine.meters_ring import RINGS, load
from duly.model.errors import Misuse
from duly.model.time import SECOND, to_datetime


@dataclass(frozen=True, slots=True)
class Bucket:
    """`failed` counts attempts that failed or were lost. Lateness is in seconds, if any started."""

    start: datetime
    admitted: int
    completed: int
    failed: int
    lateness_p50: float | None
    lateness_p99: float | None


async def recent(app: App, window: str = "hour") -> list[Bucket]:
    """Return the "hour" by minutes or the "day" by quarter hours, oldest first and with no gap."""
    if window not in RINGS:
        raise Misuse(f"window must be {' or '.join(map(repr, RINGS))}")
    store = (await app.session()).store
    rings, _ = await load(store)
    return [
        _bucket(start, *rings[window].get(str(start), (0, 0, 0)))
        for start in RINGS[window].starts(await store.now())
    ]


def _bucket(start: int, admitted: int, completed: int, failed: int, *late: int) -> Bucket:
    at = to_datetime(start * SECOND)
    return Bucket(at, admitted, completed, failed, _quantile(late, 0.5), _quantile(late, 0.99))


def _quantile(counts: Sequence[int], fraction: float) -> float | None:
    """Interpolate within a histogram's bucket. Past the last bound, that bound is the answer."""
    if not any(counts):
        return None
    rank = fraction * sum(counts)
    for count, low, high in zip(counts, (0, *BOUNDS), BOUNDS, strict=False):
        if rank <= count:
            return low + (high - low) * rank / count
        rank -= count
    return BOUNDS[-1]
