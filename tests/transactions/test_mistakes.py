"""Connections that are shared, busy, left changed, or committed by the handler."""

import asyncio

import pytest

import duly
from tests.engine.kit import Job, at_once, doubler, drain
from tests.support.waiting import until
from tests.transactions.drivers import User, awaited, execute, only
from tests.transactions.test_defer import stored
from tests.transactions.test_handlers import writer


@only("postgres")
@pytest.mark.parametrize("name", ["psycopg", "scoped+psycopg2", "session+asyncpg"])
async def test_two_attempts_cannot_adopt_one_connection(app, notes, name):
    async def overlap(value, db, ctx):
        if value.n == 1:
            with pytest.raises(duly.Failed, match="another running attempt"):
                await write.run(Job(n=2))

    async with User(name, notes) as user:
        write = writer(app, notes, "async", overlap, lambda: user.db)
        await write.run(Job(n=1))
        await write.run(Job(n=3))
    assert notes.read() == [1, 3]


@pytest.mark.parametrize("style", ["async", "def"])
@pytest.mark.parametrize(
    ("how", "expected"),
    [("COMMIT", (1, "transaction.ended", [1])), ("ROLLBACK", (2, None, [1]))],
)
async def test_a_handler_that_raises_is_retried_unless_it_committed(
    app, notes, style, how, expected
):
    def in_thread(value, db, ctx):
        if ctx.attempt == 1:
            execute(db, how)
            raise ConnectionError

    async def on_loop(value, db, ctx):
        if ctx.attempt == 1:
            await awaited(execute(db, how))
            raise ConnectionError

    then = on_loop if style == "async" else in_thread
    handle = await writer(app, notes, style, then, retry=at_once(3)).defer(Job(n=1))
    await drain(app)
    status = await handle.status()
    code = status.error.code if status.state == "failed" else None
    assert (status.attempts, code, notes.read()) == expected


@only("postgres")
@pytest.mark.parametrize("style", ["async", "def"])
async def test_a_lent_connection_forgets_its_role_and_settings(app, notes, style):
    seen = []
    look = "SELECT current_setting('application_name'), current_setting('role'), "
    look += "current_setting('search_path')"
    change = "SET search_path = tenant; SET ROLE postgres"

    def in_thread(value, db, ctx):
        seen.append(db.execute(look).fetchone())
        db.execute(change)

    async def on_loop(value, db, ctx):
        seen.append(tuple(await db.fetchrow(look)))
        await db.execute(change)

    write = writer(app, notes, style, on_loop if style == "async" else in_thread)
    await write.run(Job(n=1))
    await write.run(Job(n=2))
    assert seen == [("duly-handler", "none", '"$user", public')] * 2


@only("postgres")
@pytest.mark.parametrize("name", ["asyncpg", "psycopg-async"])
async def test_concurrent_defers_on_one_connection_take_turns(app, notes, name):
    double = doubler(app)
    async with User(name, notes) as user:
        await user.begin()
        handles = await asyncio.gather(*(user.call(double, "defer", Job(n=n)) for n in range(3)))
        await user.end("commit")
    assert len(await stored(app)) == len(handles) == 3


@only("postgres")
async def test_a_busy_connection_and_a_pipeline_are_misuse(app, notes):
    double = doubler(app)
    async with User("asyncpg", notes) as busy, User("psycopg", notes) as piped:
        await busy.db.execute("SELECT 1")
        sleeping = asyncio.create_task(busy.db.execute("SELECT pg_sleep(60)"))
        await asyncio.sleep(0)
        with pytest.raises(duly.Misuse, match="busy"):
            await double.defer(Job(), connection=busy.db)
        sleeping.cancel()
        await asyncio.wait([sleeping])
        with piped.db.pipeline(), pytest.raises(duly.Misuse, match="pipeline mode"):
            await double.defer(Job(), connection=piped.db)
    assert await stored(app) == set()


@only("postgres")
async def test_a_handler_that_idles_past_its_lease_is_told_the_limit(backend, notes):
    async with duly.App(backend.url, lease=2) as app:
        write = writer(app, notes, "async", lambda _, db, ctx: until(db.is_closed, "the cut-off"))
        with pytest.raises(duly.Failed, match=r"idle for one lease \(2 s\)"):
            await write.run(Job(n=1))
    assert notes.read() == []
