"""How an operation ended: what `on_dead_letter` and `on_end` are told, and how its handler stopped."""

from enum import StrEnum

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


class HandlerEnd(StrEnum):
    """The value of `handler` in the data of `operation.cancelled`."""

    RETURNED = "returned"
    RAISED = "raised"
    KILLED = "killed"
    LOST = "lost"


_TOLD: dict[str, str] = {
    HandlerEnd.RETURNED: "its handler ran on until now, and returned, so it may have done its work",
    HandlerEnd.RAISED: "its handler ran until now, and raised an exception",
    HandlerEnd.KILLED: "its handler was interrupted, and its process killed",
    HandlerEnd.LOST: "its worker was lost, so how far its handler got is not known",
}


def describe_end(stored: str) -> str:
    """Say it to an operator. A later release may store a word that this one does not know."""
    return _TOLD.get(stored, f"its handler stopped: {stored}")
