"""Picks the host for a store, and the link for whatever a user has passed as a connection."""

from collections.abc import Callable
from typing import Any, TypeVar

from duly.model.errors import Misuse
from duly.store.drivers.alchemy import AlchemyLink
from duly.store.drivers.asynchronous import AsyncpgLink, AsyncPsycopgLink
from duly.store.drivers.dbapi import CursorLink
from duly.store.drivers.django import DjangoLink
from duly.store.drivers.host import Host
from duly.store.drivers.link import BlockingRunner, Link
from duly.store.sql.base import SqlStore

T = TypeVar("T")

# `duly.django` replaces this, since under test its store may be apart from the database.
django_link: Callable[[Any, BlockingRunner], Link] = DjangoLink


def host_for(store: SqlStore, lease: float) -> Host:
    """The host that fits an open store."""
    opened: Any = store
    if opened.url.startswith("sqlite:"):
        from duly.store.drivers.sqlite import SqliteHost

        return SqliteHost(opened, lease)
    from duly.store.drivers.postgres import PostgresHost

    return PostgresHost(opened, lease)


async def link_to(given: Any, call: BlockingRunner | None) -> Link:
    """`call` reaches the thread that waits in a `_sync` method, and is `None` for async code."""
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(given).__mro__}
    here: BlockingRunner = call or _at_once
    if kinds & {"sqlalchemy.scoped_session", "sqlalchemy.async_scoped_session"}:
        return await link_to(await here(given), call)
    if kinds & {"sqlalchemy.Session", "sqlalchemy.Connection"}:
        return await here(lambda: AlchemyLink(given, here))
    if kinds & {"django.ConnectionProxy", "django.BaseDatabaseWrapper"}:
        return await here(lambda: django_link(given, here))
    if "sqlite3.Connection" in kinds:
        return CursorLink(given, "sqlite", here)
    if kinds & {"psycopg.Connection", "psycopg2.connection"}:
        return CursorLink(given, "postgresql", here)
    link: Link
    if kinds & {"asyncpg.Connection", "asyncpg.PoolConnectionProxy"}:
        link = AsyncpgLink(given)
    elif "psycopg.AsyncConnection" in kinds:
        link = AsyncPsycopgLink(given)
    elif not kinds & {"sqlalchemy.AsyncSession", "sqlalchemy.AsyncConnection"}:
        raise _refusal(type(given).__name__, kinds)
    elif call is None:
        link = await given.run_sync(
            AlchemyLink, lambda function: given.run_sync(lambda _: function())
        )
    if call is not None:
        raise Misuse(
            f"{type(given).__name__} is an asynchronous connection; "
            "await the plain method instead of its _sync twin"
        )
    return link


async def _at_once(function: Callable[[], T]) -> T:
    return function()


def _refusal(name: str, kinds: set[str]) -> Misuse:
    if any(kind.endswith(("Pool", "Engine", "sessionmaker")) for kind in kinds):
        return Misuse(
            f"{name} hands out connections, and has no transaction to join; "
            "pass the connection or session that your own writes go through"
        )
    return Misuse(
        f"{name} is not a connection that Duly can use; pass one of asyncpg, psycopg, psycopg2, "
        "sqlite3 or Django, or a SQLAlchemy session or connection"
    )
