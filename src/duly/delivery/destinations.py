"""Destinations: sinks that an operator saves under a name, so that clients hold no secret.

A destination belongs to the tenant of whoever saved it, or to no tenant. Each owner has its own names.
"""

import builtins
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any, Literal

from msgspec.structs import replace
from pydantic import BaseModel, Field

from duly.delivery import saved
from duly.delivery.backlog import count_waiting, send_missed
from duly.delivery.events import check_patterns
from duly.delivery.lookup import FoundDestination, Lookup, with_lanes
from duly.delivery.messages import Instant
from duly.delivery.saved import DestinationName, Saved, StoredDestination
from duly.delivery.sending import AT_ONCE
from duly.delivery.signing_secrets import leaves_secret_out, new_secret, rotated, secret_of, signed
from duly.delivery.sinks import Sink, read_sink
from duly.engine.runtime.controls import SteeringChange, steer
from duly.engine.runtime.runtime import Runtime
from duly.engine.support.sync import twin
from duly.model.caller import Caller, as_caller
from duly.model.codec import Codec
from duly.model.credentials import mask_description
from duly.model.errors import (
    DulyError,
    Forbidden,
    InvalidValue,
    Misuse,
    NotFound,
    ValueTooLarge,
    Violation,
)
from duly.model.limit import Limit
from duly.model.steering import Override, Steering
from duly.model.time import SECOND, Duration, to_datetime, to_micros, to_seconds
from duly.store.audit_log import AuditEntry

MAX_FOR_TENANT = 100  # each of its events reads them all
MAX_SINK_BYTES = 256 * 1024
MAX_PAGE = 1001  # a page, and one more to tell whether another follows
MAX_OVERLAP = 30 * 86_400
_SUBJECT = "the destination"
_AUDITED = {"name", "tenant", "shared", "sink_type", "sink", "version", "events"}

CallerLike = Caller | str | None


class UnknownDestination(NotFound):
    """There is no destination with the name."""

    code = "destination.not_found"

    def __init__(self) -> None:
        # The name is not quoted, since a URL with its secrets is easily given in its place.
        super().__init__("there is no such destination; `duly destination list` shows the names")


class DestinationExists(DulyError):
    """A destination has the name already."""

    code = "destination.exists"


class Destination(BaseModel, frozen=True):
    """What may be shown of a destination. `version` counts the times that it was changed.

    `secret` is set only by the call that made it, `redelivered` only by `enable`, and `waiting`
    only by `delete`. `updated_at` is `None` for one that this process cannot decrypt.
    """

    name: str
    tenant: str | None
    shared: bool
    sink_type: str
    sink: str
    version: int
    updated_at: Instant | None
    events: list[str] = []
    running: int = AT_ONCE
    per_second: float | None = None
    failing_since: Instant | None = None
    disabled_at: Instant | None = None
    disabled_reason: str | None = None  # "gone", "failing" or "operator"
    old_secret_until: Instant | None = None
    secret: str | None = Field(default=None, repr=False)
    redelivered: int | None = None
    waiting: int | None = None

    @property
    def cursor(self) -> str:
        """What `Destinations.list` takes as `after`, to go on from this one."""
        return self.name if self.tenant is None else f"{self.tenant}/{self.name}"


