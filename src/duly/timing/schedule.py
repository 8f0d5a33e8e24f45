"""Decides which ticks of a schedule run and which are skipped. Times are whole seconds since 1970."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, Self, TypeAlias

import msgspec
from msgspec.structs import replace

from duly.model.errors import Misuse
from duly.model.time import Duration, to_seconds
from duly.timing.cron import Cron

SKIPS_KEPT = 10
Reason: TypeAlias = Literal["overlap", "missed", "paused", "changed", "invalid"]


class Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    """When a schedule ticks: on `cron` in `zone`, or else `every` so many seconds."""

    cron: str | None = None
    zone: str = "UTC"
    every: int | None = None
    overlap: bool = False
    catch_up: bool = False

    @classmethod
    def read(
        cls, cron: str | None, every: Duration | None, zone: str, overlap: bool, catch_up: bool
    ) -> Self:
        """Check a user's arguments."""
        if not isinstance(overlap, bool) or not isinstance(catch_up, bool):
            raise Misuse("overlap and catch_up must be True or False")
        if (cron is None) == (every is None):
            raise Misuse('give either cron="0 9 * * *" or every=timedelta(minutes=5)')
        if every is not None:
            seconds = to_seconds(every, "every", positive=True)
            if seconds % 1:
                raise Misuse(f"every must be a whole number of seconds, not {seconds}")
            if zone != "UTC":
                raise Misuse("an interval has no zone; for a time of day, give cron= with zone=")
            return cls(None, zone, int(seconds), overlap, catch_up)
        assert cron is not None
        try:
            parsed = Cron.read(cron, zone)
        except ValueError as error:
            raise Misuse(str(error)) from None
        return cls(parsed.expression, parsed.zone.key, None, overlap, catch_up)

    @property
    def timing(self) -> str:
        """Its ticks in words. Two plans with the same words have the same ticks."""
        return f"every {self.every} s" if self.every else f"at {self.cron} {self.zone}"


class Skip(msgspec.Struct, frozen=True, omit_defaults=True):
    """The ticks from `first` to `last` did not run. `blocker` is the operation that they overlapped."""

    reason: Reason
    first: int
    last: int
    blocker: str | None = None


class ScheduleState(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is stored about a schedule, apart from its value. Its ticks up to `done` are dealt with."""

    plan: Plan
    owner: str
    roles: str | None
    start: int  # from which an interval counts
    done: int
    paused: bool = False
    last_at: int | None = None
    last_id: str | None = None
    skips: tuple[Skip, ...] = ()  # newest first

    @staticmethod
    def load(body: str) -> "ScheduleState":
        """Read the stored text."""
        return _decode(body)

    def dump(self) -> str:
        """Return the text to store."""
        return msgspec.json.encode(self).decode()

    @property
    def next(self) -> int:
        """The first tick that is not dealt with."""
        return self.after(self.done)

    def after(self, instant: int) -> int:
        """Return the first tick later than `instant`."""
        if every := self.plan.every:
            return instant + every - (instant - self.start) % every
        return _after(self.plan.cron, self.plan.zone, instant)

    def latest(self, until: int) -> int | None:
        """Return the last tick that is not dealt with and is no later than `until`."""
        if (first := self.next) > until:
            return None
        if self.after(first) > until:  # the usual case, and its row needs that tick anyway
            return first
        if every := self.plan.every:
            return until - (until - self.start) % every
        return _latest(self.plan.cron, self.plan.zone, first - 1, until)

    def owed(self, until: int) -> Iterator[int]:
        """Yield every tick that is not dealt with, up to `until`."""
        tick = self.done
        while (tick := self.after(tick)) <= until:
            yield tick

    def ran(self, tick: int, operation_id: str) -> Self:
        """Note that a tick was admitted."""
        return replace(self, done=tick, last_at=tick, last_id=operation_id)

    def skipping(self, until: int, reason: Reason, blocker: str | None = None) -> Self:
        """Give up the ticks up to `until`. Skips in a row for one reason make one record."""
        if (last := self.latest(until)) is None:
            return self
        skip, older = Skip(reason, self.next, last, blocker), self.skips
        if older and older[0] == Skip(reason, older[0].first, self.done, blocker):
            skip, older = replace(skip, first=older[0].first), older[1:]
        return replace(self, done=last, skips=(skip, *older)[:SKIPS_KEPT])

    def resumed(self, now: int) -> Self:
        """End a pause. Its ticks are skipped, also with `catch_up`."""
        return replace(self.skipping(now, "paused"), paused=False)

    def following(self, plan: Plan, now: int) -> Self:
        """Change the plan. A new timing has no ticks in the past, but for one that both timings owe."""
        if plan.timing == self.plan.timing:
            return replace(self, plan=plan)
        shared = None if plan.every else replace(self, plan=plan).latest(now)
        done = shared - 1 if shared and self.after(shared - 1) == shared else max(self.done, now)
        before = self.skipping(done, "paused" if self.paused else "changed")
        return replace(before, plan=plan, start=now, done=done)


_decode = msgspec.json.Decoder(ScheduleState).decode


# Schedules that tick together mostly share an expression, and one look for a tick costs 30 µs.
@lru_cache(maxsize=49_152)
def _after(expression: str, zone: str, instant: int) -> int:
    return Cron(expression, zone).after(instant)


@lru_cache(maxsize=4096)
def _latest(expression: str, zone: str, since: int, until: int) -> int | None:
    return Cron(expression, zone).latest(since, until)
