"""A sandbox on the server that also has the app's real store."""

import asyncio
import os
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta

import psycopg
import pytest

import duly
from duly.engine.app import runtime_of
from duly.engine.support import activity
from duly.model.time import to_datetime
from duly.testing import Sandbox
from tests.engine.kit import Done, Job, doubler, raiser
from tests.support.backends import PostgresBackend, SqliteBackend
from tests.support.waiting import until


def server(backend):
    return None if isinstance(backend, SqliteBackend) else backend.url


def remains(backend, url):
    """What the server still has of the sandbox whose store had this URL."""
    name = url.rpartition("=")[2]
    if isinstance(backend, SqliteBackend):
        return os.path.exists(url.removeprefix("sqlite:///"))  # noqa: PTH110
    if isinstance(backend, PostgresBackend):
        return backend.sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", name)
    return backend.client.keys(f"*{name}*")


async def test_time_passes_in_the_sandbox_alone_and_nothing_is_left(app, backend):
    double = doubler(app)
    broken = raiser(app, OSError(), retry=duly.Retry(attempts=3, delay=timedelta(days=1)))

    @app.task(fair_by=lambda value: value.n, limit=duly.Limit(per_minute=1))
    def rationed(n: int) -> None: ...

    @app.workflow("nap")
    async def nap(value: Job, flow: duly.Flow) -> Done:
        await flow.sleep(timedelta(days=30))
        return await double.run(value)

    real = await double.defer(Job(), delay=3600)
    store = await runtime_of(app).store()
    (await runtime_of(app).session()).activity.close()  # its timer would write what the test reads
    neighbour = duly.App()
    its_double = doubler(neighbour)
    async with (
        Sandbox(app, store=server(backend)) as sandbox,
        Sandbox(neighbour, store=server(backend)) as beside,
    ):
        url = app.store
        await its_double.defer(Job(n=1), delay=3600, key="same")
        await double.defer(Job(n=2), delay=3600, key="same")
        napped, dead = await nap.defer(Job(n=2)), await broken.defer(Job())
        await rationed.using(delay=60).defer_many([1, 1, 2])
        await sandbox.advance(timedelta(days=365))
        await sandbox.finish()
        await beside.drain()
        assert (await beside.deferred(its_double), await sandbox.deferred(double)) == (
            [Job(n=1)],
            [],
        )
        assert await napped.result(0) == Done(n=4)
        assert (await dead.status()).attempts == 3
        assert len(await app.search(type=rationed.name, state="completed")) == 3
        assert await sandbox.now() - datetime.now(UTC) > timedelta(days=394)
        assert to_datetime(await store.now()) - datetime.now(UTC) < timedelta(hours=1)
        assert remains(backend, url)
    assert not remains(backend, url)
    assert [(it.id, it.state) for it in await app.search()] == [(real.id, "accepted")]
    await (await runtime_of(app).session()).activity._write()
    rings, _ = await activity.load(store)
    assert [row[:2] for row in rings["day"].values()] == [[1, 0]]  # admitted and completed


async def test_transactions_work_on_postgres_and_an_open_one_only_delays_the_removal(
    postgres_backend,
):
    await postgres_backend.make()
    postgres_backend.sql("CREATE TABLE IF NOT EXISTS sandboxed (n int)")
    app, table = duly.App(postgres_backend.url), f"{postgres_backend.schema}.sandboxed"

    @app.task(retry=duly.Retry(attempts=2, delay=3600))
    def write(n: int) -> None:
        ctx = duly.context()
        ctx.transaction_sync().execute(f"INSERT INTO {table} VALUES (%s)", [n * ctx.attempt])
        if ctx.attempt == 1:
            raise OSError

    with psycopg.connect(postgres_backend.dsn) as db:
        async with Sandbox(app, store=app.store) as sandbox:
            url = app.store
            await write.using(connection=db).defer(1)
            db.rollback()
            await write.using(connection=db).defer(5)
            assert await sandbox.deferred(write) == []
            db.commit()
            assert await sandbox.deferred(write) == [{"n": 5}]
            await sandbox.finish()
            await write.using(connection=db).defer(7)
        assert db.execute("SELECT 1").fetchall() == [(1,)]
        assert remains(postgres_backend, url)
        db.rollback()
    await until(lambda: not remains(postgres_backend, url))
    assert postgres_backend.sql("SELECT n FROM sandboxed") == [(10,)]
    postgres_backend.sql("DROP TABLE sandboxed")


