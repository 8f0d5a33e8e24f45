"""Describes a handler's exception in words that are safe to store, log and show."""

import contextlib
import traceback
from collections.abc import Sequence
from types import FrameType

from pydantic import ValidationError

from duly.model.errors import DulyError, Error, InvalidValue
from duly.model.retry import AttemptTimeout, Fail, Reject, RetryAfter
from duly.model.scrub import MAX_TEXT, scrub
from duly.model.violations import violations

_MAX_CODE = 255
_MAX_CHAIN = 8
_MAX_FRAMES = 30
_OVERLOAD = ("actor.mailbox_full", "actor.timeout", "replication.timeout")


def describe(error: BaseException, secrets: Sequence[str]) -> Error:
    """Return the code and message for an exception."""
    if isinstance(error, Reject | Fail):
        kind = error.kind if isinstance(error, Reject) else None
        return Error(scrub(error.code, secrets)[:_MAX_CODE], scrub(error.message, secrets), kind)
    if isinstance(error, RetryAfter):
        message = f"the handler asked for a retry in {error.delay:g} s"
        if (cause := _cause(error)) is not None:
            message = scrub(f"{message}, after {_headline(cause)}", secrets)
        return Error("attempt.retry_after", message)
    if isinstance(error, AttemptTimeout):
        return Error("attempt.timeout", str(error))
    return Error(_overload_code(error) or "attempt.exception", scrub(_headline(error), secrets))


def wordless(error: BaseException) -> BaseException:
    """Return a stand-in with the same code, or type and frames, and no text.

    An ephemeral handler's message may quote the outcome it was making, which nobody else knows.
    """
    if isinstance(error, AttemptTimeout):
        return error
    if isinstance(error, RetryAfter):
        return RetryAfter(error.delay, error.counts)
    if isinstance(error, Reject):
        return Reject(error.code, error.kind)
    bare = Fail(error.code) if isinstance(error, Fail) else namesake(error)
    if code := _overload_code(error):
        bare = type(type(error).__name__, (DulyError,), {"code": code})()
    return bare.with_traceback(error.__traceback__)


def namesake(error: BaseException) -> BaseException:
    """Return a plain exception whose type has the same name. None of the error's code runs."""
    kind = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})
    bare: BaseException = kind()
    return bare


def whereabouts(error: BaseException) -> str:
    """Return a bug's type and place. Its message may quote a request, and is left out."""
    frames = traceback.extract_tb(error.__traceback__)
    places = "".join(f"\n  at {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames)
    return f"{type(error).__name__}{places}"


def format_traceback(error: BaseException, secrets: Sequence[str]) -> str | None:
    """Return the traceback of an unexpected exception, with its causes."""
    if isinstance(error, Reject | AttemptTimeout):
        return None
    # A handler that polls may ask for any number of free retries, and each is journaled.
    if isinstance(error, RetryAfter) and (_cause(error) is None or not error.counts):
        return None
    parts: list[str] = []
    queue = [error]
    while queue and len(parts) < _MAX_CHAIN:
        link = queue.pop(0)
        frames = "".join(traceback.StackSummary.extract(_frames(link)[-_MAX_FRAMES:]).format())
        headline = scrub(_headline(link), secrets)[: MAX_TEXT // 4]
        parts.append(f"Traceback (most recent call last):\n{frames}{headline}")
        queue += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        queue += [] if (cause := _cause(link)) is None else [cause]
    return scrub("\n\nwhich led to:\n\n".join(reversed(parts)), secrets)


def _cause(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Leave out the engine's frames, unless there are no others or a bug may be in the last."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [
        at
        for at, (frame, _) in enumerate(frames)
        if not str(frame.f_globals.get("__name__")).startswith("duly.engine.")
    ]
    if not own:
        return frames
    last = [] if isinstance(error, DulyError | Fail) else frames[own[-1] + 1 :]
    return [frames[at] for at in own] + last


def _overload_code(error: BaseException) -> str | None:
    """These keep their codes, so that a caller can tell overload from a bug."""
    return error.code if isinstance(error, DulyError) and error.code in _OVERLOAD else None


def _headline(error: BaseException) -> str:
    if isinstance(error, ValidationError):  # its own text quotes the input
        return f"ValidationError: {InvalidValue(error.title, violations(error))}"
    try:
        return "".join(traceback.format_exception_only(error)).strip()
    except Exception:  # it looks for attributes, and the error's `__getattr__` may raise anything
        text = ""
        with contextlib.suppress(Exception):
            text = str(error)
        return f"{type(error).__name__}: {text}".removesuffix(": ")
