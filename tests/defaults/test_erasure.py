"""An erased value is gone from the store's files, and from every operation that copied it."""

import random
import re
import sqlite3
import subprocess
from contextlib import closing
from typing import Literal

import pytest
from pydantic import BaseModel

import duly
from duly import audit
from duly.audit import Tally
from duly.delivery import Delivery
from duly.delivery.sinks import Sink, Undelivered
from duly.engine.app import runtime_of
from tests.engine.kit import drain
from tests.support.redis import RedisServer


class Note(BaseModel):
    text: str


def disk(*files):
    """Another process reads them, since closing a file here would drop SQLite's locks on it."""
    return subprocess.run(["cat", *files], capture_output=True, check=True).stdout


def files_of(backend):
    return disk(backend.path, f"{backend.path}-wal", f"{backend.path}-shm")


def echo_on(app, name="echo"):
    @app.operation(name)
    async def echo(value: Note) -> Note:
        return value

    return echo


async def line(app, length=3, **options):
    """A dead letter and its replays, which all fail. Each also defers work of its own."""
    aside = echo_on(app, "aside")

    @app.operation("charge", retry=None, **options)
    async def charge(value: Note) -> None:
        await aside.defer(Note(text="unrelated"), delay=3600)
        raise ValueError(value.text)

    handles = [await charge.defer(Note(text="canary"))]
    await drain(app)
    while len(handles) < length:
        handles.append(await handles[-1].replay())
        await drain(app)
    return handles


async def types_left(app):
    return sorted(each.type for each in await app.search())


async def test_the_open_file_and_its_log_lose_a_value_its_answer_and_its_replays(sqlite_backend):
    async with duly.App(sqlite_backend.url) as app:
        answered = await echo_on(app).execute(Note(text="canary " * 3000), key="k")
        letter, *_ = await line(app, on_dead_letter=echo_on(app, "follow"))
        assert b"canary" in files_of(sqlite_backend)
        async with app.worker():
            await audit.erase(app, answered.id, letter.id, confirm=True)
            assert b"canary" not in files_of(sqlite_backend)


@pytest.mark.parametrize("seed", range(3))
async def test_no_stray_copy_stays_where_rows_have_moved_between_pages(sqlite_backend, seed):
    chance = random.Random(seed)
    async with duly.App(sqlite_backend.url) as app:
        notes = [Note(text=f"canary{n}." + "x" * chance.randrange(300)) for n in range(1500)]
        handles = await echo_on(app).defer_many(notes)
        await drain(app, 1000)
        kept = set(range(len(notes)))
        for _ in range(3):
            some = chance.sample(sorted(kept), 400)
            await audit.erase(app, *(handles[n].id for n in some), confirm=True)
            kept -= set(some)
            assert {int(n) for n in re.findall(rb"canary(\d+)\.", files_of(sqlite_backend))} == kept
        assert await handles[min(kept)].result() == notes[min(kept)]


