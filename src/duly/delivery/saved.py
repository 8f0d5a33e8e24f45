"""How destinations are stored: one document each, in an order that keeps a tenant's together."""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple, Self

import msgspec

from duly.engine.runtime.controls import Scope
from duly.model.limit import fair_lane, key_text
from duly.model.sealed import ENCRYPTED, is_sealed, require_clear, stand_in
from duly.model.states import MESSAGE_TYPE
from duly.store.port import Document, Store

KIND = "registry.duly.destinations"  # as format 1 named it
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_TENANTS, _END = "~", "~~"  # no name sorts after the first, and no tenant's after the second
_PAGE = 1000


def is_name(name: object) -> bool:
    """Whether a destination could have this name."""
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


class DestinationName(NamedTuple):
    """Which destination is meant. Each tenant has its own names."""

    tenant: str | None
    name: str

    @property
    def document(self) -> str:
        """The name of its document. A tenant's share a prefix, which no name can spell."""
        if self.tenant is None:
            return self.name
        return f"{_TENANTS}{self.tenant.encode(errors='surrogatepass').hex()}/{self.name}"

    @property
    def key(self) -> str | tuple[str, str]:
        """The key of its lane."""
        return self.name if self.tenant is None else (self.tenant, self.name)

    def lane(self, hash_key: bytes) -> Scope:
        """The gate that its messages pass."""
        text = key_text(self.key)
        return Scope(fair_lane(MESSAGE_TYPE, text, hash_key), MESSAGE_TYPE, text)


class Saved(msgspec.Struct, frozen=True, omit_defaults=True):
    """The sink stays text, so that a process that lacks its kind can still list and delete it."""

    type: str
    sink: str
    shown: str
    updated_at: int
    tenant: str | None = None
    shared: bool = True  # format 1 did not store this, and shared every destination
    events: tuple[str, ...] = ()
    disabled_at: int | None = None
    disabled_reason: str | None = None
    old_secret: str | None = None
    old_secret_until: int = 0

    def serves(self, tenant: str | None) -> bool:
        """Whether the callers of a tenant may send to it."""
        return self.shared or self.tenant == tenant

    def __repr__(self) -> str:
        return f"<Saved {self.type}>"


class StoredDestination(NamedTuple):
    """A destination as the store has it."""

    address: DestinationName
    saved: Saved
    version: int

    @classmethod
    def of(cls, document: Document) -> Self:
        """Read a document."""
        require_clear(document.body, f"the destination {document.name}")
        saved = _DECODER.decode(document.body)
        return cls(
            DestinationName(saved.tenant, document.name.rpartition("/")[2]), saved, document.version
        )

    @classmethod
    def listed(cls, document: Document) -> Self:
        """As `of`, but one that does not decrypt says so, and can still be listed and deleted."""
        if not is_sealed(document.body):
            return cls.of(document)
        owner, _, name = document.name.removeprefix(_TENANTS).rpartition("/")
        tenant = bytes.fromhex(owner).decode(errors="surrogatepass") or None
        saved = Saved(ENCRYPTED, "", stand_in(document.body), 0, tenant, shared=tenant is None)
        return cls(DestinationName(tenant, name), saved, document.version)

    def replaced(self, saved: Saved) -> Document:
        """The document that stores `saved` in place of this."""
        return _document(self.address, saved, self.version)


_DECODER = msgspec.json.Decoder(Saved)


def _document(address: DestinationName, saved: Saved, version: int) -> Document:
    return Document(KIND, address.document, msgspec.json.encode(saved).decode(), version)


async def read(
    store: Store,
    addresses: Sequence[DestinationName],
    entry_of: Callable[[Document], StoredDestination] = StoredDestination.of,
) -> dict[DestinationName, StoredDestination]:
    """Return those of the destinations that exist."""
    names = [each.document for each in addresses if is_name(each.name)]
    return {it.address: it for it in map(entry_of, await store.named_documents(KIND, names))}


async def read_one(store: Store, address: DestinationName) -> StoredDestination | None:
    """Return a destination, if it exists."""
    return (await read(store, [address])).get(address) if is_name(address.name) else None


async def revise(
    store: Store, address: DestinationName, make: Callable[[Saved | None], Saved]
) -> StoredDestination:
    """Store what `make` returns for what is stored. It is asked again if someone writes meanwhile."""
    while True:
        old = await read_one(store, address)
        saved, version = make(old.saved if old else None), old.version if old else 0
        if old and saved == old.saved:
            return old
        if await store.write_document(_document(address, saved, version)):
            return StoredDestination(address, saved, version + 1)


async def delete(store: Store, address: DestinationName) -> StoredDestination | None:
    """Delete a destination, and return what it was, if anything."""
    while old := (await read(store, [address], StoredDestination.listed)).get(address):
        if await store.delete_document(old.replaced(old.saved)):
            break
    return old


async def page(
    store: Store, tenant: str | None, after: DestinationName | None, limit: int
) -> list[StoredDestination]:
    """Return a page of a tenant's destinations by name or, for `None`, of all by tenant and name."""
    first, last = ("", _END) if tenant is None else _span(tenant)
    first = max(first, after.document if after else "")
    return list(map(StoredDestination.listed, await store.document_range(KIND, first, last, limit)))


async def owned(store: Store, tenant: str | None) -> AsyncIterator[StoredDestination]:
    """Go through the destinations of a tenant or, for `None`, those that have no tenant."""
    first, last = _span(tenant)
    while True:
        documents = await store.document_range(KIND, first, last, _PAGE)
        for document in documents:
            yield StoredDestination.of(document)
        if len(documents) < _PAGE:
            return
        first = documents[-1].name


def _span(tenant: str | None) -> tuple[str, str]:
    prefix = DestinationName(tenant, "").document
    return prefix, prefix + _TENANTS
