"""Reads what holds work back: for a type, for a key, and for one operation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from duly.engine.commands.access import Access
from duly.engine.runtime import lacks
from duly.engine.runtime.catalog import catalog
from duly.engine.runtime.runtime import Runtime
from duly.model.declared import DeclaredType
from duly.model.obstacles import InForce, Obstacle, closures, in_force
from duly.model.options import Options
from duly.model.states import State
from duly.model.steering import Steering
from duly.model.time import SECOND
from duly.store.controls import budget_scope, named_scope, queue_scope
from duly.store.port import Store, Stored

LATE = 60 * SECOND


@dataclass(frozen=True, slots=True)
class CurrentSteering:
    """How some types and lanes are steered now. `discreet` is for the eyes of a tenant."""

    steerings: Mapping[str, Steering]
    discreet: bool

    @classmethod
    async def read(
        cls, store: Store, types: Mapping[str, DeclaredType], lanes: Iterable[str], discreet: bool
    ) -> "CurrentSteering":
        """Read those of these types, their queues and their limits, and of these lanes."""
        scopes = {*lanes, *types, *map(budget_scope, types)}
        for it in types.values():
            scopes |= {queue_scope(it.queue), *map(named_scope, it.named)}
        now, found = await store.controls(list(scopes))
        steerings = {scope: Steering.load(it.body).at(now) for scope, it in found.items()}
        return cls(defaultdict(Steering, steerings), discreet)

    def of_type(self, name: str, it: DeclaredType) -> tuple[list[Obstacle], list[InForce]]:
        """What stops a whole type, and the limits on it."""
        at, discreet = self.steerings, self.discreet
        stops = closures("type", name, at[name], discreet)
        stops += closures("queue", it.queue, at[queue_scope(it.queue)], discreet)
        overrides = at[name].override, at[budget_scope(name)].override
        limits = in_force("type", name, it.whole, *overrides, discreet=discreet)
        for shared, bounds in it.named.items():
            steering = at[named_scope(shared)]
            stops += closures("limit", shared, steering, discreet)
            limits += in_force("limit", shared, bounds, steering.override, discreet=discreet)
        return stops, limits

    def of_key(self, lane: str, key: str, it: DeclaredType) -> tuple[list[Obstacle], list[InForce]]:
        """What stops one key, and the limit on it."""
        steering, discreet = self.steerings[lane], self.discreet
        limits = in_force("key", key, it.per_key, steering.override, discreet=discreet)
        return closures("key", key, steering, discreet), limits


async def holdups(runtime: Runtime, stored: Stored, access: Access) -> list[Obstacle]:
    """Say why an operation does not start. Its limits are named once it is due and has its turn."""
    if stored.state.terminal or stored.state is State.RUNNING:
        return []
    store, options = await runtime.store(), Options.load(stored.options)
    if options.asked:
        message = (
            "it was asked for by name, and waits for a worker with its type's code to check it"
        )
        return [Obstacle("order", "type", stored.type, message)]
    declared = (await catalog(runtime, stored.type)).get(stored.type, DeclaredType(stored.queue))
    lanes = [options.fair_lane] if options.fair_lane else []
    discreet = bool(access.tenant or access.owner)
    controls = await CurrentSteering.read(store, {stored.type: declared}, lanes, discreet)
    stops, limits = controls.of_type(stored.type, declared)
    for lane in lanes:
        more, own = controls.of_key(lane, options.key or "", declared)
        stops, limits = stops + more, limits + own
    stops += await _ahead(runtime, stored, access)
    if stops or stored.due_at is None or stored.due_at > stored.now:
        return stops
    return [*await _lacks(store, stored, discreet), *(limit.obstacle() for limit in limits)]


async def _lacks(store: Store, stored: Stored, discreet: bool) -> list[Obstacle]:
    found = [it for it in await lacks.reports(store) if it.lack.type in ("", stored.type)]
    messages = [f"{it}; {lacks.REMEDY}" for it in found]
    if found and discreet:
        messages = ["a worker lacks an encryption key that it may need"]
    return [Obstacle("encryption", "type", stored.type, each) for each in messages]


async def _ahead(runtime: Runtime, stored: Stored, access: Access) -> list[Obstacle]:
    store = await runtime.store()
    line = (await store.lines([stored.lane])).get(stored.lane) if stored.lane else None
    if line is None or line.first == stored.id:
        return []
    first = (await store.read([line.first])).get(line.first)
    if first is None or not access.reaches(first):
        return [Obstacle("order", "operation", "", "an earlier operation has its serial_by key")]
    message = f"operation {first.id}, a {first.type}, is ahead of it under its serial_by key"
    stalled = first.due_at is not None and first.now - first.due_at >= LATE
    if stalled or first.type not in await catalog(runtime, first.type):
        message += (
            ", and has not started; if that type is not paused or limited, start a worker that "
            "declares it, or cancel that operation"
        )
    return [Obstacle("order", "operation", first.id, message)]
