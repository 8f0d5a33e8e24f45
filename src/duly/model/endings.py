"""What an `on_dead_letter` or an `on_end` operation is told."""

from pydantic import BaseModel

from duly.model.errors import Error
from duly.model.states import State


class DeadLetter(BaseModel):
    """Which operation became a dead letter, and why."""

    operation_id: str
    type: str
    attempts: int
    code: str
    message: str


class Ended(BaseModel):
    """Which operation ended, and how. `error` is `None` if it completed."""

    id: str
    type: str
    state: State
    error: Error | None = None
    tags: dict[str, str] = {}
