"""Draining and enqueueing in this checkout, beside the last release.

A few percent would be lost in the machine's changes of speed. So the two take turns in short bursts,
and each burst is compared with its neighbour alone.
"""

import math
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import duly
from bench import engine, stores
from bench.method import isolated, new_process, on_uvloop, row, scaled
from bench.server import execute
from tests.support.release import Release

CHOICES = {"stores": tuple(stores.NAMES)}
TURNS = 8  # on each pair of fresh stores
COUNT = 8000
SINGLES = 192
Side = Callable[..., float]


def _duly_file() -> Path:
    return Path(duly.__file__)


@contextmanager
def imported_from(source: Path) -> Iterator[None]:
    """Have the processes that `isolated` starts import Duly from `source`."""
    sys.path.insert(0, str(source))
    try:
        assert isolated(_duly_file).is_relative_to(source), "the wrong Duly was imported"
        yield
    finally:
        sys.path.remove(str(source))


@contextmanager
def _side(fresh: stores.Fresh, source: Path) -> Iterator[Side]:
    """Yield a way to take a measure with that copy of Duly, in its own process and store."""
    with fresh() as url, new_process() as call:
        with imported_from(source):
            call(_duly_file)

        def take(measure: Callable[..., Any], *arguments: int) -> float:
            if measure is engine.drain and url.startswith("postgres"):
                execute(url, "ANALYZE")
            return call(measure, url, *arguments)

        yield take


def _ratios(now: Side, then: Side, scale: float) -> dict[str, list[float]]:
    count, ratios = scaled(COUNT, scale), defaultdict(list)
    cycle = {"enqueue in bulk": (engine.bulk, count), "drain": (engine.drain, count)}
    calls = {
        "enqueue, one at a time": (engine.enqueue, 1, scaled(SINGLES, scale, 64)),
        "enqueue, 64 callers": (engine.enqueue, 64, count // 2),
    }
    for measures in (cycle, calls):  # no drain comes after the calls, whose backlog stays
        for turn in range(TURNS):
            for name, measure in measures.items():
                rates = {side: side(*measure) for side in ((now, then), (then, now))[turn % 2]}
                ratios[name].append(rates[now] / rates[then])
    return ratios


def _report(measure: str, ratios: list[float]) -> None:
    """Takes each run's ratio. The range holds their true median about 19 times in 20."""
    ratios, outside = sorted(ratios), int(len(ratios) / 2 - math.sqrt(len(ratios)))
    low, high = ratios[outside], ratios[-1 - outside]
    row(measure, f"{statistics.median(ratios):.2f} times the release ({low:.2f} to {high:.2f})")


def _compare(store: str, sources: tuple[Path, Path], runs: int, scale: float) -> None:
    ratios = defaultdict(list)
    with ExitStack() as servers:
        fresh = [servers.enter_context(stores.as_usual(store)) for _ in sources]
        for _ in range(runs):
            fresh.reverse()  # in case one server is the faster
            with _side(fresh[0], sources[0]) as now, _side(fresh[1], sources[1]) as then:
                for name, turns in _ratios(now, then, scale).items():
                    ratios[name].append(statistics.median(turns))
    for name, taken in ratios.items():
        _report(f"{stores.NAMES[store]}: {name}", taken)


def main(runs: int, scale: float, stores: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, on_uvloop():
        sources = Path(__file__).parents[1] / "src", Release(Path(folder)).source
        for store in stores:
            _compare(store, sources, runs, scale)
