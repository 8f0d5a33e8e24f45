"""What Redis cannot do is refused, and what it holds is spread over keys."""

import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

import duly
from duly.model import ids
from tests.failures.troubled import DAY, Plan

REFUSAL = "needs a SQL store, and this app's is Redis; point DULY_STORE at PostgreSQL or SQLite"


@pytest.fixture
def backend(redis_backend):
    return redis_backend


async def test_defer_on_a_connection_is_refused_and_stores_nothing(scene):
    with closing(sqlite3.connect(":memory:")) as connection:
        with pytest.raises(duly.Misuse, match=f"connection= {REFUSAL}"):
            await scene.defer("loop", connection=connection)
        with pytest.raises(duly.Misuse, match=f"connection= {REFUSAL}"):
            await scene.app.named("loop").defer_many([scene.plan()], connection=connection)
    assert await scene.app.search() == []


async def test_handlers_transaction_is_refused(scene):
    @scene.app.operation("on.loop")
    async def on_loop(plan: Plan, ctx: duly.Context) -> None:
        with pytest.raises(duly.Misuse, match=rf"ctx.transaction\(\) {REFUSAL}"):
            await ctx.transaction()

    @scene.app.operation("on.thread")
    def on_thread(plan: Plan, ctx: duly.Context) -> None:
        with pytest.raises(duly.Misuse, match=rf"ctx.transaction\(\) {REFUSAL}"):
            ctx.transaction_sync()

    await on_loop.run(scene.plan())
    await on_thread.run(scene.plan())
    assert [status.state for status in await scene.app.search()] == ["completed"] * 2


async def test_migrate_has_no_sql_to_print(scene):
    command = scene.processes.python("-m", "duly", "migrate", "--sql", "--store", scene.backend.url)
    assert await command.exit_code() == 2
    assert "--sql is for PostgreSQL" in command.output


async def test_no_key_holds_every_pending_operation(scene, monkeypatch):
    """They are admitted over twenty minutes, by their IDs, and are due over ten days."""
    count, start = 1000, time.time_ns()
    monkeypatch.setattr(ids._source, "_millis", 0)  # is put back, for the tests after this
    for day in range(1, 11):
        now = start + day * 120 * 10**9
        monkeypatch.setattr(ids, "time", SimpleNamespace(time_ns=lambda now=now: now))
        await scene.app.named("loop").defer_many([scene.plan()] * (count // 10), delay=day * DAY)

    contents = scene.backend.contents()
    sizes = {key: len(value) for key, value in contents.items() if not isinstance(value, bytes)}
    assert len(contents) > count
    assert {key: size for key, size in sizes.items() if size > count // 10} == {}
