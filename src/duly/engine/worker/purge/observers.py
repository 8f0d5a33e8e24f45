"""What the store keeps about each observer, and how a purge waits for those that are behind."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace

from duly.engine.runtime.runtime import Runtime
from duly.engine.worker.purge.scopes import STOPPED_AFTER
from duly.model.time import SECOND, rfc3339, to_datetime
from duly.store.audit_log import AuditEntry
from duly.store.port import Document, Store

KIND = "observer"
# When a purge last took unread records. It is apart, as any write to progress interrupts a batch.
OVERTAKEN = "observer.overtaken"


@dataclass(frozen=True)
class ObserverPlace:
    """Before `until`, only `holder` may deliver. Without a holder, that is a backoff.

    Once `until` has passed, it tells when a worker last ran the observer.
    """

    cursor: str | None = None
    holder: str | None = None
    until: int = 0
    failures: int = 0
    error: str | None = None

    @classmethod
    def of(cls, document: Document) -> "ObserverPlace":
        """Read a document."""
        return cls(**json.loads(document.body))

    def document(self, name: str, version: int) -> Document:
        """Return the document that is written over `version`."""
        return Document(KIND, name, json.dumps(asdict(self)), version)


def declared(runtime: Runtime) -> set[str]:
    """The names of an app's observers, to read or add to."""
    names: set[str] = runtime.features.setdefault(ObserverPlace, set())
    return names


async def load(store: Store, name: str) -> tuple[ObserverPlace, int]:
    """Return an observer's progress and the version of its document, which is 0 before it runs."""
    for document in await store.documents(KIND, name):
        return ObserverPlace.of(document), document.version
    return ObserverPlace(), 0


async def overtaken_at(store: Store, name: str) -> str | None:
    """When a purge last took records that an observer had not read, in RFC 3339."""
    return next((document.body for document in await store.documents(OVERTAKEN, name)), None)


log = logging.getLogger("duly.observer")

# How far past its period a part waits for an observer.
LONGEST_WAIT = 7 * 86_400 * SECOND


@dataclass(frozen=True)
class Unread:
    """Those of some operations that an observer has still to read."""

    observer: str
    live: bool
    ids: set[str]


async def unread_by_observers(
    store: Store, declared: Collection[str], ids: Sequence[str], now: int
) -> list[Unread]:
    """Ask every observer of the store. A `declared` one is live, even before it first runs."""
    known = dict.fromkeys(declared, ObserverPlace())
    known |= {document.name: ObserverPlace.of(document) for document in await store.documents(KIND)}
    return [
        Unread(name, name in declared or not it.until or now - it.until <= STOPPED_AFTER, unread)
        for name, it in known.items()
        if (unread := await store.unread(it.cursor, ids))
    ]


async def date_observers(store: Store, now: int) -> None:
    """An observer whose last run has no time counts as live, so its week starts here."""
    for document in await store.documents(KIND):
        if not (progress := ObserverPlace.of(document)).until:
            dated = replace(progress, until=now)
            await store.write_document(dated.document(document.name, document.version))


async def overtake(store: Store, backlog: Unread, ids: Collection[str], actor: str) -> None:
    """Leave notice for an observer, before a purge takes parts of these operations."""
    name, count = backlog.observer, len(backlog.ids.intersection(ids))
    if not count:
        return
    version = sum(document.version for document in await store.documents(OVERTAKEN, name))
    at = rfc3339(to_datetime(await store.now()))
    await store.write_document(Document(OVERTAKEN, name, at, version))
    if backlog.live or not version:  # one that was removed is reported once
        data = {"observer": name, "operations": count}
        await store.audit([AuditEntry("observer.overtaken", actor, None, data)])
        log.error(
            'observer "%s" misses records of %d operations, which a purge could not wait for; '
            "see `duly observer list`",
            *(name, count),
        )
