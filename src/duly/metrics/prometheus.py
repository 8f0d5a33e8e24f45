"""The meters and the store's backlog, in Prometheus's text format."""

import asyncio
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from duly import overview
from duly.engine.app import App, runtime_of
from duly.engine.support.meters import BOUNDS, MAX_TYPES, Reading
from duly.model.caller import LOCAL
from duly.model.errors import StoreError
from duly.store.failures import FailureKind

log = logging.getLogger("duly.metrics")

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
STORE_SECONDS = 2

_COUNTERS = {
    "admissions": ("Operations stored.", ["type"]),
    "endings": ("Operations that ended.", ["type", "state"]),
    "attempts": ("Attempts whose result was stored.", ["type", "result"]),
    "lost_leases": ("Attempts whose lease was found to have run out.", ["type"]),
    "stale_writes": ("Results that the store refused, as their fence had moved.", ["type"]),
    "store_errors": ("Calls that the store failed.", ["call"]),
    "failovers": ("Times that this node took partitions from nodes that had gone.", []),
    "elections": ("Times that this node became the controller.", []),
}
_HISTOGRAMS = {
    "lateness": ("From an attempt's due time to its claim.", "type"),
    "duration": ("From a handler's start to its end.", "type"),
    "store_latency": ("From a call on the store to its answer.", "call"),
}
_ENDS = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
_started = time.time()


def _start_again() -> None:
    global _started
    _started = time.time()


os.register_at_fork(after_in_child=_start_again)


class Stock(NamedTuple):
    """What the store says of itself. Without a `backlog`, it gave no answer."""

    backlog: Sequence[overview.Backlog] | None = None
    purge_lag: float = 0
    failures: Sequence[tuple[FailureKind, int]] = ()


async def stock(app: App) -> Stock:
    """Ask the store, for as long as a scrape can wait."""
    try:
        async with asyncio.timeout(STORE_SECONDS):
            backlog = await overview.backlog(app, LOCAL)
            failures = await (await runtime_of(app).store()).failure_counts()
            lag = (await overview.purging(app, LOCAL)).seconds
            return Stock(backlog, lag, sorted(failures.items()))
    except (StoreError, TimeoutError) as error:
        log.warning("a scrape goes without the backlog: %s", str(error) or "no answer in time")
        return Stock()


@dataclass(frozen=True, slots=True)
class Scrape:
    """One answer to Prometheus. Without a `backlog`, it says that the store is down."""

    reading: Reading
    backlog: Sequence[overview.Backlog] | None
    purge_lag: float = 0
    failures: Sequence[tuple[FailureKind, int]] = ()

    def text(self) -> bytes:
        """Write it as `MEDIA_TYPE`."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Yield each metric."""
        by_name: defaultdict[str, Reading] = defaultdict(dict)
        for key, number in self.reading.items():
            by_name[key[0]][key[1:]] = number
        for name, (text, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"duly_{name}", text, labels=labels)
            for values, number in sorted(by_name[name].items()):
                counter.add_metric(values, number)
            yield counter
        for name, (text, label) in _HISTOGRAMS.items():
            yield _histogram(f"duly_{name}_seconds", text, label, by_name[name])
        yield GaugeMetricFamily("duly_start_time_seconds", "When this process started.", _started)
        degraded = self.reading.get(("degraded",), 0)
        yield GaugeMetricFamily("duly_degraded", "Nodes without their coordinator.", degraded)
        up = self.backlog is not None
        yield GaugeMetricFamily("duly_store_up", "Whether the store answered this scrape.", up)
        yield from _depths((self.backlog or ())[:MAX_TYPES])
        text = "Dead letters and failed operations that nobody has replayed or dismissed."
        failures = GaugeMetricFamily("duly_needs_attention", text, labels=FailureKind._fields)
        for kind, count in self.failures[: 2 * MAX_TYPES]:
            failures.add_metric(kind, count)
        yield failures
        if up:
            text = "How long the oldest thing to purge has been due."
            yield GaugeMetricFamily("duly_purge_lag_seconds", text, self.purge_lag)


def _histogram(name: str, text: str, label: str, numbers: Reading) -> Metric:
    histogram = HistogramMetricFamily(name, text, labels=[label])
    for value in sorted({key[0] for key in numbers}):
        counts = accumulate(numbers[value, str(index)] for index in range(len(_ENDS)))
        histogram.add_metric([value], list(zip(_ENDS, counts, strict=True)), numbers[value, "sum"])
    return histogram


def _depths(rows: Sequence[overview.Backlog]) -> tuple[Metric, ...]:
    depth = GaugeMetricFamily(
        "duly_depth", "Operations that are queued or running.", labels=["queue", "type", "phase"]
    )
    wait = GaugeMetricFamily(
        "duly_oldest_wait_seconds", "How long the oldest has been due.", labels=["queue", "type"]
    )
    asleep = GaugeMetricFamily(
        "duly_waiting_workflows",
        "Workflows that wait for steps, a signal or a time.",
        labels=["queue", "type"],
    )
    held = GaugeMetricFamily(
        "duly_held_back",
        "1 for each thing that stops a type, or that its oldest operation waits for.",
        labels=["queue", "type", "by"],
    )
    for row in rows:
        later = row.waiting - row.due - row.paused
        phases = {"scheduled": later, "due": row.due, "paused": row.paused, "running": row.running}
        for kind in sorted({it.kind for it in row.held_by}):
            held.add_metric([row.queue, row.type, kind], 1)
        for phase, count in phases.items():
            depth.add_metric([row.queue, row.type, phase], count)
        wait.add_metric([row.queue, row.type], row.oldest_wait)
        asleep.add_metric([row.queue, row.type], row.asleep)
    return depth, wait, asleep, held
