"""Errors as RFC 9457 problem documents, from one table."""

import json
import logging
from collections.abc import Iterable
from dataclasses import asdict
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from duly.access.rates import RateLimited
from duly.actors import AskTimeout, MailboxFull
from duly.delivery import DestinationExists
from duly.engine.commands.signal import InboxFull
from duly.model import errors
from duly.model.failure import whereabouts
from duly.model.sealed import MissingKey, Undecryptable
from duly.replication.quorum import ConsistencyTimeout
from duly.seasons import SeasonRefused
from duly.store.clear_text import ClearTextRefused

log = logging.getLogger("duly.web")

MEDIA_TYPE = "application/problem+json"


class NoRoute(errors.DulyError):
    """Nothing is served at the path."""

    code = "route.not_found"


class WrongMethod(errors.DulyError):
    """The path is served, with other methods."""

    code = "route.wrong_method"

    def __init__(self, methods: Iterable[str]) -> None:
        self.allowed = ", ".join(sorted(methods))
        super().__init__(f"this path takes {self.allowed}")


class Internal(errors.DulyError):
    """A fault of the server's, which only its log explains."""

    code = "server.error"


class Stopping(errors.DulyError):
    """The server stopped, and its grace ran out before the request was answered."""

    code = "server.stopping"


class Busy(errors.DulyError):
    """The server is at its cap on requests or on buffered bytes, and has not acted on this one."""

    code = "server.busy"


class TooSlow(errors.DulyError):
    """The client stalled in its body."""

    code = "request.too_slow"

    def __init__(self) -> None:
        super().__init__("the body came too slowly, and nothing was done; send the request again")


# By the nearest class, or by a rejection's kind.
STATUSES: dict[type | str, int] = {
    errors.Misuse: 400,
    errors.MalformedValue: 400,
    "rule": 400,
    "unauthenticated": 401,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    "forbidden": 403,
    NoRoute: 404,
    errors.NotFound: 404,
    "not_found": 404,
    WrongMethod: 405,
    TooSlow: 408,
    errors.WrongState: 409,
    errors.Cancelled: 409,
    errors.InProgress: 409,
    errors.Duplicate: 409,
    "conflict": 409,
    DestinationExists: 409,
    SeasonRefused: 409,
    errors.Purged: 410,
    errors.ValueTooLarge: 413,
    errors.InvalidValue: 422,
    errors.KeyConflict: 422,
    InboxFull: 429,
    RateLimited: 429,
    errors.DulyError: 500,
    errors.StoreError: 503,
    MissingKey: 503,
    Stopping: 503,
    Busy: 503,
    MailboxFull: 503,
    AskTimeout: 504,
    ConsistencyTimeout: 504,
}
# What failed an operation is known by its stored code alone, so a keyed repeat is answered alike.
_CAUSES: dict[str, type] = {
    cause.code: cause for cause in (MailboxFull, AskTimeout, ConsistencyTimeout)
}


def fault(error: Exception, source: str) -> Internal:
    """Return the error that stands for a bug, saying where it happened."""
    return Internal(f"{source} raised {whereabouts(error)}")


def problem(error: Exception, **members: str) -> JSONResponse:
    """Return the answer for an error. What the caller is not told goes to the log."""
    if not isinstance(error, errors.DulyError):
        error = fault(error, "it")
    if isinstance(error, errors.StoreError | Internal | Undecryptable):
        log.error("a request failed: %s", error)
    elif isinstance(error, errors.Forbidden) and error.anonymous:
        error = errors.Unauthenticated(str(error))
    cause = _CAUSES.get(error.code, type(error))
    keys = [error.kind] if isinstance(error, errors.Rejected) else cause.__mro__
    status = next(STATUSES[key] for key in keys if key in STATUSES)
    document: dict[str, Any] = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "code": error.code,
        **members,
    }
    headers = retry_after(error)
    if status < 500 and (detail := _detail(error)):
        document["detail"] = detail
    match error:
        case errors.NotCompleted():
            document |= {"operation_id": error.operation_id, "state": error.state}
        case errors.InProgress():
            document["operation_id"] = error.operation_id
        case errors.WrongState():
            document["state"] = error.state
        case errors.InvalidValue():
            document["violations"] = [asdict(violation) for violation in error.violations]
        case WrongMethod():
            headers["Allow"] = error.allowed
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(document, status, headers, MEDIA_TYPE)


def retry_after(error: Exception) -> dict[str, str]:
    """Return the header that says when to try again, if waiting may help."""
    if isinstance(error, RateLimited):
        return {"Retry-After": str(error.retry_after)}
    soon = isinstance(error, errors.InProgress | errors.StoreUnavailable | InboxFull | Busy)
    return {"Retry-After": "1"} if soon else {}


def for_operator(error: Exception) -> dict[str, Any]:
    """Return the document that the console shows. An operator is also told what is amiss with keys."""
    document: dict[str, Any] = json.loads(bytes(problem(error).body))
    if isinstance(error, Undecryptable | ClearTextRefused):
        document["detail"] = str(error)
    return document


def _detail(error: errors.DulyError) -> str:
    return error.error.message if isinstance(error, errors.Rejected) else str(error)
