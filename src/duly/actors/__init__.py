"""Typed actors on asyncio: state in memory that changes one message at a time."""

from duly.actors.actor import Actor
from duly.actors.errors import ActorStopped, AskTimeout, MailboxFull
from duly.actors.losses import Losses
from duly.actors.ref import Ref
from duly.actors.replies import Reply
from duly.actors.system import ActorSystem

__all__ = [
    "Actor",
    "ActorStopped",
    "ActorSystem",
    "AskTimeout",
    "Losses",
    "MailboxFull",
    "Ref",
    "Reply",
]
