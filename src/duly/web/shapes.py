"""The fixed parts of the OpenAPI document: Duly's own answers, parameters and headers."""

from typing import get_args

from duly.delivery.messages import MessageState
from duly.model.errors import RejectionKind
from duly.model.states import Event, State
from duly.web import keys
from duly.web.schemas import REF, Schema, Schemas
from duly.web.waiting import MAX_WAIT


def ref(name: str) -> Schema:
    """Refer to one of Duly's own schemas. The prefix keeps them apart from users' models."""
    return {"$ref": f"{REF}duly.{name}"}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _nullable(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _list(schema: Schema) -> Schema:
    return {"type": "array", "items": schema}


_TEXT: Schema = {"type": "string"}
_COUNT: Schema = {"type": "integer", "minimum": 0}
_UUID = _TEXT | {"format": "uuid"}
_TIME = _TEXT | {"format": "date-time"}
_STATE = _TEXT | {"enum": [state.value for state in State]}
_HEAD = {
    "id": _UUID,
    "type": _TEXT,
    "state": _STATE,
    "attempts": _COUNT,
    "error": _nullable(ref("Error")),
}
_SUMMARY = _HEAD | {
    "queue": _TEXT,
    "priority": _COUNT,
    "inline": {"type": "boolean"},
    "caller": _object(id=_TEXT, tenant=_nullable(_TEXT)),
    "correlation_id": _UUID,
    "causation_id": _nullable(_UUID),
    "created_at": _TIME,
    "due_at": _nullable(_TIME),
    "ended_at": _nullable(_TIME),
    "purged": _list(_TEXT),
}
_RECORD = _object(
    schema=_COUNT,
    event=_TEXT | {"enum": [event.value for event in Event]},
    sequence=_COUNT,
    at=_TIME,
    operation=_object(id=_UUID, type=_TEXT, correlation_id=_UUID, causation_id=_nullable(_UUID)),
    attempt=_nullable(_COUNT),
    attempt_id=_nullable(_UUID),
    data={"type": "object"},
)
_ENTRY = _object(
    id=_UUID,
    at=_TIME,
    action=_TEXT,
    actor=_TEXT,
    operation_id=_nullable(_UUID),
    data={"type": "object"},
)
_PROBLEM = _object(
    type=_TEXT,
    title=_TEXT,
    status=_COUNT,
    code=_TEXT,
    detail=_TEXT,
    operation_id=_UUID,
    message_id=_UUID,
    state=_TEXT | {"enum": [state.value for state in (*State, *MessageState)]},
    violations=_list(_object(field=_TEXT, code=_TEXT, message=_TEXT)),
)
OWN = {
    "Problem": _PROBLEM | {"required": ["type", "title", "status", "code"]},
    "Error": _object(code=_TEXT, message=_TEXT, kind={"enum": [*get_args(RejectionKind), None]}),
    "Receipt": _object(id=_UUID, state=_STATE),
    "Replay": _object(id=_UUID, replayed={"type": "boolean"}),
    "Summary": _object(**_SUMMARY),
    "Inspection": _object(**_SUMMARY, value={}, outcome={}),
    "Page": _object(operations=_list(ref("Summary")), next_cursor=_nullable(_UUID)),
    "Journal": _object(records=_list(_RECORD)),
    "Audit": _object(entries=_list(_ENTRY), next_cursor=_nullable(_UUID)),
    "Health": _object(status={"enum": ["ok", "degraded"]}),
}

ID = {"name": "id", "in": "path", "required": True, "schema": _UUID}
WAIT = {
    "name": "wait",
    "in": "query",
    "description": f"Seconds to wait for it to end. More than {MAX_WAIT} counts as {MAX_WAIT}.",
    "schema": {"type": "number", "minimum": 0},
}
PREFER = {
    "name": "Prefer",
    "in": "header",
    "description": f"`wait=N` waits up to N seconds, at most {MAX_WAIT}, for it to end.",
    "schema": _TEXT,
}
KEY = {
    "name": keys.HEADER,
    "in": "header",
    "description": "1 to 255 printable ASCII characters, bare or quoted. A repeat with the same "
    "key and value gets the first answer.",
    "schema": _TEXT | {"pattern": "^[ -~]+$"},
}
REPLAYED = {"description": "An earlier request made this answer.", "schema": {"const": "true"}}
BEARER = {"type": "http", "scheme": "bearer", "description": "From `duly token create`."}
ACCEPTED = {
    "headers": {name: {"required": True, "schema": _TEXT} for name in ("Location", "Retry-After")},
    "links": {
        name: {"operationId": f"@{name}", "parameters": {"id": "$response.body#/id"}}
        for name in ("status", "cancel")
    },
}


def status_schema(schemas: Schemas) -> Schema:
    """The answer of `GET /operations/{id}`, in which the type says what the outcome is."""
    rules = [
        {
            "if": {"properties": {"type": {"const": name}}},
            "then": {"properties": {"outcome": _nullable(outcome)}},
        }
        for name, outcome in schemas.outcomes.items()
    ]
    return _object(**_HEAD, outcome={}) | ({"allOf": rules} if rules else {})
