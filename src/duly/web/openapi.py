"""The OpenAPI 3.1 document: Duly's own answers, and the description of each endpoint."""

from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from duly.delivery.messages import MessageState
from duly.engine.operation import Operation
from duly.model.errors import RejectionKind
from duly.model.route import Route
from duly.model.states import Event, State
from duly.web import keys
from duly.web.binding import Binding, Field
from duly.web.endpoint import Endpoint
from duly.web.problems import MEDIA_TYPE, STATUSES
from duly.web.schemas import REF, Lenient, Schema, Schemas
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
_OWN = {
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
_PREFER = {
    "name": "Prefer",
    "in": "header",
    "description": f"`wait=N` waits up to N seconds, at most {MAX_WAIT}, for it to end.",
    "schema": _TEXT,
}
_KEY = {
    "name": keys.HEADER,
    "in": "header",
    "description": "1 to 255 printable ASCII characters, bare or quoted. A repeat with the same "
    "key and value gets the first answer.",
    "schema": _TEXT | {"pattern": "^[ -~]+$"},
}
_REPLAYED = {"description": "An earlier request made this answer.", "schema": {"const": "true"}}
_BEARER = {"type": "http", "scheme": "bearer", "description": "From `duly token create`."}
_ACCEPTED = {
    "headers": {name: {"required": True, "schema": _TEXT} for name in ("Location", "Retry-After")},
    "links": {
        name: {"operationId": f"@{name}", "parameters": {"id": "$response.body#/id"}}
        for name in ("status", "cancel")
    },
}


def document(endpoints: Sequence[Endpoint], schemas: Schemas, server: str, guarded: bool) -> Schema:
    """Return the document for the endpoints that a caller can reach."""
    paths: dict[str, Schema] = {}
    spellings: dict[str, Route] = {}
    for endpoint in endpoints:
        # OpenAPI allows one spelling of a path, whatever fields each method binds in it.
        route = endpoint.route
        first = spellings.setdefault(route.pattern.split()[1], route)
        names = dict(zip(route.parameters, first.parameters, strict=True))
        parameters = [
            {**parameter, "name": names[parameter["name"]]}
            if parameter["in"] == "path"
            else parameter
            for parameter in endpoint.description["parameters"]
        ]
        described = {**endpoint.description, "parameters": parameters}
        if guarded and not endpoint.public:
            described["security"] = [{"bearer": []}]
        paths.setdefault(first.path, {})[route.method.lower()] = described
    own = {f"duly.{name}": schema for name, schema in _OWN.items()}
    for endpoint in endpoints:
        own |= endpoint.definitions
    return {
        "openapi": "3.1.0",
        "info": {"title": "Duly", "version": version("duly")},
        "servers": [{"url": server}],
        "paths": paths,
        "components": {
            "schemas": schemas.definitions | own,
            "securitySchemes": {"bearer": _BEARER},
        },
    }


def describe(
    name: str,
    summary: str,
    answers: Mapping[int, Schema | None],
    problems: Iterable[int] = (),
    parameters: Iterable[Mapping[str, Any]] = (),
    body: Schema | None = None,
) -> Schema:
    """Describe an endpoint. Its ID starts with a sign that no operation type's name can hold."""
    contents = {status: ("application/json", schema) for status, schema in answers.items()}
    contents |= dict.fromkeys(
        sorted({400, 401, 403, 500, 503, *problems}), (MEDIA_TYPE, ref("Problem"))
    )
    responses = {
        str(status): {"description": HTTPStatus(status).phrase}
        | ({} if schema is None else {"content": {media_type: {"schema": schema}}})
        for status, (media_type, schema) in contents.items()
    }
    described: Schema = {
        "operationId": f"@{name}",
        "summary": summary,
        "parameters": list(parameters),
        "responses": responses,
    }
    if body is not None:
        content = {"application/json": {"schema": body}}
        described["requestBody"] = {"required": True, "content": content}
    return described


def keyed(described: Schema) -> Schema:
    """Add the idempotency key to an endpoint's description, and the header of a repeat."""
    described["parameters"].append(_KEY)
    for response in described["responses"].values():
        response["headers"] = response.get("headers", {}) | {keys.REPLAYED: _REPLAYED}
    return described


def any_sink(kinds: Sequence[Schema]) -> Schema:
    """Describe a sink of one of the kinds. Its `type` has a default in Python alone."""
    return {"type": "object", "required": ["type"], "anyOf": list(kinds)}


def describe_models(
    *models: type[BaseModel], package: str = "delivery"
) -> tuple[list[Schema], dict[str, Schema]]:
    """Return a reference to each model of a package, and the definitions that they refer to."""
    prefix = f"duly.{package}."
    references, shared = models_json_schema(
        [(model, "validation") for model in models],
        ref_template=f"{REF}{prefix}{{model}}",
        schema_generator=Lenient,
    )
    definitions = {prefix + name: schema for name, schema in shared["$defs"].items()}
    return [references[model, "validation"] for model in models], definitions


def describe_operation(
    operation: Operation[Any, Any], route: Route, binding: Binding, schemas: Schemas
) -> Schema:
    """Describe an operation's route: GET and DELETE take a query, and the others a body."""
    classes = operation.handler.outcome_classes
    answers: dict[int, Schema | None] = {}
    if classes != (type(None),):
        answers[200] = schemas.outcomes[operation.name]
    if type(None) in classes:
        answers[204] = None
    in_path = {name: binding.fields[name] for name in route.parameters}
    parameters = [_parameter(name, "path", field, schemas) for name, field in in_path.items()]
    takes_body = route.method not in ("GET", "DELETE") or (
        operation.handler.value_type.__pydantic_root_model__
    )
    if not takes_body:
        rest = (field for name, field in binding.fields.items() if name not in in_path)
        parameters += (_parameter(field.key, "query", field, schemas) for field in rest)
    if operation.deferred:
        answers[202] = ref("Receipt")
        parameters.append(_PREFER)
    summary = (operation.__doc__ or operation.name).splitlines()[0]
    problems = set(STATUSES.values()) - {405}
    described = describe(operation.name, summary, answers, problems, parameters)
    described |= {"operationId": operation.name, "description": operation.__doc__}
    if operation.deferred:
        described["responses"]["202"] |= _ACCEPTED
    if route.method != "GET" and not operation.ephemeral:
        keyed(described)
    if takes_body:
        bound = {field.key for field in in_path.values()}
        described["requestBody"] = _body(schemas.values[operation.name], bound, schemas)
    return described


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


def query_parameters(model: type[BaseModel]) -> list[Schema]:
    """Describe a model of optional scalars as a query."""
    whole: Schema = {"$defs": {}} | model.model_json_schema(ref_template="{model}")
    members = {name: field.get("anyOf", [field])[0] for name, field in whole["properties"].items()}
    return [
        {"name": name, "in": "query", "schema": whole["$defs"].get(member.get("$ref"), member)}
        for name, member in members.items()
    ]


def _parameter(name: str, place: str, field: Field, schemas: Schemas) -> Schema:
    schema = dict(field.schema)
    if schema.get("default", ...) is None:
        del schema["default"]
    if members := [m for m in schema.get("anyOf", ()) if m != {"type": "null"}]:
        del schema["anyOf"]  # a URL has no null: the parameter is left out instead
        schema |= members[0] if len(members) == 1 else {"anyOf": members}
    kinds = {member.get("type") for member in schemas.alternatives(schema)}
    required = place == "path" or field.required
    if required and kinds == {"array"}:
        schema.setdefault("minItems", 1)
    if place == "path" and kinds == {"string"}:
        schema = {"allOf": [schema, {"type": "string", "pattern": "^[^/]+$"}]}
    parameter = {"name": name, "in": place, "required": required}
    if kinds == {"object"}:
        return parameter | {"content": {"application/json": {"schema": schema}}}
    return parameter | {"schema": schema}


def _body(schema: Schema, bound: set[str], schemas: Schemas) -> Schema:
    model = schemas.resolve(schema)
    if bound:
        properties = model.get("properties", {})
        schema = model = model | {
            "properties": {key: item for key, item in properties.items() if key not in bound},
            "required": [key for key in model.get("required", ()) if key not in bound],
        }
    return {
        "required": bool(model.get("required")) or model.get("type") != "object",
        "content": {"application/json": {"schema": schema}},
    }
