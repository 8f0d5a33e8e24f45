"""Decides what follows a handler's exception."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from duly.model.errors import Misuse

OnError: TypeAlias = Literal["resume", "restart", "stop"]

MAX_RESTARTS = 10_000


@dataclass(slots=True)
class Supervisor:
    """One actor's policy, and the times of its recent restarts."""

    on_error: OnError
    max_restarts: int
    window: float
    restarts: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.on_error not in get_args(OnError):
            raise Misuse(f'on_error must be "resume", "restart" or "stop", not {self.on_error!r}')
        if type(self.max_restarts) is not int or not 0 <= self.max_restarts <= MAX_RESTARTS:
            raise Misuse(f"max_restarts must be a whole number from 0 to {MAX_RESTARTS:,}")

    def decide(self, now: float) -> OnError:
        """Return what to do about a failure at `now`."""
        if self.on_error != "restart":
            return self.on_error
        self.restarts = (*(at for at in self.restarts if now - at < self.window), now)
        return "restart" if len(self.restarts) <= self.max_restarts else "stop"
