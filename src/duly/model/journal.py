"""The journal record."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from duly.model.ids import attempt_id
from duly.model.states import Event
from duly.model.time import rfc3339


@dataclass(frozen=True, slots=True)
class Subject:
    """The operation that a record is about, and its place in a chain."""

    id: str
    type: str
    correlation_id: str
    causation_id: str | None


@dataclass(frozen=True, slots=True)
class Record:
    """One thing that happened to an operation. Sequences run 1, 2, 3 with no gap."""

    event: Event
    sequence: int
    at: datetime
    operation: Subject
    attempt: int | None
    data: Mapping[str, Any]
    schema: int = 1

    @property
    def attempt_id(self) -> str | None:
        """The ID of the attempt that the record belongs to, if any."""
        return None if self.attempt is None else attempt_id(self.operation.id, self.attempt)

    def to_dict(self) -> dict[str, Any]:
        """Return the record in its JSON form."""
        return {
            "schema": self.schema,
            "event": self.event.value,
            "sequence": self.sequence,
            "at": rfc3339(self.at),
            "operation": asdict(self.operation),
            "attempt": self.attempt,
            "attempt_id": self.attempt_id,
            "data": dict(self.data),
        }
