"""What a delivery's result means for its destination, which may be slowed or disabled."""

import logging
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace
from pydantic import BaseModel

from duly.delivery import saved
from duly.delivery.lookup import FoundDestination, Lookup
from duly.delivery.messages import Instant
from duly.delivery.saved import StoredDestination
from duly.delivery.sinks import Undelivered
from duly.engine.commands.admit import new_admission
from duly.engine.declare.followers import parameter_for
from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.controls import SteeringChange, steer
from duly.engine.runtime.runtime import Runtime
from duly.model.caller import LOCAL, Caller
from duly.model.errors import Misuse, StoreError
from duly.model.limit import MAX_LIMIT, Breaker
from duly.model.options import as_argument
from duly.model.steering import Steering
from duly.model.time import SECOND, to_datetime
from duly.store.audit_log import AuditEntry
from duly.store.port import Admission, Hint

log = logging.getLogger("duly.delivery")

FAILING_FOR = 5 * 86_400 * SECOND
# After so long without an attempt, earlier failures say nothing about a destination.
_QUIET_FOR = 3 * 86_400 * SECOND
MAX_HOLD = 3600  # seconds for which `Retry-After` holds back a destination's other messages
# A timeout counts too, or a few endpoints that hang would keep all of a worker's slots.
_OVERLOADED = frozenset({"http.429", "http.502", "http.504", "http.timeout"})
_SLOWING, _COUNTING = Breaker(failures=1, pause=1), Breaker(failures=MAX_LIMIT, pause=1)

Reason = Literal["gone", "failing"]


class Disabled(BaseModel, frozen=True):
    """What `on_disabled` is given: it answered 410 and is "gone", or was "failing" for five days."""

    name: str
    tenant: str | None
    reason: Reason
    at: Instant


class Health:
    """Counts failures with the breaker of each destination's lane, so all workers agree."""

    def __init__(self, runtime: Runtime, lookup: Lookup, on_disabled: OperationSpec | None) -> None:
        self._runtime, self._lookup, self._on_disabled = runtime, lookup, on_disabled

    async def note(self, found: FoundDestination, error: Undelivered | None) -> None:
        """Note an attempt's result. If the store is away, the next attempt will."""
        try:
            if error is not None:
                await self._failed(found.entry, error)
            elif found.steering.failures:
                await self._steer(found.entry, _succeeded)
        except StoreError as problem:
            log.warning("the result of a delivery was not noted for its destination: %s", problem)

    async def _failed(self, tried: StoredDestination, error: Undelivered) -> None:
        overloaded = error.code in _OVERLOADED
        hold = round(min(error.wait or 0, MAX_HOLD) * SECOND) if overloaded else 0

        def counted(it: Steering, now: int) -> Steering:
            it = it.mended() if now - it.failed_at > _QUIET_FOR else it
            it = it.after_attempt(True, _SLOWING if overloaded else _COUNTING, now)
            return it.held(now + hold) if hold else it

        after = await self._steer(tried, counted)
        if error.code == "http.410":
            await self._disable(tried, "gone", after.failed_at)
        elif after.failed_at - after.failing_since >= FAILING_FOR:
            await self._disable(tried, "failing", after.failed_at)

    async def _steer(
        self, entry: StoredDestination, make: Callable[[Steering, int], Steering]
    ) -> Steering:
        session = await self._runtime.session()
        lane = entry.address.lane(session.store.hash_key)
        [(before, after)] = await steer(session, [SteeringChange(lane, make)])
        if bool(before.failures) != bool(after.failures):
            self._lookup.changed(session.store, entry.address)
        return after

    async def _disable(self, tried: StoredDestination, reason: Reason, now: int) -> None:
        """Disable it and defer `on_disabled` in one commit, unless it has another sink by now."""
        session, (tenant, name) = await self._runtime.session(), tried.address
        store = session.store
        event = Disabled(name=name, tenant=tenant, reason=reason, at=to_datetime(now))
        told = self._telling(event, store.hash_key)
        while True:
            entry = await saved.read_one(store, tried.address)
            if not entry or entry.saved.disabled_at or entry.saved.sink != tried.saved.sink:
                return
            off = entry.replaced(replace(entry.saved, disabled_at=now, disabled_reason=reason))
            if (refusals := await store.admit_with(told, off)) is not None:
                break
        self._lookup.changed(store, tried.address)
        session.admitted(told, refusals)
        session.hint(Hint.DUE)
        await self._steer(tried, lambda it, _: it.released())  # what waits now fails at once
        log.warning("the destination %r of the tenant %r is disabled: %s", name, tenant, reason)
        data = event.model_dump(exclude={"at"})
        await store.audit([AuditEntry("destination.disabled", "duly", None, data)])

    def _telling(self, event: Disabled, hash_key: bytes) -> list[Admission]:
        if (spec := self._on_disabled) is None:
            return []
        text = as_argument(parameter_for(spec.handler, Disabled), event.model_dump_json())
        try:
            return [
                new_admission(spec, text, Caller(LOCAL.id, event.tenant, LOCAL.roles), hash_key)
            ]
        except Misuse as problem:  # there is no caller to refuse
            log.error("on_disabled is not deferred for %r: %s", event.name, problem)
            return []


def _succeeded(it: Steering, now: int) -> Steering:
    """A success that began before the breaker opened leaves that open, but ends the run of failures."""
    return replace(it.after_attempt(False, _COUNTING, now), failing_since=0)
