"""Releases that meet in one store: the next one shares it, and format 1 is shut out."""

import asyncio
import json
import signal
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psycopg
import pytest

import duly
from duly.access import tokens
from duly.engine.app import runtime_of
from duly.seasons import Rules, Seasons
from duly.store import formats, open_store
from duly.store.formats import FORMAT
from duly.store.port import Document
from duly.store.sql.script import fetch
from duly.web import asgi
from tests.engine.kit import Done, Job, doubler, drain, events
from tests.support.later import make_later_release
from tests.support.processes import Processes
from tests.support.release import differences
from tests.support.waiting import until
from tests.support.warm_start import fork_other_copy

pytestmark = pytest.mark.no_store
ROOT = Path(__file__).parents[2]
PRESENT = Path(duly.__file__).parents[1]


@pytest.fixture(scope="session")
def later(tmp_path_factory):
    source = make_later_release(tmp_path_factory.mktemp("later"))
    fork_other_copy({"PYTHONPATH": f"{source}:{ROOT}"})
    return source


@pytest.fixture
def start(tmp_path, backend):
    """Start a program on the source of some release."""
    with Processes(tmp_path) as processes:

        def start(source, *arguments):
            path = f"{source}:{ROOT}"
            return processes.python(*arguments, PYTHONPATH=path, DULY_STORE=backend.url)

        yield start


async def printed(process):
    assert await process.exit_code() == 0, process.output
    return json.loads(process.output.splitlines()[-1])


LATER = """
import asyncio, json, duly
from duly.engine.app import runtime_of
from duly.model.states import Event, State
from duly.seasons import Seasons
from duly.store.port import Settlement
from tests.engine.kit import Job, doubler, drain

app = duly.App()
double, own = doubler(app, queue="either"), doubler(app, "own")

async def main():
    store = await runtime_of(app).store()
    if not store.url.startswith("redis"):
        await Seasons(app).list()
    handles = await double.defer_many([Job(n=n) for n in range(3)])
    shelved = await double.defer(Job(), delay=3600, key="shelved")
    assert await store.settle([Settlement(shelved.id, 0, 1, None, State.SHELVED, Event.SHELVED)])
    await drain(app, queues=["default"])
    print(json.dumps([shelved.id, *(each.id for each in handles)]))

asyncio.run(main())
"""


class TestTheNextRelease:
    async def test_migrates_under_a_running_worker_and_harms_nothing(self, app, later, start):
        double, own = doubler(app, queue="either"), doubler(app, "own")
        began, go_on = asyncio.Event(), asyncio.Event()

        @app.operation("slow", queue="either")
        async def slow(value: Job) -> Done:
            began.set()
            await go_on.wait()
            return Done(n=7)

        async with app.worker(queues=["either"]):
            running, for_later = await slow.defer(Job()), await own.defer(Job(n=4))
            await began.wait()
            _, *made = await printed(start(later, "-c", LATER))
            go_on.set()
            assert await running.result() == Done(n=7)
            assert [(await app.handle(each).result()).n for each in made] == [0, 2, 4]
            assert await for_later.result() == Done(n=8)
            assert await (await double.defer(Job(n=5))).result() == Done(n=10)
        assert "attempt.failed" not in await events(running)

    async def test_has_states_and_events_that_are_shown_as_text(self, app, later, start):
        shelved, *_ = await printed(start(later, "-c", LATER))  # it also makes the store
        double, handle = doubler(app), app.handle(shelved)

        seen = (await handle.inspect()).to_dict()
        assert (seen["state"], seen["journal"][-1]["event"]) == ("shelved", "operation.shelved")
        with pytest.raises(duly.Failed, match="shelved"):
            await handle.result()
        assert not await handle.cancel()
        assert (await double.defer(Job(), delay=3600, key="shelved")).id == shelved
        assert "shelved" in [each.state for each in await app.search()]
        store = await runtime_of(app).store()
        assert "operation.shelved" in [each.record.event for each in await store.feed(None, 100)]
        await drain(app)
        assert len(await app.search(state="completed")) == 3

        _, token = await tokens.create(app, duly.Caller("ada", roles={"operator", "auditor"}))
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(asgi(app)), headers={"Authorization": f"Bearer {token}"}
        ) as client:
            for path in ("/api/v1", "/console"):
                for page in ("/operations", f"/operations/{shelved}"):
                    answer = await client.get(f"http://duly{path}{page}")
                    assert (answer.status_code, "helved" in answer.text) == (200, True), page
        command = start(PRESENT, "-m", "duly", "inspect", shelved)
        assert (await command.exit_code(), "shelved" in command.output) == (0, True)

    @pytest.mark.parametrize("backend", ["sqlite", "postgres"], indirect=True)
    async def test_adds_to_the_tables_of_seasons_and_they_stay_usable(self, app, later, start):
        now, tiers = datetime.now(UTC), [{"ranks": [1, 1], "rewards": {"gems": 5}}]
        rules = Rules(opens_at=now, closes_at=now + timedelta(days=1), tiers=tiers)
        await Seasons(app).create("before", rules)
        await printed(start(later, "-c", LATER))

        async with duly.App(app.store) as again:
            seasons = Seasons(again)
            await seasons.create("after", rules)
            event = {"event_id": "1", "account": "ada", "score": 3, "occurred_at": now}
            await seasons.submit("after", [event])
            assert (await seasons.rank("after", "ada")).rank == 1


