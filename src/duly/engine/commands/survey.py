"""Where each type stands: its depth, its recent attempts, its limits, and what holds it back."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from duly.engine.commands.holdups import CurrentSteering
from duly.engine.runtime.catalog import catalog
from duly.engine.runtime.runtime import Runtime
from duly.engine.support import activity
from duly.model.caller import Caller
from duly.model.declared import DeclaredType
from duly.model.limit import fair_lane, rate_of
from duly.model.obstacles import InForce, Obstacle, in_force
from duly.model.options import Options
from duly.model.states import State
from duly.model.steering import Steering
from duly.model.time import SECOND
from duly.store.depths import Depth, LaneDepth, depth_of
from duly.store.port import Store, Stored

BUSIEST = 5
MAX_STEERED = 50
_LEASES_SEEN = 1000
_CONTROLS_SEEN = 5000


@dataclass(frozen=True, slots=True)
class KeyStatus:
    """One key of a type, as it is safe to show. `due` includes what is paused."""

    key: str
    lane: str
    due: int
    running: int
    oldest_wait: float
    limit: InForce | None
    held_by: list[Obstacle]


@dataclass(frozen=True, slots=True)
class TypeStatus:
    """A type. `due` and `paused` are parts of `waiting`; if `capped`, counts may be too low.

    What is due and paused is in `paused` alone, and not in `oldest_wait`, which is in seconds.
    `held_by` has what stops the type, or else what its oldest operation waits for. The two rates
    are of the last five minutes. `keys` are the busiest, and those that are steered.
    """

    type: str
    queue: str
    declared: bool  # by this app, or by a worker in the last week
    keyed_by: Literal["tenant", "value"] | None
    waiting: int
    due: int
    paused: int
    running: int
    asleep: int
    oldest_wait: float
    capped: bool
    completed_per_minute: float | None
    failed_per_minute: float | None
    limits: list[InForce]
    breaker_failures: int | None
    held_by: list[Obstacle]
    keys: list[KeyStatus]


async def survey(runtime: Runtime, caller: Caller, *, keys: bool = True) -> list[TypeStatus]:
    """List the types by queue and name. A tenant's operator gets its own key of each that has one."""
    caller.require("operator")
    store, known = await runtime.store(), await catalog(runtime)
    depths = {name: Depth(name, 0, 0, 0, 0, False) for name in known}
    depths |= {depth.type: depth for depth in await store.depths()}
    leases: dict[str, list[Stored]] = defaultdict(list)
    if any(depth.running for depth in depths.values()):
        for it in (
            await store.read(await store.newest(State.RUNNING, None, _LEASES_SEEN))
        ).values():
            if it.state is State.RUNNING:
                leases[it.type].append(it)
    depths = {name: _with_lapsed(depth, leases[name]) for name, depth in depths.items()}
    if caller.tenant is not None:
        return await _of_tenant(store, caller.tenant, known, depths, leases)
    types = {
        name: known.get(name) or DeclaredType(await _last_queue(store, name)) for name in depths
    }
    steered = {
        name: await _steered(store, name) if keys and (types[name].key or _lanes(depth)) else []
        for name, depth in depths.items()
    }
    lanes = [lane for name, depth in depths.items() for lane in (*_lanes(depth), *steered[name])]
    controls = await CurrentSteering.read(store, types, lanes, False)
    rates = await activity.by_type(store)
    rows = []
    for name, depth in depths.items():
        reader = _Reader(store, controls, types[name], depth, leases[name])
        row = await reader.status(name in known, rates.get(name, (0, 0)), depths, types)
        shown = await reader.keys([*reader.busiest(), *steered[name]]) if keys else []
        rows.append(replace(row, keys=shown))
    return sorted(rows, key=lambda row: (row.queue, row.type))


async def shown_key(store: Store, name: str, lane: str) -> str | None:
    """Return the key of a type's lane as it is safe to show, if a control or an operation tells it."""
    control = (await store.controls([lane]))[1].get(lane)
    if control and control.lane_type == name:
        return Steering.load(control.body).key or ""
    depths = [depth for depth in await store.depths() if depth.type == name]
    ids = [it.sample for depth in depths for it in depth.lanes if it.lane == lane]
    ids = ids or list(await store.newest(State.RUNNING, None, _LEASES_SEEN))
    found = (Options.load(it.options) for it in (await store.read(ids)).values() if it.type == name)
    return next((it.key or "" for it in found if it.fair_lane == lane), None)