def test_a_failing_test_leaves_no_store_and_no_loop_can_make_it_anew(backend):
    app = duly.App()
    double = doubler(app)

    async def use():
        await double.defer(Job())
        return await runtime_of(app).session()

    with asyncio.Runner() as runner:
        with pytest.raises(ZeroDivisionError), Sandbox(app, store=server(backend)):
            url, session = app.store, runner.run(use())
            raise ZeroDivisionError
        assert session.closing.is_set()
    assert not remains(backend, url)


def test_a_server_that_refuses_leaves_the_app_as_it_was(postgres_server):
    app = duly.App("sqlite:///real.db")
    with (
        pytest.raises(duly.StoreError, match="missing"),
        Sandbox(app, store=f"{postgres_server.url.rpartition('/')[0]}/missing"),
    ):
        pass
    assert app.store == "sqlite:///real.db"


def test_mistakes_name_their_remedy():
    app = duly.App()
    for store in ("sqlite:///real.db", 5):
        with pytest.raises(duly.Misuse, match="for SQLite leave it out"):
            Sandbox(app, store=store)
    with pytest.raises(duly.Misuse, match=r"is for your duly\.App"):
        Sandbox("shop:app")
    with pytest.raises(duly.Misuse, match="only without store="):
        _ = Sandbox(app, store="postgresql://").path
    with Sandbox(app) as sandbox:
        with pytest.raises(duly.Misuse, match="entered already"), sandbox:
            pass
        with pytest.raises(duly.Misuse, match="deferred takes an operation"):
            sandbox.deferred_sync(doubler(duly.App()))


def test_deferred_gives_typed_values_in_order_and_runs_nothing(monkeypatch):
    monkeypatch.setattr("duly.testing.deferred.MAX_PAGE", 2)
    app = duly.App()
    double = doubler(app)

    @app.task
    def book(day: date, job: Job, _note: str = "none") -> None: ...

    with Sandbox(app) as sandbox:
        double.run_sync(Job(n=9))
        handles = [double.defer_sync(Job(n=n), delay=n % 2 * 3600) for n in range(5)]
        handles[3].cancel_sync()
        book.defer_sync("2030-01-02", {"n": 1})
        assert sandbox.deferred_sync(double) == [Job(n=n) for n in (0, 1, 2, 4)]
        assert sandbox.deferred_sync(book) == [
            {"day": date(2030, 1, 2), "job": Job(n=1), "_note": "none"}
        ]
        sandbox.drain_sync()
        assert sandbox.deferred_sync(double) == [Job(n=1)]


def test_finish_runs_what_falls_due_as_it_looks_for_timers(monkeypatch):
    app = duly.App()
    double = doubler(app)
    look = duly.testing.sandbox.next_timer

    async def late(store, specs):
        await store.advance_clock(3600 * 10**6)
        return await look(store, specs)

    monkeypatch.setattr("duly.testing.sandbox.next_timer", late)

    @app.task
    async def first() -> None:
        await double.defer(Job(), delay=1800)

    with Sandbox(app) as sandbox:
        first.using(delay=1800).defer_sync()
        sandbox.finish_sync()
        assert [it.state for it in app.search_sync()] == ["completed"] * 2


PLUGIN_TESTS = """
import sys

def test_nothing_is_imported():
    assert "pytest_duly" in sys.modules and not {"duly", "pydantic"} & set(sys.modules)

def test_with_no_app(sandbox):
    pass
"""


@pytest.mark.cold_start
def test_the_plugin_imports_nothing_until_it_is_used_and_asks_for_the_app(tmp_path):
    (tmp_path / "test_it.py").write_text(PLUGIN_TESTS)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pytest_duly"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "1 passed, 1 error" in done.stdout
    assert "def duly_app():" in done.stdout


async def test_what_is_deferred_by_name_is_listed_and_run():
    app = duly.App()
    double = doubler(app)
    async with Sandbox(app) as sandbox:
        await sandbox.drain()  # which publishes the types
        handle = await duly.App(app.store).defer(double.name, {"n": 2}, delay=3600)
        assert await sandbox.deferred(double) == [Job(n=2)]
        await sandbox.finish()
        assert await app.handle(handle.id).result(0) == Done(n=4)
