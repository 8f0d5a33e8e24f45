"""SAQ on Redis, keeping no finished job. A job stays in its active list until it ends."""

import asyncio
import itertools
import time

from saq import Queue, Status, Worker

from bench.method import TEXT, WARM_UP, warm_rate

CONCURRENCY = 30


class BareWorker(Worker):
    async def upkeep(self) -> list[asyncio.Task[None]]:
        """None: the first sweep takes jobs that are just starting for stuck ones."""
        return []


async def run(url: str, count: int) -> dict[str, float]:
    """Enqueue one at a time, then drain them with one worker."""
    queue, completions, done = Queue.from_url(url), itertools.count(1), asyncio.Event()

    async def noop(_context, n: int, text: str) -> None:
        pass

    async def counting(context) -> None:
        if context["job"].status == Status.COMPLETE and next(completions) == count:
            done.set()

    one = await warm_rate(
        lambda n: queue.enqueue("noop", n=n, text=TEXT, ttl=-1), 1, count - WARM_UP
    )
    worker = BareWorker(
        queue,
        [("noop", noop)],
        concurrency=CONCURRENCY,
        after_process=counting,
        dequeue_timeout=0.2,
        shutdown_grace_period_s=1,
    )
    began = time.perf_counter()
    working = asyncio.create_task(worker.start())
    await asyncio.wait_for(done.wait(), 120)
    seconds = time.perf_counter() - began
    await worker.stop()
    await working
    await queue.disconnect()
    return {"one": one, "drain": count / seconds}
