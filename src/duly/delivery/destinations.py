"""Destinations: sinks that an operator saves under a name, so that clients hold no secret."""

import builtins
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from duly.delivery.messages import Instant
from duly.delivery.sinks import Sink, Undelivered
from duly.delivery.stored_sinks import StoredSinks
from duly.engine.twins import twin
from duly.model.caller import Caller, as_caller
from duly.model.codec import Codec
from duly.model.errors import DulyError, Forbidden, InvalidValue, NotFound, ValueTooLarge, Violation
from duly.model.time import to_datetime
from duly.replication.registry import EntryExists, Registry
from duly.replication.registry_copy import Entry
from duly.store.port import Store
from duly.store.records import AuditEntry

if TYPE_CHECKING:
    from duly.delivery.service import Delivery

MAX_DESTINATIONS = 1000
MAX_SINK_BYTES = 256 * 1024
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


class UnknownDestination(NotFound):
    """There is no destination with the name."""

    code = "destination.not_found"

    def __init__(self) -> None:
        # The name is not quoted, since a URL with its secrets is easily given in its place.
        super().__init__("there is no such destination; `duly destination list` shows the names")


class DestinationExists(DulyError):
    """A destination has the name already."""

    code = "destination.exists"


class _Unreadable(Undelivered, DulyError):
    """Refuses a new message, and has a pending one tried again."""

    def __init__(self, name: str, sink_type: str) -> None:
        message = (
            f'the destination "{name}" does not fit any sink "{sink_type}" of this app; '
            "register that sink, or update the destination"
        )
        super().__init__("destination.unreadable", message, retry=True)
        self.args = (message,)


class Destination(BaseModel, frozen=True):
    """What may be shown of a destination. `version` counts the times that it was saved."""

    name: str
    sink_type: str
    sink: str
    version: int
    updated_at: Instant


class _Saved(BaseModel, frozen=True):
    """The sink stays text, so that a process that lacks its kind can still list and delete it."""

    type: str
    sink: str
    shown: str
    updated_at: int


class Destinations:
    """The destinations of one store, which all tenants share."""

    def __init__(self, delivery: "Delivery") -> None:
        self._delivery = delivery
        self._saved = Registry(delivery.app, "duly.destinations", _Saved, limit=MAX_DESTINATIONS)
        self._sinks = StoredSinks(delivery.sinks, MAX_DESTINATIONS)

    async def put(
        self,
        name: str,
        sink: Sink | Mapping[str, Any],
        *,
        exists: bool | None = None,
        caller: Caller | str | None = None,
    ) -> Destination:
        """Save a sink under a name, in place of all that was there. Pending messages follow it.

        `exists=False` only adds, or raises `DestinationExists`; `exists=True` only updates, or
        raises `NotFound`.
        """
        operator = _operator(caller)
        if not _is_name(name):
            rule = "it must be 1 to 100 letters, digits and . _ -, and begin with a letter or digit"
            raise InvalidValue("the destination", [Violation("name", "invalid", rule)])
        checked = await self._delivery.read_sink(sink, inline=False)
        settings = Codec[Sink](type(checked), "the sink").encode(checked)
        if len(settings.encode()) > MAX_SINK_BYTES:
            rule = "it is over the limit of 256 KiB; leave out what the receiver does not need"
            raise ValueTooLarge("the destination", [Violation("sink", "too_large", rule)])
        now = await (await self._store()).now()
        saved = _Saved(type=checked.type, sink=settings, shown=checked.shown(), updated_at=now)
        try:
            entry = await self._saved.put(name, saved, exists=exists)
        except EntryExists:
            message = f'the destination "{name}" exists; update it, or add another'
            raise DestinationExists(message) from None
        except NotFound:
            raise UnknownDestination from None
        return await self._audited("updated" if entry.version > 1 else "added", entry, operator)

    async def delete(self, name: str, *, caller: Caller | str | None = None) -> Destination:
        """Delete a destination, and return what it was."""
        operator = _operator(caller)
        if (entry := await self._saved.delete(name)) is None:
            raise UnknownDestination
        return await self._audited("deleted", entry, operator)

    async def list(self, *, caller: Caller | str | None = None) -> builtins.list[Destination]:
        """Return every destination, by name, without its secrets."""
        _operator(caller)
        return [_describe(entry) for entry in await self._saved.stored()]

    async def get(self, name: str) -> Sink | None:
        """Return a destination's sink, with its secrets, as it was at most three seconds ago.

        Only the store can say that there is none.
        """
        if (saved := await self._saved.get(name, confirm=True)) is None:
            return None
        try:
            return self._sinks.read(saved.type, saved.sink)
        except Undelivered:
            raise _Unreadable(name, saved.type) from None

    put_sync = twin(put)
    delete_sync = twin(delete)
    list_sync = twin(list)

    async def _store(self) -> Store:
        return (await self._delivery.app.session()).store

    async def _audited(self, verb: str, entry: Entry[_Saved], operator: Caller) -> Destination:
        destination, store = _describe(entry), await self._store()
        data = destination.model_dump(exclude={"updated_at"})
        await store.audit([AuditEntry(f"destination.{verb}", operator.id, None, data)])
        return destination


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def _operator(caller: Caller | str | None) -> Caller:
    operator = as_caller(caller)
    operator.require("operator")
    if operator.tenant is not None:
        # Otherwise one tenant could turn another's messages to a receiver of its own.
        raise Forbidden("all tenants share the destinations; ask as an operator without a tenant")
    return operator


def _describe(entry: Entry[_Saved]) -> Destination:
    return Destination(
        name=entry.name,
        sink_type=entry.value.type,
        sink=entry.value.shown,
        version=entry.version,
        updated_at=to_datetime(entry.value.updated_at),
    )
