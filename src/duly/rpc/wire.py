"""Translates between protocol buffers and the JSON forms that every surface shares."""

from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message as Buffer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from duly.delivery import payloads
from duly.model.errors import InvalidValue, Violation
from duly.rpc import delivery_pb2 as pb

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
