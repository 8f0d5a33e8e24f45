"""What 1 and 8 `duly worker` processes cost their store, beside one of the last release."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import psutil

from bench.engine import SLOTS
from bench.jobs import Job, app, noop
from bench.method import BULK, TEXT, alternate, isolated, row, scaled
from bench.release import imported_from
from bench.server import Postgres, Redis, running_redis, running_server
from tests.support.release import Release

MANY = 8  # nodes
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
def cluster(store: str, size: int, source: Path) -> Iterator[None]:
    """Run so many nodes, and yield once all have started. Raise if one has died by the end."""
    command = [sys.executable, "-m", "duly", "worker", "bench.jobs:app"]
    command += ["--store", store, "--slots", str(SLOTS)]
    variables = os.environ | {"PYTHONPATH": str(source)}
    with tempfile.NamedTemporaryFile("a") as output, ExitStack() as stack:
        log, nodes = Path(output.name), []
        for _ in range(size):
            node = subprocess.Popen(command, stderr=output, env=variables)
            nodes.append(stack.enter_context(node))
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


def run(server: Postgres | Redis, source: Path, size: int, scale: float) -> dict[str, float]:
    """Microseconds of the server's CPU: for an idle node each second, and for each operation."""
    seconds = max(SECONDS * scale, 1)
    count, timed = scaled(COUNT, scale), round(FLOW * seconds)
    with imported_from(source), server.database() as url:
        empty = idle(server, 1)
        with cluster(url, size, source):
            resting = idle(server, seconds / 2)
            loads = isolated(work, server, url, count, timed)
    drained, flowed = (load.beyond(resting) for load in loads)
    return {
        "idle": resting.beyond(empty).cores / size * 1e6,
        "drain": drained.cpu / count * 1e6,
        "flow": flowed.cpu / timed * 1e6,
        "trips": flowed.trips / timed,
    }


def report(name: str, server: Postgres | Redis, release: Path, runs: int, scale: float) -> None:
    """Print the costs for each size of cluster, and for one node of the last release."""
    ours = Path(__file__).parents[1] / "src"
    rivals = {
        "1 node of the release": partial(run, server, release, 1, scale),
        "1 node": partial(run, server, ours, 1, scale),
        f"{MANY} nodes": partial(run, server, ours, MANY, scale),
    }
    medians = alternate(runs, **rivals)
    for label, it in medians.items():
        steady = f"one of {FLOW} a second {it['flow']:,.0f} µs in {it['trips']:.1f} round trips"
        rest = f"one in a drain {it['drain']:,.0f} µs; an idle node {it['idle']:,.0f} µs a second"
        row(f"{name}, {label}", f"{steady}; {rest}")
    then, one, many = (it["flow"] for it in medians.values())
    row(
        f"{name}, one of {FLOW} a second",
        f"{one / then:.2f} times the release; {MANY} nodes {many / one:.2f} times one",
    )


def main(runs: int, scale: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        release = Release(Path(folder)).source
        with running_redis() as redis:
            report("Redis", redis, release, runs, scale)
        with running_server(shared_preload_libraries="pg_stat_statements") as postgres:
            report("PostgreSQL", postgres, release, runs, scale)
