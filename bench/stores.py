"""Any of Duly's stores by name."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from bench.server import running_redis, running_server

NAMES = {"postgres": "PostgreSQL", "sqlite": "SQLite", "redis": "Redis"}
Fresh = Callable[[], AbstractContextManager[str]]


@contextmanager
def new_file() -> Iterator[str]:
    """Yield the URL of a SQLite store beside the checkout, since /tmp may be in memory."""
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        yield f"sqlite:///{Path(folder, 'duly.db').absolute()}"


@contextmanager
def _redis() -> Iterator[str]:
    with running_redis(appendfsync="always") as server, server.database() as url:
        yield url


@contextmanager
def running(store: str, **postgres_settings: object) -> Iterator[Fresh]:
    """Yield a function that opens another empty store, which syncs every commit, and gives its URL."""
    if store == "postgres":
        with running_server(**postgres_settings) as server:
            yield server.database
    else:
        yield new_file if store == "sqlite" else _redis


@contextmanager
def as_usual(store: str) -> Iterator[Fresh]:
    """As `running`, but Redis syncs its log each second, as it usually does."""
    if store == "redis":
        with running_redis() as server:
            yield server.database
    else:
        with running(store) as fresh:
            yield fresh
