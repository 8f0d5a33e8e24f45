"""What a worker publishes about each type, so that it can be steered and asked for without its code."""

from typing import Literal

import msgspec

from duly.model.limit import Limit, rate_of
from duly.model.options import Options


class Bounds(msgspec.Struct, frozen=True, omit_defaults=True):
    """A `Limit` without its functions."""

    running: int | None = None
    per_second: float | None = None
    per_minute: int | None = None
    costed: bool = False

    @classmethod
    def of(cls, limit: Limit | None) -> "Bounds":
        """Describe a limit, or the lack of one."""
        if limit is None:
            return cls()
        return cls(limit.running, limit.per_second, limit.per_minute, limit.cost is not None)

    def exceeded_by(self, running: float | None, per_second: float | None) -> list[str]:
        """Name those of a key's numbers that are above these."""
        rate = rate_of(self.per_second, self.per_minute)
        pairs = ("running", running, self.running), ("per_second", per_second, rate)
        return [name for name, given, most in pairs if given and most and given > most]

    @property
    def budgeted(self) -> Literal["per_minute", "per_second"] | None:
        """Which of its numbers is a budget."""
        if self.per_minute is not None:
            return "per_minute"
        return "per_second" if self.costed else None


class DeclaredType(msgspec.Struct, frozen=True, omit_defaults=True):
    """A type. `key` says where its fair lanes come from, and `breaker` what one holds back."""

    queue: str
    key: Literal["tenant", "value"] | None = None
    sensitive: bool = False  # whether a key may be made from what is
    whole: Bounds = Bounds()
    per_key: Bounds = Bounds()
    named: dict[str, Bounds] = {}
    breaker: Literal["type", "key"] | None = None
    failures: int | None = None  # that open it
    routed: bool = False  # whether it has a deferred route, and so is open to clients
    ephemeral: bool = False
    options: Options = Options()  # what it takes to cancel one rightly
    handler: Literal["async", "thread", "isolated"] | None = None  # where it runs
