"""What a handler raises to choose how its attempt ends."""

from typing import TYPE_CHECKING, get_args

from duly.model.errors import Misuse, RejectionKind
from duly.model.time import Duration, to_seconds

if TYPE_CHECKING:
    from duly.model.retry import Retry


class Reject(Exception):
    """End the operation as `rejected`: an expected no, which is never retried.

    `kind` gives the HTTP status. The caller sees `code` and `message`.
    """

    def __init__(self, code: str, kind: RejectionKind = "rule", *, message: str = "") -> None:
        if kind not in get_args(RejectionKind):
            raise Misuse(f"kind must be one of {', '.join(get_args(RejectionKind))}, not {kind!r}")
        super().__init__(code)
        self.code = str(code)
        self.kind = kind
        self.message = str(message)


class Fail(Exception):
    """End the operation as `failed`, with no retry."""

    def __init__(self, code: str, *, message: str = "") -> None:
        super().__init__(code)
        self.code = str(code)
        self.message = str(message)


class RetryAfter(Exception):
    """Try again after `delay`. With `counts=False` this attempt spends no retry."""

    def __init__(self, delay: Duration, counts: bool = True) -> None:
        self.delay = to_seconds(delay, "delay")
        self.counts = counts
        super().__init__(self.delay)


class Postponed(RetryAfter):
    """For Duly's own handlers: nothing was tried, so no retry is spent. It returns at priority 0."""

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay, counts=False)


class Setback(Exception):
    """For Duly's own handlers: a failure that is safe to show, under a `retry` of its own.

    Without `retry` the operation fails. `wait`, if given, replaces the policy's.
    """

    def __init__(self, code: str, message: str, retry: "Retry | None", wait: float | None) -> None:
        super().__init__(code)
        self.code = code
        self.message = message
        self.retry = retry
        self.wait = wait