class Destinations:
    """The destinations of one store. A caller's tenant says whose are meant."""

    def __init__(self, runtime: Runtime, kinds: Mapping[str, type[Sink]], lookup: Lookup) -> None:
        self._runtime, self._kinds, self._lookup = runtime, kinds, lookup

    async def put(
        self,
        name: str,
        sink: Sink | Mapping[str, Any] | None = None,
        *,
        events: Collection[str] | None = None,
        limit: Limit | Literal[False] | None = None,
        shared: bool | None = None,
        exists: bool | None = None,
        caller: CallerLike = None,
    ) -> Destination:
        """Save a sink under a name, for the caller's tenant. Pending messages follow it.

        It gets the published `events` that it names, as in ["order.*"]. A webhook that first names
        some and has no secret gets one, which only this call returns. `limit` bounds its
        deliveries, and `False` goes back to the default. One without a tenant serves every tenant
        if it is `shared`. An update keeps those three, the sink and its signing secret if they are left
        out. `exists=False` only adds, or raises `DestinationExists`; `exists=True` only updates, or
        raises `NotFound`.
        """
        operator = _operator(caller)
        if not saved.is_name(name):
            rule = "it must be 1 to 100 letters, digits and . _ -, and begin with a letter or digit"
            raise InvalidValue(_SUBJECT, [Violation("name", "invalid", rule)])
        if shared and operator.tenant is not None:
            raise Forbidden("only an operator without a tenant may share a destination")
        patterns = None if events is None else check_patterns(events)
        checked = None if sink is None else await read_sink(self._kinds, sink, inline=False)
        address, store = DestinationName(operator.tenant, name), await self._runtime.store()
        await self._check_room(address)
        now = await store.now()
        override = await self._override(address, limit, operator, now)
        before: Saved | None = None
        made: str | None = None

        def revised(old: Saved | None) -> Saved:
            nonlocal before, made
            if old and exists is False:
                raise DestinationExists(
                    f'the destination "{name}" exists; update it, or add another'
                )
            if (exists or not checked) and not old:
                raise UnknownDestination
            before = old
            new = old or Saved("", "", "", 0, operator.tenant, False)
            new, made = _with_sink(new, checked) if checked else new, None
            if patterns and not new.events and (not checked or leaves_secret_out(checked)):
                new, made = signed(new, self._kinds.get(new.type))
            return replace(
                new,
                updated_at=now,
                shared=new.shared if shared is None else shared,
                events=new.events if patterns is None else patterns,
            )

        entry = await saved.revise(store, address, revised)
        if limit is not None:
            await self._steer(address, lambda it: replace(it, override=override))
        if before and before.sink != entry.saved.sink:  # its failures were those of the old sink
            await self._steer(address, Steering.released)
        done = await self._audited("updated" if before else "added", entry, operator)
        return done.model_copy(update={"secret": made})

    async def rotate(
        self, name: str, *, overlap: Duration = 86_400, caller: CallerLike = None
    ) -> Destination:
        """Give a webhook a new `secret`, which only this call returns. For `overlap`, both sign."""
        operator, secret = _operator(caller), new_secret()
        if (seconds := to_seconds(overlap, "overlap")) > MAX_OVERLAP:
            raise Misuse("overlap must be at most 30 days")
        until = await (await self._runtime.store()).now() + round(seconds * SECOND)
        entry = await self._change(
            name, operator, lambda it: rotated(it, self._kinds.get(it.type), secret, until)
        )
        done = await self._audited("rotated", entry, operator)
        return done.model_copy(update={"secret": secret})

    async def disable(self, name: str, *, caller: CallerLike = None) -> Destination:
        """Stop sending to it. Its messages are kept as failed, for `enable` to send."""
        operator, now = _operator(caller), await (await self._runtime.store()).now()

        def disabled(it: Saved) -> Saved:
            return (
                it if it.disabled_at else replace(it, disabled_at=now, disabled_reason="operator")
            )

        entry = await self._change(name, operator, disabled)
        await self._steer(entry.address, Steering.released)
        return await self._audited("disabled", entry, operator)

    async def enable(
        self, name: str, *, since: datetime | None = None, caller: CallerLike = None
    ) -> Destination:
        """Send to it again. With `since`, also redeliver, once, each message that has failed since then."""
        operator, start = _operator(caller), None if since is None else to_micros(since, "since")
        entry = await self._change(
            name, operator, lambda it: replace(it, disabled_at=None, disabled_reason=None)
        )
        await self._steer(entry.address, Steering.released)
        done = await self._audited("enabled", entry, operator)
        sent = 0
        if start is not None:
            sent = await send_missed(self._runtime, entry.address, start, operator)
        return done.model_copy(update={"redelivered": sent})

    async def delete(self, name: str, *, caller: CallerLike = None) -> Destination:
        """Delete one of the caller's tenant. Return what it was, and how many messages are `waiting`."""
        operator, store = _operator(caller), await self._runtime.store()
        if (entry := await saved.delete(store, DestinationName(operator.tenant, name))) is None:
            raise UnknownDestination
        done = await self._audited("deleted", entry, operator)

        def cleared(it: Steering) -> Steering:
            imposed = it.override and not _may_replace(it.override, operator)
            return replace(it.released(), override=it.override if imposed else None)

        await self._steer(entry.address, cleared)
        waiting = await count_waiting(self._runtime, entry.address, operator)
        return done.model_copy(update={"waiting": waiting})

    async def show(self, name: str, *, caller: CallerLike = None) -> Destination:
        """Return a destination of the caller's tenant, without secrets."""
        address, store = (
            DestinationName(_operator(caller).tenant, name),
            await self._runtime.store(),
        )
        if (entry := await saved.read_one(store, address)) is None:
            raise UnknownDestination
        return _describe((await with_lanes(store, [entry]))[0])

    async def list(
        self, *, after: str | None = None, limit: int = 1000, caller: CallerLike = None
    ) -> builtins.list[Destination]:
        """Return a page of the tenant's destinations, or of all if the caller has no tenant.

        They come by tenant and name. `after` is the `cursor` of the last on the page before.
        """
        tenant, store = _operator(caller).tenant, await self._runtime.store()
        if not (isinstance(limit, int) and 1 <= limit <= MAX_PAGE):
            raise Misuse("limit must be from 1 to 1,000; page with after")
        last = None
        if after is not None:
            owner, _, name = str(after).rpartition("/")
            if not saved.is_name(name):
                raise Misuse("after must be the cursor of a destination: NAME, or TENANT/NAME")
            last = DestinationName(owner or tenant, name)
        entries = await saved.page(store, tenant, last, limit)
        return [_describe(found) for found in await with_lanes(store, entries)]

    async def get(self, name: str, *, caller: CallerLike = None) -> Sink | None:
        """Return the sink that a name means to a caller, with its secrets."""
        found = await self._lookup.find(name, as_caller(caller)) if saved.is_name(name) else None
        return self._lookup.sink(found) if found else None

    put_sync = twin(put)
    rotate_sync = twin(rotate)
    disable_sync = twin(disable)
    enable_sync = twin(enable)
    delete_sync = twin(delete)
    show_sync = twin(show)
    list_sync = twin(list)

    async def _change(
        self, name: str, operator: Caller, make: Callable[[Saved], Saved]
    ) -> StoredDestination:
        def revised(old: Saved | None) -> Saved:
            if old is None:
                raise UnknownDestination
            return make(old)

        store = await self._runtime.store()
        return await saved.revise(store, DestinationName(operator.tenant, name), revised)

    async def _check_room(self, address: DestinationName) -> None:
        if address.tenant is None:
            return
        owned = [
            it.address async for it in saved.owned(await self._runtime.store(), address.tenant)
        ]
        if len(owned) >= MAX_FOR_TENANT and address not in owned:
            rule = f"the tenant has {MAX_FOR_TENANT} destinations, which is the limit; delete some"
            raise InvalidValue(_SUBJECT, [Violation("name", "too_many", rule)])

    async def _override(
        self, address: DestinationName, limit: object, operator: Caller, now: int
    ) -> Override | None:
        """Return what a limit stores for the lane, if this operator may set it."""
        if limit is None:
            return None
        wanted = _read_limit(limit, operator, now)
        old = (await self._steer(address, lambda it: it)).override
        if old and not _may_replace(old, operator):
            raise Forbidden(
                "an operator that has no tenant set this limit, so ask one to change it"
            )
        return wanted

    async def _steer(
        self, address: DestinationName, make: Callable[[Steering], Steering]
    ) -> Steering:
        session = await self._runtime.session()
        lane = address.lane(session.store.hash_key)
        [(_, after)] = await steer(session, [SteeringChange(lane, lambda it, _: make(it))])
        return after

    async def _audited(self, verb: str, entry: StoredDestination, operator: Caller) -> Destination:
        store = await self._runtime.store()
        self._lookup.changed(store, entry.address)
        destination = _describe((await with_lanes(store, [entry]))[0])
        data = destination.model_dump(include=_AUDITED)
        await store.audit([AuditEntry(f"destination.{verb}", operator.id, None, data)])
        return destination


