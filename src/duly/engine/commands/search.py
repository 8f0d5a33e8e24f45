"""Finds operations by their tags, owner, state, type and times. A page comes quickly, whatever is stored."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Generic, NamedTuple, TypeAlias, TypeVar
from uuid import UUID

from duly.engine.commands.access import UNBOUNDED, Access
from duly.engine.runtime.runtime import Runtime
from duly.model.caller import LOCAL
from duly.model.errors import Misuse
from duly.model.ids import parse_id
from duly.model.names import check_name
from duly.model.states import State
from duly.model.tags import read_sought, term
from duly.model.time import SECOND, to_micros
from duly.store.encrypted import require_label_key
from duly.store.port import Query, Store, Stored

T = TypeVar("T")
_Index: TypeAlias = Callable[[str | None, int], Awaitable[Sequence[str]]]

MAX_PAGE = 10_000
REACH = 10_000  # operations that one scan looks through
_GROWTH = 8
_CLOCK_SKEW = 3600 * SECOND  # an ID has the time of the process that made it


class Page(NamedTuple, Generic[T]):
    """Newest first. If `after` is set there may be more beyond it, even when the page is short."""

    items: list[T]
    after: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    """What to look for, as a caller gave it. `after` is the last ID of the page before."""

    state: State | str | None = None
    any_of: Sequence[State] = ()  # in place of `state`
    type: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    correlation_id: str | UUID | None = None
    tenant: str | None = None
    queue: str | None = None
    tags: Mapping[str, object] | None = None  # all of which it has; values are compared as text
    tagged: str | Sequence[str] | None = None  # as people type them: name=value, or a value alone
    shows: Sequence[str] = ()  # texts that the projected value must hold
    once_shown: Sequence[str] = ()  # such texts, which stand for `tags` in what format 1 stored
    after: str | UUID | None = None
    limit: int = 100


async def search(runtime: Runtime, wanted: Filter, access: Access = UNBOUNDED) -> list[Stored]:
    """Scan until the page is full, so that a short one means that nothing more matches."""
    store, queries = await _prepare(runtime, wanted, access)
    found, after = await scan(store, queries)
    while after is not None and (left := wanted.limit - len(found)):
        queries = [replace(q, after=min(after, q.after or after), limit=left) for q in queries]
        more, after = await scan(store, queries)
        found += more
    return found


async def search_briefly(runtime: Runtime, wanted: Filter, access: Access) -> Page[Stored]:
    """Return what one scan finds, however rare the matches are."""
    return await scan(*await _prepare(runtime, wanted, access))


async def _prepare(runtime: Runtime, wanted: Filter, access: Access) -> tuple[Store, list[Query]]:
    queries, store = _queries(wanted, access), await runtime.store()
    if queries[0].tags:
        await require_label_key(store)
    return store, queries + await _before_tags(store, wanted, queries)


async def _before_tags(store: Store, wanted: Filter, queries: list[Query]) -> list[Query]:
    """Format 1 had no tags, so what it stored is looked through, from the migration back."""
    if not wanted.once_shown or not (migrated := await store.documents("format", "2")):
        return []
    last = str(UUID(int=(int(migrated[0].body) + _CLOCK_SKEW) // 1000 << 80))
    shows = [*wanted.shows, *wanted.once_shown]
    return [replace(q, tags=(), shows=shows, after=min(last, q.after or last)) for q in queries]


def _queries(wanted: Filter, access: Access) -> list[Query]:
    """Check a filter, and keep it within the caller's reach. Each state gets a query."""
    if not isinstance(wanted.limit, int) or not 1 <= wanted.limit <= MAX_PAGE:
        raise Misuse(f"limit must be from 1 to {MAX_PAGE:,}; page with after")
    if wanted.state is not None and wanted.state not in list(State):
        raise Misuse(f"{wanted.state!r} is no state; the states are {', '.join(State)}")
    state = None if wanted.state is None else State(wanted.state)
    states: Sequence[State | None] = wanted.any_of or [state]
    if wanted.tenant is not None and not (isinstance(wanted.tenant, str) and wanted.tenant):
        raise Misuse("tenant must be a tenant's name; leave it out for every tenant")
    tenant = access.tenant or wanted.tenant
    query = Query(
        type=access.type or (None if wanted.type is None else check_name(wanted.type, "type")),
        since=None if wanted.since is None else to_micros(wanted.since, "since"),
        until=None if wanted.until is None else to_micros(wanted.until, "until"),
        correlation_id=None if wanted.correlation_id is None else parse_id(wanted.correlation_id),
        owner=access.owner,
        tenant=tenant if wanted.tenant in (None, tenant) else "",  # which names nobody
        queue=None if wanted.queue is None else check_name(wanted.queue, "queue"),
        tags=list(map(term, read_sought(wanted.tags, wanted.tagged))),
        shows=wanted.shows,
        after=None if wanted.after is None else parse_id(wanted.after),
        limit=wanted.limit,
    )
    return [replace(query, state=state) for state in states]


async def scan(store: Store, queries: Sequence[Query]) -> Page[Stored]:
    """Return a page of what matches any of the queries, from a bounded stretch of the store."""
    pages = [await _sift(store, query) for query in queries]
    after = max((page.after for page in pages if page.after), default=None)
    found = {each.id: each for page in pages for each in page.items if each.id >= (after or "")}
    return _cut([found[key] for key in sorted(found, reverse=True)], queries[0].limit, after)


async def _sift(store: Store, query: Query) -> Page[Stored]:
    wanted = query.limit + 1
    if query.correlation_id is not None:
        return _cut(await store.search(replace(query, limit=wanted)), query.limit, None)
    indexes = _indexes(store, query)
    found: list[Stored] = []
    after, size, reach = query.after, wanted, max(wanted, REACH)
    while size:  # it starts small, as most pages are filled by the first few
        if ids := await _furthest(indexes, after, size):
            found += await store.search(replace(query, among=ids, limit=wanted - len(found)))
        after = ids[-1] if len(ids) == size else None
        if len(found) == wanted or after is None:
            break
        reach -= size
        size = min(size * _GROWTH, reach)
    return _cut(found, query.limit, after)


def _indexes(store: Store, query: Query) -> list[_Index]:
    """The indexes that each have every match, the likeliest to be short first."""
    indexes: list[_Index] = [partial(store.listed, "tag", each) for each in query.tags]
    if query.owner is not None and query.owner != LOCAL.owner:
        indexes.append(partial(store.listed, "owner", query.owner))
    elif query.owner_suffix:
        indexes.append(partial(store.listed, "tenant", query.owner_suffix))
    indexes += [partial(store.newest, by) for by in (query.state, query.type) if by is not None]
    return indexes or [partial(store.newest, None)]


async def _furthest(indexes: list[_Index], after: str | None, size: int) -> Sequence[str]:
    """Take a step in each index, and return the one that gets furthest back."""
    walks = []
    for index in indexes:
        if len(walk := await index(after, size)) < size:
            return walk
        walks.append(walk)
    return min(walks, key=lambda walk: walk[-1])


def _cut(found: list[Stored], limit: int, after: str | None) -> Page[Stored]:
    return Page(found[:limit], found[limit - 1].id if len(found) > limit else after)
