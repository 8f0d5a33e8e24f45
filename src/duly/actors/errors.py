"""Why a message was not taken, or an ask not answered."""

from duly.model.errors import DulyError


class AskTimeout(DulyError, TimeoutError):
    """No answer came in time. The message may have been handled, or may be yet."""

    code = "actor.timeout"


class MailboxFull(DulyError):
    """The message was not taken, so it is safe to send again."""

    code = "actor.mailbox_full"


class ActorStopped(DulyError):
    """The actor, or its system, stopped before it answered or took the message."""

    code = "actor.stopped"
