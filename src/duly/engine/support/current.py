"""The attempt that the running code belongs to, and what follows from it: its caller and log labels."""

import logging
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any, Protocol

from duly.engine.support import traces
from duly.model.caller import ANONYMOUS, LOCAL, Caller, as_caller, load_caller, with_local_keys
from duly.model.progress import Progress
from duly.store.drivers import Link
from duly.store.port import Claim, Store


class OpenTransaction(Protocol):
    """A handler's transaction, as the commands that join it see it."""

    written: set[str]  # the operations that it has deferred, cancelled or moved

    def join(self) -> AbstractAsyncContextManager[Link | None]:
        """Give the link for one of Duly's writes, or `None` if that falls outside it."""

    def is_on(self, link: Link) -> bool:
        """Whether a link is to this transaction's connection."""

    def refuse_other_writer(self, what: str, store: Store) -> None:
        """Raise if a write to `store` would wait for this transaction."""


class RunningAttempt(Protocol):
    """An attempt, as its handler's context and the commands that the handler calls see it."""

    claim: Claim
    cancelled: bool
    began_in_format_1: bool
    resources: Any

    @property
    def transaction(self) -> OpenTransaction | None: ...

    @property
    def times_out_at(self) -> float:
        """When its timeout comes, as `time.time()` counts."""

    async def begin(self, connection: Any) -> Any:
        """Open the transaction of an `async def` handler, and return its connection."""

    def begin_sync(self, connection: Any) -> Any:
        """`begin` for a `def` handler."""

    def borrow(self, thread: "Future[Any]") -> None:
        """Wait for this thread too, if the attempt is interrupted."""


class NotingAttempt(RunningAttempt, Protocol):
    """An attempt that is no workflow's, and so may note things on its way."""

    saved: Any

    def report(self, progress: Progress) -> None:
        """Have progress stored with the next heartbeat. From any thread."""

    async def save(self, value: object) -> None:
        """Store a value for later attempts."""

    def spend(self, actual: float) -> None:
        """Replace the estimate of its cost. From any thread."""


current_attempt: ContextVar[RunningAttempt | None] = ContextVar("duly.attempt", default=None)


def acting_caller(given: Caller | str | None) -> Caller:
    """Read a `caller=` argument, which inside a handler defaults to the handler's own caller."""
    if given is not None:
        return as_caller(given)
    if not (attempt := current_attempt.get()):
        return LOCAL
    caller = load_caller(attempt.claim.owner, attempt.claim.roles)
    # A handler chooses its own keys, so the anonymous caller's need not be refused.
    local_keys = attempt.began_in_format_1 or caller.owner == ANONYMOUS.owner
    return with_local_keys(caller) if local_keys else caller


def labels(claim: Claim) -> dict[str, object]:
    """The `extra` of a line about an attempt."""
    about = {"operation_id": claim.id, "operation_type": claim.type, "attempt": claim.attempt}
    return about | _trace_id(claim.trace)


def label_log(record: logging.LogRecord) -> bool:
    """A filter for a logging handler, which lets every record pass.

    In a handler it adds `operation_id`, `operation_type` and `attempt`, and within a trace
    `trace_id`. Fields that the record has already are kept.
    """
    attempt = current_attempt.get()
    found = (labels(attempt.claim) if attempt else {}) | _trace_id(traces.current())
    for name, label in found.items():
        vars(record).setdefault(name, label)
    return True


def _trace_id(traceparent: str | None) -> dict[str, object]:
    return {"trace_id": traceparent.split("-")[1]} if traceparent else {}
