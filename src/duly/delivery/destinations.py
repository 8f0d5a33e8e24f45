"""Destinations: sinks that an operator saves under a name, so that clients hold no secret."""

import asyncio
import builtins
import contextlib
import json
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ValidationError

from duly.delivery.messages import Instant
from duly.delivery.sinks import Sink, Undelivered
from duly.engine.session import Session
from duly.engine.twins import twin
from duly.model.caller import Caller, as_caller
from duly.model.codec import Codec
from duly.model.errors import DulyError, Forbidden, InvalidValue, NotFound, ValueTooLarge, Violation
from duly.model.time import to_datetime
from duly.store.port import Document, Store
from duly.store.records import AuditEntry

if TYPE_CHECKING:
    from duly.delivery.service import Delivery

MAX_DESTINATIONS = 1000
MAX_SINK_BYTES = 256 * 1024
# How long a process relies on what it has read, and so how long a change may take to reach it.
FRESH_SECONDS = 2
_KIND = "destination"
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


class Destinations:
    """The destinations of one store, which all tenants share."""

    def __init__(self, delivery: "Delivery") -> None:
        self._delivery = delivery
        self._loads: WeakKeyDictionary[Session, dict[str, _Load]] = WeakKeyDictionary()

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
        store = await self._store()
        body: dict[str, Any] = {"type": checked.type, "sink": settings, "shown": checked.shown()}
        while True:
            version = await _version_to_replace(store, name, exists)
            body["updated_at"] = await store.now()
            if await store.write_document(Document(_KIND, name, json.dumps(body), version)):
                break
        saved = _describe(Document(_KIND, name, json.dumps(body), version + 1))
        await self._changed("updated" if version else "added", saved, operator)
        return saved

    async def delete(self, name: str, *, caller: Caller | str | None = None) -> Destination:
        """Delete a destination, and return what it was."""
        operator, store = _operator(caller), await self._store()
        while _is_name(name) and (found := await store.documents(_KIND, name)):
            if await store.delete_document(found[0]):
                deleted = _describe(found[0])
                await self._changed("deleted", deleted, operator)
                return deleted
        raise UnknownDestination

    async def list(self, *, caller: Caller | str | None = None) -> builtins.list[Destination]:
        """Return every destination, by name, without its secrets."""
        _operator(caller)
        return [_describe(document) for document in await (await self._store()).documents(_KIND)]

    async def get(self, name: str) -> Sink | None:
        """Return a destination's sink, with its secrets, as it was at most two seconds ago."""
        if not _is_name(name):
            return None
        session = await self._delivery.app.session()
        loads, asked = self._loads.setdefault(session, {}), time.monotonic()
        while True:
            load = loads.get(name)
            if load is None or asked - load[0] >= FRESH_SECONDS:
                if len(loads) >= MAX_DESTINATIONS:
                    loads.clear()
                load = loads[name] = time.monotonic(), session.spawn(self._load(session, name))
            began, task = load
            try:
                sink = task.result() if task.done() else await asyncio.shield(task)
            finally:
                if task.done() and loads.get(name) is load and not _has_sink(task):
                    del loads[name]
            # A read that began before this call may have missed a name that was just added.
            if sink is not None or began >= asked:
                return sink

    put_sync = twin(put)
    delete_sync = twin(delete)
    list_sync = twin(list)

    async def _store(self) -> Store:
        return (await self._delivery.app.session()).store

    async def _load(self, session: Session, name: str) -> Sink | None:
        if not (found := await session.store.documents(_KIND, name)):
            return None
        body = json.loads(found[0].body)
        if kind := self._delivery.sinks.get(body["type"]):
            with contextlib.suppress(ValidationError):
                return kind.model_validate_json(body["sink"])
        raise _Unreadable(name, body["type"])

    async def _changed(self, verb: str, destination: Destination, operator: Caller) -> None:
        session = await self._delivery.app.session()
        self._loads.pop(session, None)
        data = destination.model_dump(exclude={"updated_at"})
        await session.store.audit([AuditEntry(f"destination.{verb}", operator.id, None, data)])


_Load = tuple[float, "asyncio.Task[Sink | None]"]


def _has_sink(task: "asyncio.Task[Sink | None]") -> bool:
    return not task.cancelled() and task.exception() is None and task.result() is not None


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def _operator(caller: Caller | str | None) -> Caller:
    operator = as_caller(caller)
    operator.require("operator")
    if operator.tenant is not None:
        # Otherwise one tenant could turn another's messages to a receiver of its own.
        raise Forbidden("all tenants share the destinations; ask as an operator without a tenant")
    return operator


async def _version_to_replace(store: Store, name: str, exists: bool | None) -> int:
    if found := await store.documents(_KIND, name):
        if exists is False:
            raise DestinationExists(f'the destination "{name}" exists; update it, or add another')
        return found[0].version
    if exists:
        raise UnknownDestination
    if len(await store.documents(_KIND)) >= MAX_DESTINATIONS:
        rule = f"there are {MAX_DESTINATIONS:,} destinations, which is the limit; delete some"
        raise InvalidValue("the destination", [Violation("name", "too_many", rule)])
    return 0


def _describe(document: Document) -> Destination:
    body = json.loads(document.body)
    return Destination(
        name=document.name,
        sink_type=body["type"],
        sink=body["shown"],
        version=document.version,
        updated_at=to_datetime(body["updated_at"]),
    )
