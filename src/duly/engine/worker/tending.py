"""The chore that publishes an app's types, warns of stubs of them, and clears stale controls."""

import logging
from collections.abc import Mapping

from duly.engine.commands.keys import lane_of
from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.catalog import FORGOTTEN_AFTER, describe, publish
from duly.engine.runtime.controls import Scope, SteeringChange, steer
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.model.errors import Misuse
from duly.model.states import MESSAGE_TYPE
from duly.model.steering import Steering
from duly.store.controls import Control

log = logging.getLogger("duly.worker")

_EVERY = 60  # seconds
_PAGE = 1000
_NEWEST = 20


class Tender:
    """Each step goes through one more page of the types' controls, and of each type's keys'."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def __call__(self, session: Session) -> float:
        store, specs = session.store, self._runtime.specs
        now = await store.now()
        await publish(self._runtime, store, now)
        await warn_of_stubs(session, specs)
        # A type may have had keys before this deploy, so each is looked at once at least.
        places: dict[str, str] = session.cached(Tender, lambda: dict.fromkeys(specs, ""))
        keyed = [name for name, spec in specs.items() if spec.gates.key_of]
        for name in {"", *keyed, *places}:
            page = await store.list_controls(name, places.get(name, ""), _PAGE)
            if changes := [it for control in page if (it := self._change(control, now))]:
                await steer(session, changes)
            if page or places.get(name):
                places[name] = page[-1].scope if len(page) == _PAGE else ""
            else:
                places.pop(name, None)
        return _EVERY

    def _change(self, control: Control, now: int) -> SteeringChange | None:
        """Only attempts close a breaker, so one that its type has ceased to declare never would.

        A deploy may also have lowered the limit of each key below what a tenant gave itself.
        """
        spec = self._runtime.specs.get(control.lane_type or control.scope)
        orphaned = spec and describe(spec).breaker != ("key" if control.lane_type else "type")
        orphaned = orphaned and control.lane_type != MESSAGE_TYPE  # whose handler has the breakers

        def tidy(it: Steering, now: int) -> Steering:
            it = it.within(describe(spec).per_key) if spec else it
            if orphaned and it.probe_every is not None:
                return it.released()
            if orphaned or now - it.failed_at > FORGOTTEN_AFTER + (it.probe_every or 0):
                return it.mended()
            return it

        stored = Steering.load(control.body)
        if tidy(stored.at(now), now) == stored:
            return None
        return SteeringChange(Scope(control.scope, control.lane_type), tidy)


async def warn_of_stubs(session: Session, specs: Mapping[str, OperationSpec]) -> None:
    """Warn once of each type that some code stores without its `serial_by`.

    It looks at the newest operations, so that no claim pays for it.
    """
    store, warned = session.store, session.cached(warn_of_stubs, set[str])
    for name, spec in list(specs.items()):
        if spec.serial_by is None or name in warned:
            continue
        newest = await store.read(await store.newest(name, None, _NEWEST))
        loose = [each.id for each in newest.values() if not (each.lane or each.inline)]
        for operation_id, payloads in (await store.payloads(loose) if loose else {}).items():
            try:
                lane = payloads.value and lane_of(
                    spec, spec.serial_by, payloads.value, store.hash_key
                )
            except Misuse:  # its attempt says what is wrong with the value
                continue
            if lane:
                warned.add(name)
                log.warning(
                    "%s %s was stored without its serial_by key, so it keeps no order: by older "
                    "code, or by a second declaration of the type. A service without the code "
                    'should call app.defer("%s", value) and declare nothing',
                    name, operation_id, name,
                )  # fmt: skip
                break
