"""What is stored with an operation so that a process without its code can end it rightly."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from duly.model.marks import nested
from duly.model.tags import Tags, merged, terms_of
from duly.model.time import Expiry


class Terms(NamedTuple):
    """An `Admission`'s fields of these names."""

    options: str | None = None
    expires_in: int | None = None
    expires_at: int | None = None
    fair_lane: str | None = None
    cost: int | None = None
    tags: str | None = None


class Follower(msgspec.Struct, frozen=True, omit_defaults=True):
    """The `on_end` operation. `parameter` is where a task takes its `Ended`."""

    type: str
    queue: str
    priority: int
    options: "Options"
    parameter: str | None = None


class Asked(msgspec.Struct, frozen=True, array_like=True):
    """The options of a `defer` by name that wait, with its value, for the type's code."""

    priority: int | None = None
    tags: Tags = ()
    lane: str | None = None  # of a schedule that catches up, for a type with no `serial_by`


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stores carry these as JSON, and do not read them. Most operations have none."""

    on_end: Follower | None = None
    expires_in: int | None = None  # as it was asked for, in microseconds, for a replay to read
    expires_at: int | None = None
    workflow: bool = False
    replays: str | None = None  # the run whose finished steps this workflow keeps
    step: str | None = None  # "run" or "defer", if it is a step of the workflow that caused it
    depth: int = 0  # how many workflows wait above this one,
    lanes: tuple[str, ...] = ()  # and the lanes that they hold
    fair_lane: str | None = None
    key: str | None = None  # of that lane, as it is safe to show
    cost: int | None = None
    tags: Tags = ()  # not an object, whose names a store could mistake for these fields
    tick: int | None = None  # of the schedule that deferred it, in seconds
    asked: Asked | None = None  # only while it is unchecked
    encrypted: str | None = None  # in a store with keys, the tags and the key,
    listed: tuple[str, ...] = ()  # and the terms of those tags

    def expiring(self, expiry: Expiry) -> "Options":
        """Return these with another expiry."""
        return msgspec.structs.replace(self, expires_in=expiry[0], expires_at=expiry[1])

    def terms(self) -> Terms:
        """Return the fields that an admission has for these."""
        tags = (self.tags and " ".join(terms_of(self.tags))) or None
        return Terms(self.dump(), self.expires_in, self.expires_at, self.fair_lane, self.cost, tags)

    @property
    def index_terms(self) -> Sequence[str]:
        """The terms under which a store has listed the operation that it keeps these with."""
        return self.listed or terms_of(self.tags)

    def inheriting(self, tags: Tags) -> "Options":
        """Return these with the tags of a workflow, or of the operation that they follow."""
        return msgspec.structs.replace(self, tags=merged(self.tags, tags)) if tags else self

    def without_value(self) -> "Options":
        """Return what stays when the value is purged: nothing that was made from it."""
        asked = self.asked and Asked()
        return msgspec.structs.replace(
            self,
            tags=(),
            key=None,
            fair_lane=None,
            cost=None,
            asked=asked,
            encrypted=None,
            listed=(),
        )

    def dump(self) -> str | None:
        """Return the text to store."""
        return None if self == _NONE else msgspec.json.encode(self).decode()

    @staticmethod
    @lru_cache(maxsize=1024)
    def load(text: str | None) -> "Options":
        """Read stored text. Fields that a later release added are passed over."""
        return _NONE if text is None else msgspec.json.decode(text, type=Options)


_NONE = Options()


def as_argument(parameter: str | None, text: str) -> str:
    """Return the JSON of a task's value that has `text` as its one argument, or else `text`."""
    return text if parameter is None else nested(parameter, text)
