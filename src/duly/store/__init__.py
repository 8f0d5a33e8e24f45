"""The store port and its implementations. A driver is imported only when its URL is opened."""

from duly.model.errors import Misuse
from duly.store.port import Store


async def open_store(url: str, *, create: bool = True) -> Store:
    """Open the store at `url` and bring its schema up to date.

    With `create=False` nothing is made or changed, and a missing store is an error.
    """
    scheme, separator, rest = url.partition("://")
    if separator and scheme.lower() == "sqlite":
        from duly.store.sqlite import open_sqlite

        return await open_sqlite(rest, create=create)
    # The rest of a URL may hold a password.
    found = f"begins with {scheme[:20]}://" if separator else "has no scheme"
    raise Misuse(f"the store URL {found}; use sqlite:///relative.db or sqlite:////absolute.db")