class _Reader:
    """Works out one type."""

    def __init__(
        self,
        store: Store,
        controls: CurrentSteering,
        declared: DeclaredType,
        depth: Depth,
        leases: Sequence[Stored],
    ) -> None:
        self._store, self._controls, self._declared, self._depth = store, controls, declared, depth
        self._lanes = _lanes(depth)
        held = [Options.load(it.options) for it in leases if (it.due or 0) >= it.now]
        self._running = Counter(it.fair_lane for it in held if it.fair_lane)
        self._names = {it.fair_lane: it.key for it in held}

    def busiest(self) -> list[str]:
        counts = self._running + Counter({lane: it.due for lane, it in self._lanes.items()})
        return [lane for lane, _ in counts.most_common(BUSIEST)]

    async def keys(self, lanes: Sequence[str]) -> list[KeyStatus]:
        parts = [self._lanes.get(lane, LaneDepth(lane, 0, 0)) for lane in dict.fromkeys(lanes)]
        ids = [it.sample for it in parts if it.sample]
        for sample in (await self._store.read(ids)).values() if ids else ():
            options = Options.load(sample.options)
            self._names[options.fair_lane] = options.key
        rows = []
        for lane, due, wait, _ in parts:
            key = self._names.get(lane) or self._controls.steerings[lane].key or ""
            stops, limits = self._controls.of_key(lane, key, self._declared)
            limit = limits[0] if limits else None
            rows.append(KeyStatus(key, lane, due, self._running[lane], wait / SECOND, limit, stops))
        return rows

    async def status(
        self,
        known: bool,
        rates: tuple[float, float],
        depths: Mapping[str, Depth],
        types: Mapping[str, DeclaredType],
    ) -> TypeStatus:
        depth, declared, steerings = self._depth, self._declared, self._controls.steerings
        stops, limits = self._controls.of_type(depth.type, declared)
        all_paused = any(it.kind == "pause" for it in stops)
        free = [it for it in depth.lanes if not (all_paused or steerings[it.lane].pause)]
        due, oldest = sum(it.due for it in free), max(free, key=_wait, default=None)
        for limit in limits if oldest and not stops else ():
            sharers = [name for name, it in types.items() if limit.name in it.named]
            names = sharers if limit.on == "limit" else [depth.type]
            if _binds(limit, sum(depths[name].running for name in names), sum(rates)):
                stops.append(limit.obstacle())
        if oldest and oldest.lane and not stops:
            [key] = await self.keys([oldest.lane])
            full = key.limit and _binds(key.limit, key.running, sum(rates))
            stops = key.held_by or ([key.limit.obstacle()] if key.limit and full else [])
        return TypeStatus(
            depth.type, declared.queue, known, declared.key,
            depth.waiting, due, depth.due - due, depth.running, depth.asleep,
            _wait(oldest) / SECOND if oldest else 0, depth.capped, *rates,
            limits + in_force("each key", depth.type, declared.per_key), declared.failures, stops, [],
        )  # fmt: skip


async def _of_tenant(
    store: Store,
    tenant: str,
    known: Mapping[str, DeclaredType],
    depths: Mapping[str, Depth],
    leases: Mapping[str, Sequence[Stored]],
) -> list[TypeStatus]:
    """The totals and the rates count other tenants' work, so they give way to the key's own."""
    types = {name: it for name, it in known.items() if it.key == "tenant"}
    lanes = {name: fair_lane(name, tenant, store.hash_key) for name in types}
    controls, rows = await CurrentSteering.read(store, types, lanes.values(), True), []
    for name, it in types.items():
        [key] = await _Reader(store, controls, it, depths[name], leases[name]).keys([lanes[name]])
        stops, _ = controls.of_type(name, it)
        paused = key.due * any(each.kind == "pause" for each in (*stops, *key.held_by))
        row = TypeStatus(
            name, it.queue, True, it.key, key.due, key.due - paused, paused, key.running, 0,
            0 if paused else key.oldest_wait, False, None, None,
            in_force("each key", name, it.per_key), it.failures, stops, [replace(key, key=tenant)],
        )  # fmt: skip
        rows.append(row)
    return sorted(rows, key=lambda row: (row.queue, row.type))


def _binds(limit: InForce, running: int, per_minute: float) -> bool:
    """Whether work waits for a limit, and not for a worker. A rate is judged by recent attempts."""
    if limit.running is not None and running >= limit.running:
        return True
    if (rate := rate_of(limit.per_second, limit.per_minute)) is None:
        return False
    if limit.costed or limit.on == "limit":  # what others spend is not in this type's rate
        return per_minute > 0 or running > 0
    return rate < 1 / 60 or per_minute / 60 >= rate / 2


def _wait(part: LaneDepth) -> int:
    return part.oldest_wait


def _lanes(depth: Depth) -> dict[str, LaneDepth]:
    return {it.lane: it for it in depth.lanes if it.lane}


async def _steered(store: Store, name: str) -> list[str]:
    """The lanes of a type that are stopped or overridden, those that an operator steers first."""
    controls, now = await store.list_controls(name, "", _CONTROLS_SEEN), await store.now()
    found = {it.scope: Steering.load(it.body).at(now) for it in controls}
    by_hand = [lane for lane, it in found.items() if it.pause or it.override]
    others = [lane for lane, it in found.items() if it.held_until or it.probe_every]
    return [*by_hand, *others][:MAX_STEERED]


def _with_lapsed(depth: Depth, leases: Sequence[Stored]) -> Depth:
    """Count an attempt whose lease has run out as due: it waits for a worker to take it over.

    If no lease that was seen still holds, those that were not seen are taken to be alike.
    """
    if not (lapsed := [it.now - it.due for it in leases if it.due is not None and it.due < it.now]):
        return depth
    count = depth.running if len(lapsed) == len(leases) else min(len(lapsed), depth.running)
    parts = *depth.lanes, LaneDepth("", count, max(lapsed))
    waiting, running = depth.waiting + count, depth.running - count
    return depth_of(depth.type, waiting, running, depth.capped, depth.asleep, parts)


async def _last_queue(store: Store, name: str) -> str:
    found = await store.read(await store.newest(name, None, 1))
    return next((stored.queue for stored in found.values()), "")
