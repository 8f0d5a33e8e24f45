"""Under test, a store that is apart from the default database, and still follows its `atomic`.

Duly's own connections cannot reach a database in memory, a test without a test database must not
reach the real one, and a sandbox brings its own store.
"""

import itertools
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

from duly.django.databases import is_in_memory
from duly.store import split_url
from duly.store.drivers import BlockingRunner
from duly.store.drivers.django import DjangoLink

_OUTERMOST = "duly_outermost"  # stands for the `atomic` block that has no savepoint


class StandIn:
    """Knows whether tests are running, and gives those that need it a temporary SQLite file."""

    def __init__(self) -> None:
        self._real_name: object = None
        self._connections: list[Any] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._user: tuple[int, object] | None = None
        self._url = ""

    def remember(self) -> None:
        """Note the database's name before a test run changes it, and this thread's connections."""
        self._real_name = connections.settings[DEFAULT_DB_ALIAS]["NAME"]
        self._connections = list(connections.all())

    @property
    def testing(self) -> bool:
        """Whether a runner has called `setup_test_environment`, or pytest-django is collecting.

        `mail.outbox` would not tell, since the `locmem` backend makes one in any process.
        """
        state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
        return hasattr(state, "saved_data") or "pytest_django.plugin" in sys.modules

    def connections_in_a_test_case(self) -> list[Any]:
        """The connections on which a `TestCase` has its transaction open."""
        return [each for each in self._connections if _test_blocks(each)]

    def url(self) -> str | None:
        """The temporary store, if the default database cannot be one. Each `TestCase` gets a new one."""
        if not self.testing:
            return None
        database = connections.settings[DEFAULT_DB_ALIAS]
        is_real = database["NAME"] == self._real_name != database["TEST"]["NAME"]
        if not (is_real or is_in_memory(database)):
            return None
        blocks = [block for each in self._connections for block in _test_blocks(each)]
        with self._lock:
            if (user := (os.getpid(), blocks[-1] if blocks else None)) != self._user:
                self._folder = self._folder or tempfile.TemporaryDirectory(prefix="duly-")
                name = f"{os.getpid()}-{next(self._numbers)}.db"
                self._user, self._url = user, f"sqlite:///{Path(self._folder.name, name)}"
            return self._url

    def empty(self) -> None:
        """Give the next call a new store."""
        self._user = None


stand_in = StandIn()


def _test_blocks(connection: Any) -> list[object]:
    return [block for block in connection.atomic_blocks if block._from_testcase]


def user_blocks(connection: Any) -> list[str]:
    """Name the open `atomic` blocks that can roll back, apart from those around a `TestCase`."""
    names = [_OUTERMOST, *connection.savepoint_ids]
    pairs = zip(reversed(connection.atomic_blocks), reversed(names), strict=False)
    return [name for block, name in pairs if name and not block._from_testcase][::-1]


class ShadowConnection:
    """A connection to the store, which commits and rolls back when a Django connection does."""

    def __init__(self, leader: Any) -> None:
        self.connection: Any = None
        self._leader = leader
        self._url = ""
        self._open: list[str] = []
        self._follow("_commit", lambda: self._release(_OUTERMOST))
        self._follow("_rollback", self._close)
        self._follow("_close", self._close)
        self._follow("_savepoint_commit", self._release)
        self._follow("_savepoint_rollback", self._roll_back)

    @classmethod
    def of(cls, leader: Any) -> "ShadowConnection":
        """Return the connection's follower."""
        if not hasattr(leader, "duly_follower"):
            leader.duly_follower = cls(leader)
        found: ShadowConnection = leader.duly_follower
        return found

    @property
    def has_begun(self) -> bool:
        """Whether it has a transaction open."""
        return bool(self._open)

    def connect(self, url: str) -> None:
        """Have a connection to that store."""
        if self.connection is None or url != self._url:
            self._close()
            self.connection, self._url = _connect(url), url

    def catch_up(self) -> bool:
        """Open a savepoint for each of the user's blocks, and say whether there are any."""
        for name in user_blocks(self._leader):
            if name not in self._open:
                if not self._open:
                    self.connection.execute("BEGIN")
                self.connection.execute(f"SAVEPOINT {name}")
                self._open.append(name)
        return bool(self._open)

    def _follow(self, method: str, then: Callable[..., None]) -> None:
        """Django has no signal for a rollback, nor for the end of a savepoint."""
        first = getattr(self._leader, method)

        def both(*arguments: str) -> None:
            first(*arguments)
            then(*arguments)

        setattr(self._leader, method, both)

    def _release(self, name: str) -> None:
        if name in self._open:
            del self._open[self._open.index(name) :]
            self.connection.execute(f"RELEASE {name}" if self._open else "COMMIT")
            if not self._open:
                self._close()

    def _roll_back(self, name: str) -> None:
        if self._open[:1] == [name]:
            self._close()
        elif name in self._open:
            del self._open[self._open.index(name) + 1 :]
            self.connection.execute(f"ROLLBACK TO {name}")

    def _close(self) -> None:
        connection, self.connection, self._open = self.connection, None, []
        if connection is not None:
            connection.close()


def _connect(url: str) -> Any:
    kind, location = split_url(url)
    if kind == "sqlite":
        import sqlite3

        return sqlite3.connect(location[1:], isolation_level=None, check_same_thread=False)
    import psycopg

    from duly.store.postgres.address import Address

    return psycopg.connect(Address.parse(location).dsn, autocommit=True)


class StandInLink(DjangoLink):
    """Django's connection, with Duly's statements sent over its follower."""

    def __init__(self, owner: Any, call: BlockingRunner, url: str) -> None:
        super().__init__(owner, call)
        self.dialect = "sqlite" if split_url(url)[0] == "sqlite" else "postgresql"
        self._follower, self._url = ShadowConnection.of(connections[owner.alias]), url

    def _connections(self) -> tuple[Any, Any]:
        self._follower.connect(self._url)
        return self._follower.connection, self._follower.connection

    def _join(self) -> bool:
        self._follower.connect(self._url)
        return self._follower.catch_up()

    def _in_transaction(self) -> bool:
        return bool(user_blocks(self._owner))

    def _begin(self) -> None:
        super()._begin()
        self._join()

    def _finish(self, *, commit: bool) -> None:
        self._was_cut &= commit  # the rollback closes the connection that was cut
        super()._finish(commit=commit)
