"""A score event: `ScoreEvent` as callers give it, and `EventRow` as it is stored."""

import re
from typing import Annotated, NamedTuple, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json, to_json

from duly.model.time import SECOND, to_datetime, to_micros

MAX_NAME = 255
MAX_SCORE = 10**15  # below 2**53, so every JSON reader keeps it exact
MAX_POSITION = 10**15
MAX_EVIDENCE = 64 * 1024
MAX_TIME = 32_503_680_000 * SECOND  # the start of the year 3000

_UNSTORABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def check_name(text: str) -> str:
    """Return the name of an event, account, shard or reward, or say what is wrong with it."""
    if not text.strip():
        raise PydanticCustomError("name", "is empty")
    if len(text) > MAX_NAME:
        raise PydanticCustomError("name", f"is longer than the limit of {MAX_NAME} characters")
    if _UNSTORABLE.search(text):
        raise PydanticCustomError("name", "holds a line break or another control character")
    return text


def check_time(micros: int) -> int:
    """Return a time that is within the limits."""
    if not 0 <= micros < MAX_TIME:
        raise PydanticCustomError("time", "must be in the years 1970 to 2999")
    return micros


def evidence_text(evidence: object) -> str | None:
    """Return evidence as the JSON that is stored."""
    if evidence is None:
        return None
    text = to_json(evidence, inf_nan_mode="strings")
    if len(text) > MAX_EVIDENCE:
        raise PydanticCustomError("evidence", "is over the limit of 64 KiB; give a pointer to it")
    return text.decode()


Name = Annotated[str, AfterValidator(check_name)]
Instant = Annotated[
    AwareDatetime, AfterValidator(lambda at: to_datetime(check_time(to_micros(at, "time"))))
]


class EventRow(NamedTuple):
    """A checked event. Times are microseconds, and `received_at` is None until Duly stamps it."""

    event_id: str
    account: str
    score: int
    occurred_at: int
    received_at: int | None = None
    shard: str | None = None
    position: int | None = None
    evidence: str | None = None


class ScoreEvent(BaseModel):
    """One score of one account, at the game server's time.

    In a season with shards it names its `shard`, and its `position` there: 1, 2, 3.
    `evidence` is any JSON for the `validate` hook.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    event_id: Name
    account: Name
    score: int = Field(ge=-MAX_SCORE, le=MAX_SCORE, strict=True)
    occurred_at: Instant
    shard: Name | None = None
    position: int | None = Field(None, ge=1, le=MAX_POSITION, strict=True)
    evidence: JsonValue = None

    @model_validator(mode="after")
    def _is_storable(self) -> Self:
        if (self.shard is None) != (self.position is None):
            raise PydanticCustomError("shard", "give both shard and position, or neither")
        evidence_text(self.evidence)
        return self

    def row(self) -> EventRow:
        """Return the event as it is stored."""
        occurred_at, evidence = to_micros(self.occurred_at, "time"), evidence_text(self.evidence)
        return EventRow(
            self.event_id,
            self.account,
            self.score,
            occurred_at,
            None,
            self.shard,
            self.position,
            evidence,
        )

    @classmethod
    def from_row(cls, row: EventRow) -> Self:
        """Return the event that a row stands for."""
        return cls.model_construct(
            event_id=row.event_id,
            account=row.account,
            score=row.score,
            occurred_at=to_datetime(row.occurred_at),
            shard=row.shard,
            position=row.position,
            evidence=None if row.evidence is None else from_json(row.evidence),
        )
