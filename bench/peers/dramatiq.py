"""Dramatiq on Redis, with no result backend. It always acknowledges after the actor returns."""

import itertools
import threading
import time

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from bench.method import TEXT, blocking_rate

THREADS = 1
# What `dramatiq_queue_prefetch` sets. The consumer sleeps whenever it holds so many.
PREFETCH = 10_000


def run(url: str, count: int) -> dict[str, float]:
    """Enqueue one at a time, then drain them with one worker."""
    acks, done = itertools.count(1), threading.Event()

    class Counting(dramatiq.Middleware):
        def after_ack(self, broker, message) -> None:
            if next(acks) == count:
                done.set()

    broker = RedisBroker(url=url)
    broker.add_middleware(Counting())

    @dramatiq.actor(broker=broker)
    def noop(n: int, text: str) -> None:
        pass

    one = blocking_rate(lambda n: noop.send(n, TEXT), count)
    worker = dramatiq.Worker(broker, worker_threads=THREADS, worker_timeout=100)
    worker.queue_prefetch = PREFETCH
    began = time.perf_counter()
    worker.start()
    finished = done.wait(120)
    seconds = time.perf_counter() - began
    worker.stop()
    if not finished:
        raise RuntimeError(f"Dramatiq did not finish {count} jobs")
    return {"one": one, "drain": count / seconds}
