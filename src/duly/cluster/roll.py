"""The roll: a document in the store for each run of a node, which outlasts the node's lease.

A coordinator forgets a node whose lease has lapsed, and gives its worker ID to the next. So a node
that is on the roll and no longer a member has departed, and was lost unless it signed out. Nobody
has to see it go, so this holds for the last node too, and with either coordinator.
"""

import asyncio
import contextlib
from collections.abc import Container, Iterable

import msgspec

from duly.cluster.port import Member
from duly.model.errors import StoreError
from duly.model.time import SECOND
from duly.store.port import Document, Store

KEPT_FOR = 86_400 * SECOND
MOST_KEPT = 50  # of the lost, and as many that left, so that a deployment hides no loss
_KIND = "node"
_SIGN_SECONDS = 10
_SILENCE = 6 * _SIGN_SECONDS * SECOND  # after which a node is lost, whatever its coordinator knows


class RollEntry(msgspec.Struct, frozen=True):
    """A node as it last signed, at `seen` by the store's clock."""

    member: Member
    coordinator: str
    seen: int
    left: bool


async def attend(store: Store, member: Member, coordinator: str) -> None:
    """Keep a member that has registered on the roll, until this is cancelled."""
    pruned = False
    while True:
        with contextlib.suppress(StoreError):  # the worker reports an outage
            await sign(store, member, coordinator)
            if not pruned:
                await _prune(store)
                pruned = True
        await asyncio.sleep(_SIGN_SECONDS)


async def sign(store: Store, member: Member, coordinator: str, *, left: bool = False) -> None:
    """Write that a member is here now, or that it leaves."""
    body = msgspec.json.encode(RollEntry(member, coordinator, await store.now(), left)).decode()
    while True:
        version = sum(each.version for each in await store.documents(_KIND, member.id))
        if await store.write_document(Document(_KIND, member.id, body, version)):
            return


async def departed(
    store: Store, now: int, members: Container[str], coordinator: str | None
) -> list[RollEntry]:
    """Return the latest departures first. `coordinator` gave `members` after `now`, if any did."""

    def is_gone(entry: RollEntry) -> bool:
        # One that has signed since `now` may have joined after the members were read.
        silent_since = now if entry.coordinator == coordinator else now - _SILENCE
        return entry.member.id not in members and (entry.left or entry.seen < silent_since)

    return _kept(filter(is_gone, map(_read, await store.documents(_KIND))), now)


async def _prune(store: Store) -> None:
    """Only a node's start lengthens the roll, so that is when it is cut."""
    now = await store.now()
    entries = {document: _read(document) for document in await store.documents(_KIND)}
    gone = {doc: it for doc, it in entries.items() if it.left or it.seen < now - _SILENCE}
    kept = {entry.member.id for entry in _kept(gone.values(), now)}
    for document in gone:
        if document.name not in kept:
            await store.delete_document(document)


def _kept(gone: Iterable[RollEntry], now: int) -> list[RollEntry]:
    latest = sorted((it for it in gone if now - it.seen < KEPT_FOR), key=lambda it: -it.seen)
    lost, left = [it for it in latest if not it.left], [it for it in latest if it.left]
    return sorted(lost[:MOST_KEPT] + left[:MOST_KEPT], key=lambda it: -it.seen)


def _read(document: Document) -> RollEntry:
    return msgspec.json.decode(document.body, type=RollEntry)
