"""The value that an `on_dead_letter` operation may take in place of the dead letter's own."""

from pydantic import BaseModel


class DeadLetter(BaseModel):
    """Which operation became a dead letter, and why."""

    operation_id: str
    type: str
    attempts: int
    code: str
    message: str