async def bar_this_format(backend):
    if backend.url.startswith("redis"):
        backend.client.hset(f"{backend.prefix}:meta", "oldest", FORMAT + 1)
    else:
        store = await open_store(backend.url)
        await store.transact(fetch(f"UPDATE duly.meta SET oldest = {FORMAT + 1}"))
        await store.close()


WORKER = """
import duly
from tests.support.release import differences
from tests.engine.kit import doubler

app = duly.App()
doubler(app)
"""


async def test_a_format_that_is_barred_writes_nothing_and_its_worker_exits(
    app, backend, start, tmp_path
):
    (tmp_path / "barred.py").write_text(WORKER)
    worker, double = start(PRESENT, "-m", "duly", "worker", "barred:app"), doubler(app)
    await (await double.defer(Job())).result()
    store = await runtime_of(app).store()

    await bar_this_format(backend)

    assert await worker.exit_code() != 0
    assert "upgrade Duly" in worker.output
    for call in (
        double.defer(Job()),
        store.write_document(Document("kind", "name", "{}")),
        open_store(backend.url),
        open_store(backend.url, create=False),
    ):
        with pytest.raises(duly.StoreError, match="upgrade Duly"):
            await call


FORGOTTEN = """
import asyncio, json, pathlib, duly
from datetime import UTC, datetime, timedelta
from duly import audit
from duly.seasons import Rules, Seasons
from duly.store.port import Document
from tests.engine.kit import Job, doubler

app = duly.App()
double, unserved = doubler(app), doubler(app, "unserved", queue="other")

async def main():
    store = (await app.session()).store
    waiting = await unserved.defer(Job())
    await audit.place_hold(app, waiting.id, "kept")
    await store.write_document(Document("kind", "old", "{}"))

    async def rewrite():
        [found] = await store.documents("kind")
        await store.write_document(found)

    writes = {
        "defer": lambda: double.defer(Job()),
        "keyed": lambda: double.defer(Job(), key="once"),
        "many": lambda: double.defer_many([Job(), Job()]),
        "run": lambda: double.run(Job()),
        "cancel": waiting.cancel,
        "release": lambda: audit.release_hold(app, waiting.id),
        "document": rewrite,
    }
    if not store.url.startswith("redis"):
        now, seasons = datetime.now(UTC), Seasons(app)
        tiers = [{"ranks": [1, 1], "rewards": {"gems": 5}}]
        rules = Rules(opens_at=now, closes_at=now + timedelta(days=1), tiers=tiers)
        await seasons.create("old", rules)
        event = {"event_id": "1", "account": "ada", "score": 3, "occurred_at": now}
        writes["season"] = lambda: seasons.create("new", rules)
        writes["event"] = lambda: seasons.submit("old", [event])
    async with app.worker(queues=["default"]):
        for _ in range(8):  # so that its statements are prepared
            await (await double.defer(Job())).result()
        print("serving")
        while not pathlib.Path("migrated").exists():
            await asyncio.sleep(0.01)
        refusals = {}
        for name, write in writes.items():
            try:
                refusals[name] = repr(await write())
            except duly.StoreError as error:
                refusals[name] = str(error)
        pathlib.Path("refusals").write_text(json.dumps(refusals))
        print("tried")
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.cold_start
async def test_a_forgotten_process_of_format_1_writes_nothing_and_says_why(
    app, release, start, tmp_path
):
    forgotten = start(release.source, "-c", FORGOTTEN)
    await forgotten.says("serving")

    waiting = await doubler(app).defer(Job())
    before = await app.search()
    (tmp_path / "migrated").touch()
    await forgotten.says("tried")
    await forgotten.says("cannot claim")

    refusals = json.loads((tmp_path / "refusals").read_text())
    assert {name: why for name, why in refusals.items() if "upgrade Duly" not in why} == {}
    assert "upgrade Duly" in forgotten.output
    assert await app.search() == before
    assert await events(waiting) == ["operation.accepted"]


async def test_what_shuts_format_1_out_of_a_file_leaves_its_owner_free(sqlite_backend):
    await (await open_store(sqlite_backend.url)).close()

    with closing(sqlite3.connect(sqlite_backend.path, isolation_level=None)) as own:
        own.executescript("CREATE TABLE a (b); ALTER TABLE a RENAME TO c; VACUUM")
        assert [row[1] for row in own.execute("PRAGMA table_info(duly_clock)")] == ["now"]


FILL = """
import asyncio, json, duly
from tests.engine.kit import Job, doubler, drain

