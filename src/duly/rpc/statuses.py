"""Errors as gRPC statuses, from one table."""

import logging

from grpc import StatusCode

from duly.model import errors
from duly.model.failure import whereabouts

log = logging.getLogger("duly.rpc")

# Clients drop trailers over 8 KiB, and the wire may spell one byte as three.
_MAX_DETAIL_BYTES = 2000

# By the nearest class.
_CODES: dict[type, StatusCode] = {
    errors.Misuse: StatusCode.INVALID_ARGUMENT,
    errors.InvalidValue: StatusCode.INVALID_ARGUMENT,
    errors.KeyConflict: StatusCode.INVALID_ARGUMENT,
    errors.ValueTooLarge: StatusCode.RESOURCE_EXHAUSTED,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.Forbidden: StatusCode.PERMISSION_DENIED,
    errors.NotFound: StatusCode.NOT_FOUND,
    errors.Duplicate: StatusCode.ALREADY_EXISTS,
    errors.WrongState: StatusCode.FAILED_PRECONDITION,
    errors.InProgress: StatusCode.ABORTED,
    errors.StoreError: StatusCode.UNAVAILABLE,
}


def status(error: Exception) -> tuple[StatusCode, str, tuple[tuple[str, str], ...]]:
    """Return the code, detail and trailers for an error. What they leave out goes to the log."""
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), None)
    if code is None or not isinstance(error, errors.DulyError):
        log.error("a call failed: it raised %s", whereabouts(error))
        return StatusCode.INTERNAL, "see the server's log", (("duly-code", "server.error"),)
    detail = str(error).encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
    trailers = {"duly-code": error.code}
    match error:
        case errors.StoreError():
            log.error("a call failed: %s", error)
            detail = "the store cannot be used now; try again"
        case errors.WrongState():
            trailers["duly-state"] = error.state.value
        case errors.Duplicate():
            trailers["duly-message-id"] = str(error.handle.id)
    return code, detail, tuple(trailers.items())
