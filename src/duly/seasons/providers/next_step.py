"""Decides what to do next about a transfer, so that no provider is asked to pay twice."""

from dataclasses import dataclass
from enum import Enum, auto

from duly.seasons.providers.port import Promises


class Step(Enum):
    """What can be done about a pending transfer."""

    LOOK_UP = auto()
    SEND = auto()
    FINISH = auto()


@dataclass(frozen=True, slots=True)
class Review:
    """Leave it to an operator."""

    why: str


@dataclass(frozen=True, slots=True)
class Situation:
    """What is known of a pending transfer, whose `amount` is negative for a revocation.

    `unknown_for` is the µs since the first request whose result is unknown, if there is one.
    `found` is the amount that the provider reports, when asked or once `looked_up`.
    """

    amount: int
    sends: int = 0
    unknown_for: int | None = None
    looked_up: bool = False
    found: int | None = None


def next_step(known: Situation, provider: Promises) -> Step | Review:
    """A lookup that finds nothing proves nothing: the first request may still be on its way."""
    if known.found is not None:
        if known.found == known.amount or 0 <= known.found <= -known.amount:
            return Step.FINISH
        return Review(f"the provider has {known.found:,} under this key, not {abs(known.amount):,}")
    if known.sends and provider.looks_up and not known.looked_up:
        return Step.LOOK_UP
    if known.unknown_for is not None and max(known.unknown_for, 0) >= provider.window:
        seen = "a lookup finds nothing" if provider.looks_up else "it cannot be looked up"
        risk = "no longer deduplicates it" if provider.window > 0 else "does not deduplicate"
        return Review(f"it was sent and no answer came; {seen}, and the provider {risk}")
    if known.amount < 0 and not provider.revokes:
        return Review("the provider cannot revoke")
    return Step.SEND
