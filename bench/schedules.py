"""Stored schedules: what idle ones cost a worker, and how soon a crowd of ticks is admitted."""

import asyncio
import time
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo, available_timezones

from bench import stores as known
from bench.jobs import Job, app, noop
from bench.method import BULK, TEXT, alternate, isolated, row, scaled
from duly.engine.app import runtime_of
from duly.engine.commands.ticks import schedule_id, to_row
from duly.model.caller import LOCAL
from duly.model.time import SECOND
from duly.store.port import ScheduleChange
from duly.timing import schedule
from duly.timing.schedule import Plan, ScheduleState

CHOICES = {"stores": tuple(known.NAMES)}
_DAY = 86_400


async def _fill(name: str, count: int, tick: int, varied: bool = False) -> None:
    """Write the rows that `put_schedule` would, a thousand to a commit.

    They tick daily. If `varied`, they tick monthly, and no two have the same expression and zone.
    """
    store = await runtime_of(app).store()
    now = await store.now() // SECOND
    zones = [ZoneInfo(it) for it in (sorted(available_timezones()) if varied else ["UTC"])]
    for start in range(0, count, BULK):
        changes = []
        for n in range(start, start + BULK):
            key, value = schedule_id(None, f"{name}-{n}"), Job(n=n, text=TEXT).model_dump_json()
            zone, more = zones[n % len(zones)], f",{n // len(zones) % 31 + 1}" if varied else ""
            local = datetime.fromtimestamp(tick, zone)
            days = f"{local.day}{more}" if varied else "*"
            plan = Plan(f"{local:%S %M %H} {days} * *", zone.key)
            standing = ScheduleState(plan, LOCAL.owner, None, now, now - n % 600)
            changes.append(ScheduleChange(key, None, to_row(key, noop.name, standing, value)))
        await store.change_schedules(changes)


async def _idle(url: str, count: int, seconds: float) -> dict[str, float]:
    """The worker's CPU time in each second, beside so many schedules that are not due."""
    app.store = url
    async with app:
        await _fill("idle", count, int(time.time()) + _DAY // 2)
        async with app.worker():
            await asyncio.sleep(1)
            began = time.process_time()
            await asyncio.sleep(seconds)
            return {"millis": (time.process_time() - began) / seconds * 1000}


async def _crowd(url: str, count: int, varied: bool) -> dict[str, float]:
    """From the tick until a worker, which runs them meanwhile, has admitted the last operation."""
    app.store = url
    async with app:
        store, tick = (
            await runtime_of(app).store(),
            int(time.time()) + 3 + count // (2000 if varied else 4000),
        )
        await _fill("crowd", count, tick, varied)
        for cache in (schedule._after, schedule._latest):  # as in a worker that did not put them
            cache.cache_clear()
        async with app.worker():
            assert time.time() < tick, "filling the store took until after the tick"
            await asyncio.sleep(tick - time.time())
            while await store.due_schedules([noop.name], tick * SECOND, 1):
                await asyncio.sleep(0.02)
            took = time.time() - tick
        admitted = len(await store.newest(noop.name, None, count + 1))
        assert admitted == count, f"{admitted} operations for {count} ticks"
        return {"seconds": took}


def _on(fresh: known.Fresh, measure: object, *arguments: float) -> dict[str, float]:
    with fresh() as url:
        return isolated(measure, url, *arguments)


def main(runs: int, scale: float, stores: list[str]) -> None:
    """Print the figures for each store."""
    idle, crowd, seconds = scaled(100_000, scale), scaled(10_000, scale), max(4 * scale, 1)
    for store in stores:
        with known.running(store) as fresh:
            taken = alternate(
                runs,
                none=partial(_on, fresh, _idle, 0, seconds),
                many=partial(_on, fresh, _idle, idle, seconds),
                crowd=partial(_on, fresh, _crowd, crowd, False),
                varied=partial(_on, fresh, _crowd, crowd, True),
            )
        name = known.NAMES[store]
        none, many = taken["none"]["millis"], taken["many"]["millis"]
        row(
            f"{name}: a worker's CPU beside {idle:,} idle schedules",
            f"{many:.1f} ms/s; with none {none:.1f} ms/s",
        )
        for kind, crons in (("crowd", "one cron"), ("varied", "distinct crons")):
            took = taken[kind]["seconds"]
            row(f"{name}: {crowd:,} ticks of {crons} admitted", f"{took:.2f} s")
