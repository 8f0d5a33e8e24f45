"""Chores: background work that every worker runs, and that is safe to run twice at once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from duly.engine.session import Session
from duly.model.errors import DulyError

log = logging.getLogger("duly.worker")

# One step, which returns the seconds until the next.
Chore: TypeAlias = Callable[[Session], Awaitable[float]]

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 10


async def keep_doing(chore: Chore, session: Session) -> None:
    """Run a chore until cancelled. An error is logged, and the step is tried again."""
    failures = 0
    while True:
        try:
            pause, failures = await chore(session), 0
        except Exception as error:
            # Only Duly's own messages are known to hold no data.
            cause = error if isinstance(error, DulyError) else type(error).__name__
            name = getattr(chore, "__qualname__", type(chore).__name__)
            log.log(
                logging.DEBUG if failures else logging.ERROR, "chore %s failed: %s", name, cause
            )
            pause, failures = min(_FIRST_PAUSE * (1 + failures), _LONGEST_PAUSE), failures + 1
        await asyncio.sleep(pause)
