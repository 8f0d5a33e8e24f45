"""Searches that answer quickly whatever is stored, by looking only so far at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from duly.store.port import Query, Store, Stored

T = TypeVar("T")

REACH = 10_000
_GROWTH = 8


class Page(NamedTuple, Generic[T]):
    """Newest first. If `after` is set there may be more beyond it, even when the page is short."""

    items: list[T]
    after: str | None


async def search(store: Store, queries: Sequence[Query]) -> list[Stored]:
    """Browse until the page is full, so that a short one means that nothing more matches."""
    found, after = await browse(store, queries)
    while after is not None and (left := queries[0].limit - len(found)):
        more, after = await browse(store, [replace(q, after=after, limit=left) for q in queries])
        found += more
    return found


async def browse(store: Store, queries: Sequence[Query]) -> Page[Stored]:
    """Return a page of what matches any of the queries, which have one limit."""
    pages = [await _sift(store, query) for query in queries]
    after = max((page.after for page in pages if page.after), default=None)
    found = {each.id: each for page in pages for each in page.items if each.id >= (after or "")}
    return _cut([found[key] for key in sorted(found, reverse=True)], queries[0].limit, after)


async def _sift(store: Store, query: Query) -> Page[Stored]:
    wanted = query.limit + 1
    if query.correlation_id is not None:
        return _cut(await store.search(replace(query, limit=wanted)), query.limit, None)
    given: list[str | None] = [by for by in (query.state, query.type) if by is not None]
    indexes = given or [None]
    found: list[Stored] = []
    after, size, reach = query.after, wanted, max(wanted, REACH)
    while size:  # it starts small, as most pages are filled by the first few
        walks = [await store.newest(by, after, size) for by in indexes]
        # Each index has every match, so the best is the one that gets furthest back.
        if ids := min(walks, key=lambda walk: walk[-1] if len(walk) == size else ""):
            found += await store.search(replace(query, among=ids, limit=wanted - len(found)))
        after = ids[-1] if len(ids) == size else None
        if len(found) == wanted or after is None:
            break
        reach -= size
        size = min(size * _GROWTH, reach)
    return _cut(found, query.limit, after)


def _cut(found: list[Stored], limit: int, after: str | None) -> Page[Stored]:
    return Page(found[:limit], found[limit - 1].id if len(found) > limit else after)
