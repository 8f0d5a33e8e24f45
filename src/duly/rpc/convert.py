"""Converts between gRPC and Duly: protocol buffers to and from JSON, and errors to statuses."""

import logging
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message as Buffer
from grpc import StatusCode
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from duly.access.rates import RateLimited
from duly.delivery import payloads
from duly.model import errors
from duly.model.errors import InvalidValue, Violation
from duly.model.failure import whereabouts
from duly.model.sealed import MissingKey
from duly.rpc import delivery_pb2 as pb

log = logging.getLogger("duly.rpc")

# Clients drop trailers over 8 KiB, and the wire may spell one byte as three.
_MAX_DETAIL_BYTES = 2000

# By the nearest class.
_CODES: dict[type, StatusCode] = {
    errors.Misuse: StatusCode.INVALID_ARGUMENT,
    errors.InvalidValue: StatusCode.INVALID_ARGUMENT,
    errors.KeyConflict: StatusCode.INVALID_ARGUMENT,
    errors.ValueTooLarge: StatusCode.RESOURCE_EXHAUSTED,
    RateLimited: StatusCode.RESOURCE_EXHAUSTED,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.Forbidden: StatusCode.PERMISSION_DENIED,
    errors.NotFound: StatusCode.NOT_FOUND,
    errors.Duplicate: StatusCode.ALREADY_EXISTS,
    errors.WrongState: StatusCode.FAILED_PRECONDITION,
    errors.InProgress: StatusCode.ABORTED,
    errors.StoreError: StatusCode.UNAVAILABLE,
    MissingKey: StatusCode.UNAVAILABLE,
}

B = TypeVar("B", bound=Buffer)


def fields(buffer: Buffer) -> dict[str, Any]:
    """Return the fields that are set, as JSON has them."""
    try:
        return json_format.MessageToDict(buffer, preserving_proto_field_name=True)
    except (json_format.Error, ValueError):
        problem = "deliver_at must lie in the years 1 to 9999, and a sink's numbers be finite"
        raise InvalidValue("the request", [Violation("", "out_of_range", problem)]) from None


def message(buffer: pb.Message, path: str = "") -> dict[str, Any]:
    """Return a message as `Delivery.submit` takes it. `path` says where it is in a batch."""
    data = fields(buffer)
    if "payload_bytes" in data:
        data["payload_base64"] = data.pop("payload_bytes")
    if "payload_json" in data:
        try:
            data["payload"] = payloads.as_written(data.pop("payload_json").encode())
        except ValueError as error:
            found = Violation(f"{path}payload_json", "json_invalid", f"is not JSON: {error}")
            raise InvalidValue("the message", [found]) from None
    match data.get("sink"):
        case {"custom": custom}:
            data["sink"] = custom.get("settings", {}) | {"type": custom.get("type", "")}
        case dict(sink) if sink:
            [(kind, settings)] = sink.items()
            if "previous_secret" in settings:
                settings["secret"] = [settings.get("secret", ""), settings.pop("previous_secret")]
            data["sink"] = settings | {"type": kind}
    return data


def answer(model: BaseModel, buffer: B) -> B:
    """Fill a buffer from the model whose fields it mirrors."""
    data = {name: getattr(model, name) for name in buffer.DESCRIPTOR.fields_by_name}
    return json_format.ParseDict(to_jsonable_python(data), buffer)


def status(error: Exception) -> tuple[StatusCode, str, tuple[tuple[str, str], ...]]:
    """Return the code, detail and trailers for an error. What they leave out goes to the log."""
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), None)
    if code is None or not isinstance(error, errors.DulyError):
        log.error("a call failed: it raised %s", whereabouts(error))
        return StatusCode.INTERNAL, "see the server's log", (("duly-code", "server.error"),)
    detail = str(error).encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
    trailers = {"duly-code": error.code}
    match error:
        case errors.StoreError() | MissingKey():
            log.error("a call failed: %s", error)
            detail = "the store cannot be used now; try again"
        case RateLimited():
            trailers["retry-after"] = str(error.retry_after)
        case errors.WrongState():
            trailers["duly-state"] = error.state.value
        case errors.Duplicate():
            trailers["duly-message-id"] = str(error.handle.id)
    return code, detail, tuple(trailers.items())
