"""The store port and its implementations. A driver is imported only when its URL is opened."""

from importlib.util import find_spec

from duly.model.errors import Misuse, install_line
from duly.store.port import Store

_KINDS = {
    "sqlite": "sqlite",
    "postgresql": "postgres",
    "postgres": "postgres",
    "redis": "redis",
    "rediss": "redis",
    "valkey": "redis",
    "valkeys": "redis",
    "unix": "redis",
}


def split_url(url: str) -> tuple[str, str]:
    """Return the kind of store and what follows `://`. A `+driver`, as SQLAlchemy has, is ignored."""
    scheme, separator, rest = url.strip().partition("://")
    if separator and (kind := _KINDS.get(scheme.lower().partition("+")[0])):
        return kind, rest
    # The rest of a URL may hold a password.
    found = f"begins with {scheme[:20]}://" if separator else "has no scheme"
    raise Misuse(
        f"the store URL {found}; use sqlite:///relative.db, sqlite:////absolute.db, "
        "postgresql://user:password@host/database or redis://host:6379/0"
    )


async def open_store(url: str, *, create: bool = True) -> Store:
    """Open the store at `url` and bring its schema up to date.

    With `create=False` nothing is made or changed, and a missing store is an error.
    """
    kind, rest = split_url(url)
    if kind == "sqlite":
        from duly.store.sqlite import open_sqlite

        return await open_sqlite(rest, create=create)
    if kind == "redis":
        if find_spec("redis") is None or find_spec("hiredis") is None:
            raise Misuse(f"Redis needs redis-py and hiredis; run {install_line('redis')}")
        from duly.store.redis.store import open_redis

        return await open_redis(url.strip(), create=create)
    if find_spec("asyncpg") is None:
        raise Misuse(f"PostgreSQL needs asyncpg; run {install_line('postgres')}")
    from duly.store.postgres.store import open_postgres

    return await open_postgres(rest, create=create)


def schema_sql(url: str, found: int = 0) -> str:
    """Return the statements that make or upgrade a PostgreSQL store, without connecting to it."""
    from duly.store.postgres import address, schema

    kind, rest = split_url(url)
    if kind != "postgres":
        raise Misuse("--sql is for PostgreSQL; give its URL with --store, such as postgresql://")
    return schema.script(address.Address.parse(rest), found)
