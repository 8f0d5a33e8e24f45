"""Checks the operations that `on_end` and `on_dead_letter` name, and says where their value goes."""

from pydantic import BaseModel

from duly.engine.declare.handler import HandlerSpec
from duly.model.endings import DeadLetter


def takes(follower: HandlerSpec, kind: type[BaseModel]) -> bool:
    """Whether a follower can be given a value of this kind, whole or as a task's one argument."""
    return follower.value_type is kind or parameter_for(follower, kind) is not None


def parameter_for(follower: HandlerSpec, kind: type[BaseModel]) -> str | None:
    """The field of a task's first parameter, if that is of this kind and no other is required."""
    fields = list(follower.value_type.model_fields.items())
    if follower.parameters is None or not fields:
        return None
    (name, first), *others = fields
    fits = first.annotation is kind and not first.metadata
    return name if fits and not any(info.is_required() for _, info in others) else None


def takes_dead_letter(follower: HandlerSpec, leader: HandlerSpec) -> bool:
    """Whether it takes a `DeadLetter`, or the dead letter's own value."""
    if takes(follower, DeadLetter) or takes(follower, leader.value_type):
        return True
    both_tasks = follower.parameters is not None and leader.parameters is not None
    return both_tasks and _outline(follower) == _outline(leader)


def _outline(handler: HandlerSpec) -> dict[str, object]:
    """Marks count, since a follower is shown as the dead letter is."""
    fields = handler.value_type.model_fields
    return {name: (info.annotation, info.metadata) for name, info in fields.items()}
