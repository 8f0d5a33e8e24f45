"""Changes how scopes are steered. Changes that come together are written together."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from duly.engine.runtime.session import Session
from duly.engine.support.batcher import Batcher
from duly.model.steering import Steering
from duly.store.controls import Control
from duly.store.port import Hint


class Scope(NamedTuple):
    """A gate. That of a lane comes with its type, and with its key as it is safe to show."""

    name: str
    lane_type: str = ""
    key: str | None = None


class SteeringChange(NamedTuple):
    """`make` is given the steering and the store's time, and may be called more than once."""

    scope: Scope
    make: Callable[[Steering, int], Steering]


async def steer(
    session: Session, changes: Sequence[SteeringChange]
) -> list[tuple[Steering, Steering]]:
    """Apply changes in order, and return each scope's steering before and after its change."""
    batcher = session.cached(steer, lambda: Batcher(partial(_apply, session)))
    return await batcher.submit(changes, 0)


async def _apply(
    session: Session, changes: Sequence[SteeringChange]
) -> list[tuple[Steering, Steering]]:
    results: dict[int, tuple[Steering, Steering]] = {}
    left = {change.scope.name: change.scope for change in changes}
    while left:
        now, stored = await session.store.controls(list(left))
        bodies = {name: stored[name].body if name in stored else None for name in left}
        steerings = {name: Steering.load(body).at(now) for name, body in bodies.items()}
        for place, (scope, make) in enumerate(changes):
            if (before := steerings.get(scope.name)) is not None:
                steerings[scope.name] = make(replace(before, key=scope.key or before.key), now)
                results[place] = before, steerings[scope.name]
        wanted = [(bodies[name], _control(left[name], it)) for name, it in steerings.items()]
        writes = [(body, control) for body, control in wanted if body != control.body]
        written = await session.store.write_controls(writes) if writes else []
        left = {
            c.scope: left[c.scope] for (_, c), done in zip(writes, written, strict=True) if not done
        }
        if writes:
            session.hint(Hint.DUE)
    return [results[place] for place in range(len(changes))]


def _control(scope: Scope, steering: Steering) -> Control:
    override, (burst, spacing) = steering.override, steering.pace
    running, budget = (override.running, override.budget) if override else (None, None)
    body, closed_until = steering.dump(), steering.closed_until
    return Control(scope.name, scope.lane_type, body, closed_until, running, burst, spacing, budget)
