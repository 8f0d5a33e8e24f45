"""Python may run a `__del__` anywhere, also on a thread that is in the middle of a call to SQLite."""

import sys
import threading

import pytest

import duly
from duly.engine.support.batcher import Batcher
from duly.engine.support.sync import run_sync
from duly.store.sqlite import store as sqlite_store
from tests.engine.kit import Job, doubler
from tests.support.waiting import PATIENCE


def test_a_call_amid_the_threads_own_write_is_refused_and_does_not_hang(tmp_path, monkeypatch):
    app = duly.App(f"sqlite:///{tmp_path}/duly.db")
    doubler(app)
    double, admitting, refused = app.named("double"), sqlite_store.admitting, []

    def interrupted(admissions):
        try:
            first.cancel_sync()
        except duly.Misuse as error:
            refused.append(str(error))
        return (yield from admitting(admissions))

    first = double.defer_sync(Job())
    monkeypatch.setattr(sqlite_store, "admitting", interrupted)
    monkeypatch.setattr(Batcher, "quiet", True)
    thread = threading.Thread(target=double.defer_sync, args=[Job()], daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert ["__del__" in it for it in refused] == [True]
    assert first.cancel_sync()
    assert len(app.search_sync(state="accepted")) == 1
    run_sync(app.close())


@pytest.mark.parametrize("script", ["admitting", "fetch"], ids=["writing", "reading"])
async def test_so_is_a_call_on_a_thread_of_sqlite(tmp_path, monkeypatch, script):
    def interrupted(*arguments):
        monkeypatch.undo()
        try:
            first.cancel_sync()
        except duly.Misuse as error:
            refused.append(str(error))
        return (yield from whole(*arguments))

    app = duly.App(f"sqlite:///{tmp_path}/duly.db")
    doubler(app)
    double, whole, refused = app.named("double"), getattr(sqlite_store, script), []
    async with app:
        first = await double.defer(Job())
        monkeypatch.setattr(sqlite_store, script, interrupted)
        await double.defer(Job())
        assert (await first.status()).state == "accepted"
    assert ["__del__" in it for it in refused] == [True]


def test_so_is_a_call_while_python_exits(tmp_path, monkeypatch):
    app = duly.App(f"sqlite:///{tmp_path}/duly.db")
    with monkeypatch.context() as patch, pytest.raises(duly.Misuse, match="while Python exits"):
        patch.setattr(sys, "is_finalizing", lambda: True)
        app.search_sync()
