"""The project's `App`: its store is the default database, and its calls join `atomic` blocks."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

from asgiref.sync import AsyncToSync, sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections

from duly.django.attempts import like_a_request
from duly.django.databases import url_of
from duly.django.stand_in import ShadowConnection, StandInLink, stand_in, user_blocks
from duly.engine.app import App, runtime_of
from duly.engine.support.current import current_attempt
from duly.engine.support.exits import own_loops
from duly.engine.support.sync import calling_thread
from duly.store import split_url
from duly.store.drivers import BlockingRunner, Link
from duly.store.drivers.django import DjangoLink

T = TypeVar("T")

_CLOSE_SECONDS = 30


class Project:
    """What the engine asks of Django."""

    schema: str | None = None  # on PostgreSQL, if the settings name one

    def url(self) -> str:
        """The default database as it is now. A test run renames it after the app has loaded."""
        return stand_in.url() or url_of(connections.settings[DEFAULT_DB_ALIAS], self.schema)

    async def open_transaction(self) -> Link | None:
        """The link to the `atomic` block that the caller is in, if any."""
        call = _callers_thread()
        return None if call is None else await call(lambda: self._link_in_atomic(call))

    async def may_hold_write_lock(self) -> bool:
        """Whether the caller is in an `atomic` block that reaches a SQLite store."""
        call = _callers_thread()
        return call is not None and await call(self._in_atomic_on_sqlite)

    def _in_atomic_on_sqlite(self) -> bool:
        connection = connections[DEFAULT_DB_ALIAS]
        if (url := self.apart()) is None:
            return bool(connection.in_atomic_block and connection.vendor == "sqlite")
        if connection.vendor == "sqlite":  # a test refuses what the real database would
            return bool(user_blocks(connection))
        return split_url(url)[0] == "sqlite" and ShadowConnection.of(connection).has_begun

    def _link_in_atomic(self, call: BlockingRunner) -> Link | None:
        connection = connections[DEFAULT_DB_ALIAS]
        if not connection.in_atomic_block:
            return None
        if (url := self.apart()) is None:
            return DjangoLink(connection, call)
        joins = user_blocks(connection) and split_url(url)[0] != "redis"
        return StandInLink(connection, call, url) if joins else None

    def apart(self) -> str | None:
        """The store's URL, in a test whose store is not the default database."""
        return (runtime_of(app).url or stand_in.url()) if stand_in.testing else None


def _callers_thread() -> BlockingRunner | None:
    """Async code is inside `atomic` only if blocking code has called it and waits for it."""
    if call := calling_thread():
        return call
    executor = getattr(AsyncToSync.executors, "current", None)
    if executor is None or executor._broken:
        return None
    if current_attempt.get() or asyncio.get_running_loop() in own_loops:
        return None  # which has only inherited the context, from a thread that may be blocked
    return _call_there


async def _call_there(function: Callable[[], T]) -> T:
    return await sync_to_async(function)()


class ProjectApp(App):
    """An `App` whose store follows the default database, unless one is set."""

    @property
    def store(self) -> str | None:
        """The store's URL."""
        return self._runtime.url or project.url()

    @store.setter
    def store(self, url: str | None) -> None:
        self._runtime.url = None if url == project.url() else url


def close_store() -> None:
    """Close Duly's connections on every loop. The next call opens them again."""
    for closing in runtime_of(app).close_everywhere():
        with contextlib.suppress(TimeoutError):
            closing.result(_CLOSE_SECONDS)


project = Project()
app: App = ProjectApp(around_attempt=like_a_request)
runtime_of(app).framework = project
