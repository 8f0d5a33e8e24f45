"""`defer(connection=...)`: the operation exists if and only if the caller commits."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys

import asyncpg
import psycopg
import pytest
import sqlalchemy

import duly
from duly.engine.app import runtime_of
from duly.model.ids import new_id
from duly.store.drivers import link_to
from duly.store.port import Admission, Key, Query
from duly.store.sqlite import connection as sqlite_connection
from tests.engine.kit import Done, Job, doubler, drain, events
from tests.support.waiting import PATIENCE, until
from tests.transactions.drivers import User, only


async def stored(app):
    return {found.id for found in await (await runtime_of(app).store()).search(Query())}


async def test_operations_exist_only_once_the_caller_commits(app, notes, user):
    double = doubler(app)
    await user.begin()
    await user.call(double, "defer", Job(n=1))  # as the transaction's first statement
    await user.write(1)
    await user.end("rollback")
    assert (await stored(app), notes.read()) == (set(), [])

    await user.begin()
    await user.write(2)
    handles = [await user.call(double, "defer", Job(n=2))]
    handles += await user.call(double, "defer_many", [Job(n=3), Job(n=4)])
    assert await stored(app) == set()
    await user.end("commit")
    assert (await stored(app), notes.read()) == ({handle.id for handle in handles}, [2])

    await drain(app)
    assert [await handle.result(0) for handle in handles] == [Done(n=4), Done(n=6), Done(n=8)]
    assert len(await events(handles[0])) == 3


async def test_a_failed_defer_leaves_the_transaction_usable(app, notes, user):
    double = doubler(app)
    if notes.on_sqlite:
        notes.sql(
            "CREATE TRIGGER no BEFORE INSERT ON duly_journal BEGIN SELECT RAISE(ABORT, 'no'); END"
        )
    else:
        notes.sql("ALTER TABLE journal ADD CHECK (false)")
    await user.begin()
    await user.write(1)
    with pytest.raises(duly.StoreError):
        await user.call(double, "defer", Job())
    await user.write(2)
    await user.end("commit")
    assert (await stored(app), notes.read()) == (set(), [1, 2])


async def test_outside_a_transaction_an_autocommit_connection_stores_at_once(app, notes):
    double = doubler(app)
    for name in ["django"] if notes.on_sqlite else ["django", "asyncpg", "psycopg-autocommit"]:
        async with User(name, notes) as user:
            assert (await user.call(double, "defer", Job())).id in await stored(app)


async def test_a_connection_to_another_database_is_refused(app, notes, tmp_path):
    double = doubler(app)
    for path in (tmp_path / "other.db", ":memory:"):
        with (
            contextlib.closing(sqlite3.connect(path)) as other,
            pytest.raises(duly.Misuse, match="point DULY_STORE at"),
        ):
            await double.defer(Job(), connection=other)


@only("postgres")
async def test_another_postgres_database_is_refused_and_stays_usable(app, backend):
    with psycopg.connect(backend.dsn, dbname="template1") as other:
        with pytest.raises(duly.Misuse, match="point DULY_STORE at"):
            await doubler(app).defer(Job(), connection=other)
        assert other.execute("SELECT 1").fetchone() == (1,)


@only("postgres")
async def test_what_is_no_connection_is_refused_with_the_remedy(app, backend):
    double = doubler(app)
    async with asyncpg.create_pool(backend.dsn, min_size=1) as pool:
        for given in (pool, sqlalchemy.create_engine("sqlite://"), sqlalchemy.orm.sessionmaker()):
            with pytest.raises(duly.Misuse, match="pass the connection or session"):
                await double.defer(Job(), connection=given)
        with pytest.raises(duly.Misuse, match="str is not a connection"):
            await double.defer(Job(), connection=backend.dsn)
        async with pool.acquire() as db:
            with pytest.raises(duly.Misuse, match="await the plain method"):
                await asyncio.to_thread(double.defer_sync, Job(), connection=db)


async def test_djangos_connection_is_refused_in_async_code(app, notes):
    db = User("django", notes).connect(contextlib.ExitStack())  # which never gets to connect
    with pytest.raises(duly.Misuse, match="use defer_sync"):
        await doubler(app).defer(Job(), connection=db)


@only("sqlite")
@pytest.mark.no_store
async def test_a_store_without_tables_says_to_migrate_first(app, backend, monkeypatch):
    monkeypatch.setattr(sqlite_connection, "BUSY_SECONDS", 0.05)
    with contextlib.closing(sqlite3.connect(backend.path)) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(duly.StoreUnavailable, match="run `duly migrate` once"):
            await doubler(app).defer(Job(), connection=db)


async def test_workers_are_hinted_at_without_a_poll(app, notes):
    heard = []
    (await runtime_of(app).session()).listen(lambda hint, own: heard.append(hint))
    async with User("sqlite3" if notes.on_sqlite else "psycopg", notes) as user:
        await user.call(doubler(app), "defer", Job())
        await until(lambda: heard, "a hint")


@only("postgres")
async def test_when_the_first_of_two_users_of_a_key_rolls_back_the_second_runs(app, notes):
    double = doubler(app)
    session = await runtime_of(app).session()
    owner = duly.Caller("local").owner
    first, second = (
        Admission(new_id(), "double", "default", 0, owner, None, '{"n":1}', key=Key("k", "f", None))
        for _ in range(2)
    )  # fmt: skip
    async with User("asyncpg", notes) as one, User("asyncpg", notes) as two:
        await one.begin()
        await two.begin()
        assert await session.host("connection=").admit(await link_to(one.db, None), [[first]]) == [
            None
        ]
        waiting = asyncio.create_task(
            session.host("connection=").admit(await link_to(two.db, None), [[second]])
        )
        blocked = f"SELECT 1 FROM pg_locks WHERE NOT granted AND pid = {two.db.get_server_pid()}"
        await until(lambda: notes.sql(blocked), "the second to wait for the key")

        bystander = await asyncio.wait_for(double.defer(Job()), PATIENCE)
        assert not waiting.done()
        await one.end("rollback")
        assert await waiting == [None]
        await two.end("commit")
    await drain(app)
    assert await stored(app) == {second.id, bystander.id}
    assert (await app.handle(second.id).status()).state == "completed"


def test_importing_duly_loads_no_driver_or_orm():
    names = {"sqlite3", "asyncpg", "psycopg", "psycopg2", "django", "sqlalchemy"}
    source = f"import sys, duly; sys.exit(sorted({names} & set(sys.modules)) or None)"
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode == 0
