"""DBOS: a workflow without steps for each job, on a queue that is polled every 10 ms."""

import asyncio
import time

from dbos import DBOS

from bench.method import TEXT, call_rate


async def run(url: str, count: int) -> dict[str, float]:
    """Enqueue in its two ways, then drain it all. A queue is served once it is registered."""
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    left, started = 2 * count, asyncio.Event()
    loop = asyncio.get_running_loop()

    @DBOS.workflow()
    async def noop(n: int, text: str) -> None:
        nonlocal left
        left -= 1
        if not left:
            loop.call_soon_threadsafe(started.set)

    def send(n: int) -> object:
        return DBOS.enqueue_workflow_async("jobs", noop, n, TEXT)

    DBOS.launch()
    try:
        rates = {"one": await call_rate(send, 1, count), "many": await call_rate(send, 64, count)}
        if left != 2 * count:
            raise RuntimeError("DBOS ran jobs before its drain was timed")
        await DBOS.register_queue_async("jobs", polling_interval_sec=0.01)
        # The second that it may take to notice the queue is not held against it.
        async with asyncio.timeout(120):
            while left == 2 * count:
                await asyncio.sleep(0.001)
            began = time.perf_counter()
            await started.wait()
            while await DBOS.list_workflows_async(status="PENDING", limit=1):
                await asyncio.sleep(0.01)
        return rates | {"drain": 2 * count / (time.perf_counter() - began)}
    finally:
        DBOS.destroy()