async def test_a_reader_that_keeps_the_log_is_named_and_a_repeat_finishes(
    sqlite_backend, monkeypatch
):
    monkeypatch.setattr("duly.store.sqlite.scrubbing.BUSY_SECONDS", 0)
    async with duly.App(sqlite_backend.url) as app:
        done = await echo_on(app).execute(Note(text="canary"), key="k")
        with closing(sqlite3.connect(sqlite_backend.path, isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM duly_operations").fetchall()
            with pytest.raises(duly.StoreUnavailable, match="do the same again"):
                await audit.erase(app, done.id, confirm=True)
        assert await audit.erase(app, done.id, confirm=True) == Tally()
        assert b"canary" not in files_of(sqlite_backend)


async def test_redis_rewrites_its_append_only_file(redis_program):
    with RedisServer(appendfsync="always", rdbcompression="no") as server:
        async with duly.App(server.url) as app:
            done = await echo_on(app).execute(Note(text="canary"), key="k")
            assert b"canary" in disk(*server.folder.glob("appendonlydir/*"))
            await audit.erase(app, done.id, confirm=True)
            assert b"canary" not in disk(*server.folder.glob("appendonlydir/*"))


async def test_a_redis_that_allows_no_rewrite_is_reported(redis_program, caplog):
    with RedisServer(rename_command=("BGREWRITEAOF", "")) as server:
        async with duly.App(server.url) as app:
            done = await echo_on(app).execute(Note(text="canary"))
            assert await audit.erase(app, done.id, confirm=True) == Tally(1, 1, 1)
    assert "still in the append-only file" in caplog.text


@pytest.mark.parametrize("named", range(3))
async def test_any_of_a_line_takes_the_whole_line_and_its_follow_ups(app, named):
    handles = await line(app, on_dead_letter=echo_on(app, "follow"))
    whole = Tally(3, 3, 3, dead_letters=3)
    assert await audit.erase(app, handles[named].id) == whole
    assert await audit.erase(app, handles[named].id, confirm=True) == whole
    assert await types_left(app) == ["aside"] * 3


async def test_a_follow_up_that_quotes_the_error_goes_with_its_dead_letter(app):
    @app.operation("alert")
    async def alert(value: duly.DeadLetter) -> None: ...

    letter, _ = await line(app, 2, on_dead_letter=alert)
    await audit.erase(app, (await app.search(type="alert"))[0].id, confirm=True)
    assert await types_left(app) == ["alert", "aside", "aside", "charge", "charge"]
    await audit.erase(app, letter.id, confirm=True)
    assert await types_left(app) == ["aside", "aside"]


async def test_copies_are_found_after_retention_has_taken_the_dead_letters(app, backend):
    *letters, last = await line(app, on_dead_letter=echo_on(app, "follow"))
    await (await last.replay()).cancel()
    await audit.purge(app, duly.Retention(dead_letters=0), confirm=True)
    await audit.erase(app, letters[1].id, confirm=True)
    assert await types_left(app) == ["aside"] * 3


async def test_what_a_handler_deferred_in_its_last_millisecond_is_no_copy(sqlite_backend):
    async with duly.App(sqlite_backend.url) as app:
        letters = await line(app, 1)
        letters += await app.operations["charge"].defer_many([Note(text="canary")] * 149)
        await drain(app, 1)
        await audit.purge(app, duly.Retention(dead_letters=0), confirm=True)
        await audit.erase(app, *(letter.id for letter in letters), confirm=True)
        assert len(await app.search(type="aside", limit=200)) == 150


async def test_a_copy_that_is_unfinished_or_held_is_named_and_nothing_goes(app):
    [letter] = await line(app, 1)
    replay = await letter.replay()
    with pytest.raises(duly.WrongState, match=f"{replay.id}, which has a copy.* is accepted"):
        await audit.erase(app, letter.id, confirm=True)
    await replay.cancel()
    await audit.place_hold(app, replay.id, "why")
    with pytest.raises(duly.WrongState, match=f"{replay.id}, which has a copy.* under a hold"):
        await audit.erase(app, letter.id, confirm=True)
    assert await types_left(app) == ["aside", "charge", "charge"]


async def test_a_replay_that_slips_in_is_named(app, monkeypatch):
    [letter] = await line(app, 1)
    store = await runtime_of(app).store()
    purge = store.purge

    async def overtaken(*given):
        await letter.replay()
        return await purge(*given)

    monkeypatch.setattr(store, "purge", overtaken)
    with pytest.raises(duly.WrongState, match=r"has a copy.*only the others are deleted"):
        await audit.erase(app, letter.id, confirm=True)


async def test_a_redelivered_message_goes_with_the_first(app):
    class Refusing(Sink):
        type: Literal["refusing"] = "refusing"

        async def send(self, parcel, shared):
            raise Undelivered("sink.refused", retry=False)

    delivery = Delivery(app, sinks=[Refusing])
    first = await delivery.submit(
        {"sink": {"type": "refusing"}, "payload": "canary", "delay_seconds": 0}
    )
    await drain(app)
    await delivery.redeliver(first.message_id)
    await drain(app)
    await audit.erase(app, first.message_id, confirm=True)
    assert await app.search() == []


@pytest.mark.parametrize("delay", [0, 3600])
@pytest.mark.parametrize("made", ["operation", "message"])
async def test_what_a_sink_made_in_its_last_millisecond_is_no_copy(sqlite_backend, made, delay):
    def message(payload, delay):
        return {"sink": {"type": "noting"}, "payload": payload, "delay_seconds": delay}

    class Noting(Sink):
        type: Literal["noting"] = "noting"

        async def send(self, parcel, shared):
            if b"canary" in parcel.body and made == "message":
                await delivery.submit(message("unrelated", delay))
            elif b"canary" in parcel.body:
                await aside.defer(Note(text="unrelated"), delay=delay)

    async with duly.App(sqlite_backend.url) as app:
        aside, delivery = echo_on(app, "aside"), Delivery(app, sinks=[Noting])
        sent = [await delivery.submit(message("canary", 0)) for _ in range(100)]
        await drain(app, 1)
        await audit.purge(app, duly.Retention(payloads=0), confirm=True)
        await audit.erase(app, *(each.message_id for each in sent), confirm=True)
        assert len(await app.search(limit=200)) == 100


async def test_replays_of_format_1_are_found_without_an_origin(sqlite_backend):
    async with duly.App(sqlite_backend.url) as app:
        _, middle, _ = await line(app)
        with closing(sqlite3.connect(sqlite_backend.path, isolation_level=None)) as connection:
            connection.execute("UPDATE duly_operations SET origin_id = NULL")
        await audit.erase(app, middle.id, confirm=True)
        assert await types_left(app) == ["aside"] * 3


async def test_a_file_too_large_to_rewrite_is_reported(sqlite_backend, monkeypatch, caplog):
    monkeypatch.setattr("duly.store.sqlite.scrubbing.MOST_REWRITTEN", 0)
    async with duly.App(sqlite_backend.url) as app:
        done = await echo_on(app).execute(Note(text="canary"), key="k")
        await audit.erase(app, done.id, confirm=True)
        assert b"canary" not in files_of(sqlite_backend)
    assert "VACUUM" in caplog.text
