"""Celery on Redis, acknowledging late, with no result backend and no events."""

import itertools
import time
import warnings

from celery import Celery, signals
from celery.exceptions import SecurityWarning
from celery.worker import state

from bench.method import TEXT, blocking_rate

POOL = "solo"
PREFETCH = 0  # no limit


def run(url: str, count: int) -> dict[str, float]:
    """Enqueue one at a time, then drain them with one worker, timed from when it is ready."""
    app = Celery(broker=url)
    app.conf.update(
        task_acks_late=True,
        task_ignore_result=True,
        worker_prefetch_multiplier=PREFETCH,
        worker_disable_rate_limits=True,
        worker_enable_remote_control=False,
    )
    calls, times = itertools.count(1), {}

    @app.task(name="noop")
    def noop(n: int, text: str) -> None:
        if next(calls) == count:
            times["done"] = time.perf_counter()
            state.should_stop = 0  # the exit code

    @signals.worker_ready.connect
    def ready(**_) -> None:
        times["began"] = time.perf_counter()

    one = blocking_rate(lambda n: noop.delay(n, TEXT), count)
    warnings.simplefilter("ignore", SecurityWarning)  # of running as root
    app.Worker(
        pool_cls=POOL,
        concurrency=1,
        loglevel="ERROR",
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()
    return {"one": one, "drain": count / (times["done"] - times["began"])}
