"""What 1, 3 and 8 `duly worker` processes cost their store, and so how much one store carries."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import linear_regression

import psutil

from bench.engine import SLOTS
from bench.jobs import Job, app, noop
from bench.method import BULK, TEXT, row, scaled
from bench.server import Postgres, Redis, running_redis, running_server

NODES = (1, 3, 8)
COUNT = 15_000
FLOW = 500  # operations a second
AHEAD = timedelta(milliseconds=100)
SECONDS = 4
# For the nodes to find each other and share out the partitions.
SETTLING = 2
# No store admits fewer a second, so a drain is filled before it falls due.
SLOWEST_FILL = 7500
PATIENCE = 60


@dataclass(frozen=True)
class Load:
    """What a store did in some time."""

    seconds: float
    trips: float
    cpu: float

    def __sub__(self, other: "Load") -> "Load":
        return Load(self.seconds - other.seconds, self.trips - other.trips, self.cpu - other.cpu)

    def beyond(self, background: "Load") -> "Load":
        """Less what the background would have cost in the same time."""
        times = self.seconds / background.seconds
        return self - Load(0, background.trips * times, background.cpu * times)

    @property
    def cores(self) -> float:
        return self.cpu / self.seconds


def cpu_seconds(pid: int) -> float:
    """Of a process and its children. The scheduler's count is finer than psutil's 10 ms ticks."""
    parent = psutil.Process(pid)
    nanos = sum(
        int(thread.read_text().split()[0])
        for process in (parent, *parent.children())
        for thread in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    )
    ended = parent.cpu_times()
    return nanos / 1e9 + ended.children_user + ended.children_system


def so_far(server: Postgres | Redis) -> Load:
    return Load(time.perf_counter(), server.round_trips(), cpu_seconds(server.pid))


@contextmanager
def cluster(store: str, size: int) -> Iterator[None]:
    """Run so many nodes, and yield once all have started. Raise if one has died by the end."""
    command = [sys.executable, "-m", "duly", "worker", "bench.jobs:app"]
    command += ["--store", store, "--slots", str(SLOTS)]
    with tempfile.NamedTemporaryFile("a") as output, ExitStack() as stack:
        log, nodes = Path(output.name), []
        for _ in range(size):
            nodes.append(stack.enter_context(subprocess.Popen(command, stderr=output)))
        for node in nodes:
            stack.callback(node.terminate)
        deadline = time.monotonic() + PATIENCE
        while log.read_text().count("worker started") < size:
            if time.monotonic() > deadline or any(node.poll() is not None for node in nodes):
                raise RuntimeError(f"a node did not start:\n{log.read_text()}")
            time.sleep(0.1)
        time.sleep(SETTLING)
        yield
        if any(node.poll() is not None for node in nodes):
            raise RuntimeError(f"a node died:\n{log.read_text()}")


def idle(server: Postgres | Redis, seconds: float) -> Load:
    before = so_far(server)
    time.sleep(seconds)
    return so_far(server) - before


async def all_done() -> None:
    async with asyncio.timeout(PATIENCE):
        for state in ("accepted", "running"):
            while await app.search(state=state, limit=1):
                await asyncio.sleep(0.1)


async def drain(server: Postgres | Redis, count: int) -> Load:
    """From just before `count` operations fall due together, until they are done."""
    due = time.time() + 0.5 + count / SLOWEST_FILL
    jobs = [Job(n=n, text=TEXT) for n in range(BULK)]
    for _ in range(count // BULK):
        *_, last = await noop.defer_many(jobs, at=datetime.fromtimestamp(due, UTC))
    await asyncio.sleep(due - time.time() - 0.1)
    before = so_far(server)
    if time.time() > due:
        raise RuntimeError("the drain began before it could be measured; is the machine busy?")
    await last.result(timeout=PATIENCE)
    await all_done()
    return so_far(server) - before


async def flow(server: Postgres | Redis, count: int) -> Load:
    """From the first of `count` evenly spaced `defer` calls, until all are done."""
    before, calls = so_far(server), []
    for n in range(count):
        await asyncio.sleep(before.seconds + n / FLOW - time.perf_counter())
        calls.append(asyncio.create_task(noop.defer(Job(n=n, text=TEXT), delay=AHEAD)))
    *_, last = await asyncio.gather(*calls)
    await last.result(timeout=PATIENCE)
    await all_done()
    return so_far(server) - before


async def work(server: Postgres | Redis, url: str, count: int, timed: int) -> tuple[Load, Load]:
    app.store = url
    async with app:
        return await drain(server, count), await flow(server, timed)


def report(name: str, server: Postgres | Redis, scale: float) -> None:
    """Print the costs for each size of cluster, then what they imply."""
    seconds = max(SECONDS * scale, 1)
    count, timed = scaled(COUNT, scale), round(FLOW * seconds)
    idle(server, SETTLING)  # a server is busy for a moment after it starts
    empty = idle(server, seconds)
    idle_cores, flow_cores = [], []
    for size in NODES:
        with server.database() as url, cluster(url, size):
            resting = idle(server, seconds)
            drained, flowed = (
                load.beyond(resting) for load in asyncio.run(work(server, url, count, timed))
            )
        own, label = resting.beyond(empty), f"{name}, {size} node{'s' * (size > 1)}"
        row(
            f"{label}: an idle node, each second",
            f"{own.trips / own.seconds / size:.1f} round trips; {own.cores / size * 1e6:,.0f} µs",
        )
        for measure, load, n in (("drain", drained, count), (f"{FLOW} a second", flowed, timed)):
            row(
                f"{label}: {measure}, each operation",
                f"{load.trips / n:.3f} round trips; {load.cpu / n * 1e6:,.0f} µs; "
                f"one core at {(1 - resting.cores) * n / load.cpu:,.0f}/s",
            )
        idle_cores.append(resting.cores)
        flow_cores.append(resting.cores + flowed.cpu / timed * FLOW)
    for measure, cores in (("idle", idle_cores), (f"at {FLOW} a second", flow_cores)):
        slope, base = linear_regression(NODES, cores)
        limit = f"{(1 - base) / slope:,.0f}" if slope > 0 else "no growth measured"
        row(f"{name}: nodes that spend one core, {measure}", limit)


def main(_runs: int, scale: float) -> None:
    with running_redis() as redis:
        report("Redis", redis, scale)
    with running_server(shared_preload_libraries="pg_stat_statements") as postgres:
        report("PostgreSQL", postgres, scale)