app = duly.App()
double = doubler(app)

async def main():
    handles = await double.defer_many([Job(n=n) for n in range(10)])
    await drain(app)
    handles += await double.defer_many([Job(n=n) for n in range(10)])
    print(json.dumps([(await each.inspect()).to_dict() for each in handles]))

asyncio.run(main())
"""
KILLED = """
import asyncio, itertools, os, signal, sys
from duly.store import formats, open_store
from duly.store.redis import runner

steps, runner._SCANNED = itertools.count(), 10

def die_at_a_step(progress, name, doing):
    if next(steps) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

formats.MigrationProgress.__setattr__ = die_at_a_step
asyncio.run(open_store(os.environ["DULY_STORE"]))
"""


async def test_a_migration_that_is_killed_at_any_step_can_be_run_again(
    app, backend, release, start
):
    before = json.loads(release.run(FILL, backend.url).stdout)

    for step in range(1, 41):
        if (code := await start(PRESENT, "-c", KILLED, step).exit_code()) == 0:
            break
        assert code == -signal.SIGKILL
        with pytest.raises(duly.StoreError, match="duly migrate"):
            await open_store(backend.url, create=False)

    assert step > 3
    doubler(app)
    after = [(await app.handle(each["id"]).inspect()).to_dict() for each in before]
    assert list(differences(before, after)) == []
    await drain(app)
    assert len(await app.search(state="completed")) == 20


async def test_a_migration_shows_what_it_waits_for_and_rewrites_nothing_finished(
    postgres_backend, release, monkeypatch, caplog
):
    backend = postgres_backend
    release.run(FILL, backend.url)
    rows = " UNION ALL ".join(
        f"SELECT pg_relation_filenode(tableoid), ctid::text, xmin::text FROM {table}"
        for table in ("operations", "endings", "journal")
    )
    before = backend.sql(rows)
    monkeypatch.setattr(formats, "PROGRESS_SECONDS", 0.01)

    with psycopg.connect(backend.dsn) as reader:
        reader.execute(f"SELECT FROM {backend.schema}.operations")
        opening = asyncio.create_task(open_store(backend.url))
        await until(lambda: "ALTER TABLE" in caplog.text and ".operations" in caplog.text)
    await (await opening).close()

    assert backend.sql(rows) == before
