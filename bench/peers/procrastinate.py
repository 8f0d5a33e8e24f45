"""Procrastinate on its asynchronous psycopg pool."""

import time

from procrastinate import App, PsycopgConnector

from bench.method import BULK, TEXT, call_rate

# It claims one job with each query, so more only lets completions overlap.
CONCURRENCY = 30


async def run(url: str, count: int) -> dict[str, float]:
    """Enqueue in each of the three ways, then drain it all with one worker."""
    app = App(connector=PsycopgConnector(conninfo=url, min_size=8, max_size=8))

    @app.task(name="noop")
    async def noop(n: int, text: str) -> None:
        pass

    jobs = [{"n": n, "text": TEXT} for n in range(BULK)]
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        rates = {
            "one": await call_rate(lambda n: noop.defer_async(n=n, text=TEXT), 1, count),
            "many": await call_rate(lambda n: noop.defer_async(n=n, text=TEXT), 64, count),
            "bulk": BULK * await call_rate(lambda _: noop.batch_defer_async(*jobs), 1, 1),
        }
        await app.connector.execute_query_async("ANALYZE")
        began = time.perf_counter()
        await app.run_worker_async(concurrency=CONCURRENCY, wait=False)
        seconds = time.perf_counter() - began
        done = len(list(await app.job_manager.list_jobs_async(status="succeeded")))
        if done != 2 * count + BULK:
            raise RuntimeError(f"Procrastinate finished {done} of {2 * count + BULK} jobs")
        return rates | {"drain": done / seconds}
