"""How figures are taken: a fresh process for each run, alternating, and the median."""

import asyncio
import inspect
import multiprocessing
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from bench import UVLOOP

TEXT = "x" * 80  # with its field names, a job is about 100 bytes of JSON
BULK = 1000
WARM_UP = 32
# Between the jobs whose start is timed, so that each finds the worker idle.
PAUSE = 0.015
STEPS = 5  # of an ordinary workflow


class Sizes(NamedTuple):
    """The workflows of a drain, the lone ones timed, the children of a join, and the joins timed."""

    workflows: int
    lone: int
    children: int
    joins: int


def scaled(count: int, scale: float, unit: int = BULK) -> int:
    """So large a part of a count, in whole units and at least one."""
    return max(round(count * scale / unit), 1) * unit


@contextmanager
def on_uvloop() -> Iterator[None]:
    """Give uvloop to the processes that are started within."""
    os.environ[UVLOOP] = "1"
    try:
        yield
    finally:
        del os.environ[UVLOOP]


async def call_rate(call: Callable[[int], Awaitable[Any]], callers: int, count: int) -> float:
    """Calls a second, when so many concurrent callers share `count` of them.

    Each call has its own number, since Duly sends a value that a whole batch shares only once.
    """
    share = count // callers

    async def caller(first: int) -> None:
        for n in range(first, first + share):
            await call(n)

    began = time.perf_counter()
    await asyncio.gather(*(caller(each * share) for each in range(callers)))
    return share * callers / (time.perf_counter() - began)


async def warm_rate(call: Callable[[int], Awaitable[Any]], callers: int, count: int) -> float:
    """As `call_rate`, once connections are open and statements prepared."""
    await call_rate(call, callers, max(2 * callers, WARM_UP))
    return await call_rate(call, callers, count)


async def median_millis(call: Callable[[], Awaitable[Any]], count: int) -> float:
    """The median time of so many calls, each of which finds the worker idle. One more warms up."""
    times = []
    for _ in range(1 + count):
        await asyncio.sleep(PAUSE)
        began = time.perf_counter()
        await call()
        times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times[1:])


def blocking_rate(call: Callable[[int], Any], count: int) -> float:
    """Calls a second from one thread. The first few of the `count` warm up, and are not timed."""
    for n in range(WARM_UP):
        call(n)
    began = time.perf_counter()
    for n in range(WARM_UP, count):
        call(n)
    return (count - WARM_UP) / (time.perf_counter() - began)


def _call(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    result = function(*arguments)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


@contextmanager
def new_process() -> Iterator[Callable[..., Any]]:
    """Yield a way to call functions and coroutine functions in a process, which the first starts."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(_call, function, arguments).result()


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function or a coroutine function in a new process."""
    with new_process() as call:
        return call(function, *arguments)


def alternate(runs: int, **rivals: Callable[[], dict[str, float]]) -> dict[str, dict[str, float]]:
    """Run the rivals in turn, `runs` times, and return the median of each one's figures."""
    taken: dict[str, list[dict[str, float]]] = {name: [] for name in rivals}
    for _ in range(runs):
        for name, measure in rivals.items():
            taken[name].append(measure())
    return {
        name: {key: statistics.median(run[key] for run in results) for key in results[0]}
        for name, results in taken.items()
    }


def percentile(samples: Sequence[float], fraction: float) -> float:
    """The sample that so large a fraction does not exceed."""
    return sorted(samples)[min(int(len(samples) * fraction), len(samples) - 1)]


def row(measure: str, result: str) -> None:
    """Print a line of the table."""
    print(f"| {measure} | {result} |", flush=True)


def ratio_row(measure: str, ours: float, theirs: float, peer: str) -> None:
    """Print a rate beside another."""
    row(measure, f"{ours:,.0f}/s; {peer} {theirs:,.0f}/s; {ours / theirs:.2f} times")