def _operator(caller: CallerLike) -> Caller:
    operator = as_caller(caller)
    operator.require("operator")
    return operator


def acting_for(tenant: str | None, caller: Caller) -> Caller:
    """Return the caller as one of `tenant`, if that is given. It must have no other tenant."""
    if tenant is None:
        return caller
    if caller.tenant not in (None, tenant):
        raise Forbidden("only an operator without a tenant may act for another; leave tenant out")
    return Caller(caller.id, tenant, caller.roles)


def _read_limit(limit: object, operator: Caller, now: int) -> Override | None:
    if limit is False:
        return None
    if not isinstance(limit, Limit) or limit.by or limit.name or limit.cost:
        rule = "it must be duly.Limit(running=, per_second=, per_minute=), or False for the default"
        raise InvalidValue(_SUBJECT, [Violation("limit", "invalid", rule)])
    own = operator.tenant is not None
    if own and (limit.running or 0) > AT_ONCE:
        raise Forbidden(
            f"a tenant's destination takes at most {AT_ONCE} at once; "
            "an operator without a tenant can raise that with `duly limit`"
        )
    rate = min(filter(None, (limit.per_second, (limit.per_minute or 0) / 60)), default=None)
    return Override(operator.id, now, running=limit.running, per_second=rate, own=own)


def _may_replace(override: Override, operator: Caller) -> bool:
    return override.own or operator.tenant is None


def _with_sink(old: Saved, sink: Sink) -> Saved:
    """A webhook keeps its secrets, or moving it to a new URL would silently stop its signatures."""
    if leaves_secret_out(sink) and old.type == sink.type:
        sink = sink.model_copy(update={"secret": secret_of(old)})
    else:
        old = replace(old, old_secret=None, old_secret_until=0)
    settings = Codec[Sink](type(sink), "the sink").encode_plain(sink)
    if len(settings.encode()) > MAX_SINK_BYTES:
        rule = "it is over the limit of 256 KiB; leave out what the receiver does not need"
        raise ValueTooLarge(_SUBJECT, [Violation("sink", "too_large", rule)])
    return replace(old, type=sink.type, sink=settings, shown=sink.shown())


def _describe(found: FoundDestination) -> Destination:
    (address, it, version), steering = found.entry, found.steering
    override = steering.override
    return Destination(
        name=address.name,
        tenant=it.tenant,
        shared=it.shared,
        sink_type=it.type,
        sink=mask_description(it.shown),
        version=version,
        updated_at=to_datetime(it.updated_at) if it.updated_at else None,
        events=list(it.events),
        running=(override and override.running) or AT_ONCE,
        per_second=override.per_second if override else None,
        failing_since=to_datetime(steering.failing_since) if steering.failing_since else None,
        disabled_at=to_datetime(it.disabled_at) if it.disabled_at else None,
        disabled_reason=it.disabled_reason,
        old_secret_until=to_datetime(it.old_secret_until) if found.rotating else None,
    )
