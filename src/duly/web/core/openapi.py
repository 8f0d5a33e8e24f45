"""Describes each endpoint, and gathers the descriptions into the OpenAPI 3.1 document."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema
from pydantic_core import core_schema

from duly.engine.declare.spec import OperationSpec
from duly.model.projection import Projection
from duly.model.route import Route
from duly.model.sensitive import fields_of
from duly.web.core.answers import REF, ProblemAnswer, Schema, components, ref
from duly.web.core.endpoint import Endpoint
from duly.web.core.naming import distinct, with_member_names, with_titles
from duly.web.core.problems import MEDIA_TYPE
from duly.web.core.requests import KEY_HEADER, REPLAYED_HEADER

ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string", "format": "uuid"}}
_KEY = {
    "name": KEY_HEADER,
    "in": "header",
    "description": "1 to 255 printable ASCII characters, bare or quoted. A repeat with the same "
    "key and value gets the first answer.",
    "schema": {"type": "string", "pattern": "^[ -~]+$"},
}
_REPLAYED = {"description": "An earlier request made this answer.", "schema": {"const": "true"}}
_BEARER = {"type": "http", "scheme": "bearer", "description": "From `duly token create`."}


class LenientSchema(GenerateJsonSchema):
    """Describes users' models, whatever their fields."""

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> Schema:
        """A field that JSON Schema cannot describe is left open, and pydantic still checks it."""
        return {}

    def enum_schema(self, schema: core_schema.EnumSchema) -> Schema:
        """Describe an enum."""
        return with_member_names(super().enum_schema(schema))

    def literal_schema(self, schema: core_schema.LiteralSchema) -> Schema:
        """Describe a `Literal`."""
        return with_member_names(super().literal_schema(schema))

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        """Describe a model."""
        return _without_secrets(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> Schema:
        """Describe a dataclass."""
        return _without_secrets(super().dataclass_schema(schema), schema["cls"])


def _without_secrets(described: Schema, kind: type) -> Schema:
    """Leave out each default that is sensitive, such as a key from the server's environment."""
    projection = Projection(kind)
    for name, info in fields_of(kind).items():
        aliases = getattr(info.validation_alias, "choices", [info.validation_alias])
        for key in (name, info.serialization_alias, *aliases):
            member = described.get("properties", {}).get(str(key), {})
            if "default" in member and projection.secrets({name: member["default"]}):
                del member["default"]
    return described


class Schemas:
    """The schemas of the operations that have a route."""

    def __init__(self, operations: Sequence[OperationSpec]) -> None:
        inputs: list[tuple[str, JsonSchemaMode, TypeAdapter[Any]]] = []
        for operation in operations:
            inputs.append((operation.name, "validation", operation.values.adapter))
            inputs.append((operation.name, "serialization", operation.outcomes.adapter))
        roots, shared = TypeAdapter.json_schemas(
            inputs, ref_template=REF + "{model}", schema_generator=LenientSchema
        )
        self.definitions: dict[str, Schema] = shared.get("$defs", {})
        self.values = {op.name: roots[op.name, "validation"] for op in operations}
        self.outcomes = {op.name: roots[op.name, "serialization"] for op in operations}

    def resolve(self, schema: Schema) -> Schema:
        """Return the definition that a schema refers to, or the schema itself."""
        return self.definitions.get(schema.get("$ref", "").removeprefix(REF), schema)

    def alternatives(self, schema: Schema) -> Iterator[Schema]:
        """Yield the members of a union, or the schema itself, with references followed."""
        seen: list[Schema] = []
        stack = [schema]
        while stack:
            if (member := stack.pop()) in seen:
                continue
            seen.append(member)
            if "$ref" in member:
                stack.append(self.resolve(member))
            elif members := member.get("anyOf") or member.get("oneOf"):
                stack += reversed(members)
            else:
                yield member


def document(
    endpoints: Sequence[Endpoint],
    reaches: Callable[[Endpoint], bool],
    schemas: Schemas,
    server: str,
    guarded: bool,
) -> Schema:
    """Return the document for the endpoints that a caller reaches. Their IDs are the same for all."""
    ids = distinct(endpoint.description["operationId"] for endpoint in endpoints)
    own = dict(components())
    paths: dict[str, Schema] = {}
    spellings: dict[str, Route] = {}
    for endpoint, operation_id in zip(endpoints, ids, strict=True):
        if not reaches(endpoint):
            continue
        own |= endpoint.definitions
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
        described = {**endpoint.description, "operationId": operation_id, "parameters": parameters}
        if guarded and not endpoint.public:
            described["security"] = [{"bearer": []}]
        paths.setdefault(first.path, {})[route.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "Duly", "version": version("duly")},
        "servers": [{"url": server}],
        "paths": paths,
        "components": {
            "schemas": with_titles(own | schemas.definitions),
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
    """Describe an endpoint. Its name starts with its group, as `message_submit` does."""
    contents = {status: ("application/json", schema) for status, schema in answers.items()}
    contents |= dict.fromkeys(
        sorted({400, 401, 403, 429, 500, 503, *problems}), (MEDIA_TYPE, ref(ProblemAnswer))
    )
    responses = {
        str(status): {"description": HTTPStatus(status).phrase}
        | ({} if schema is None else {"content": {media_type: {"schema": schema}}})
        for status, (media_type, schema) in contents.items()
    }
    described: Schema = {
        "operationId": name,
        "tags": [name.partition("_")[0]],
        "summary": summary,
        "parameters": list(parameters),
        "responses": responses,
    }
    if body is not None:
        content = {"application/json": {"schema": body}}
        described["requestBody"] = {"required": True, "content": content}
    return described


def keyed(described: Schema, required: bool = False) -> Schema:
    """Add the idempotency key to an endpoint's description, and the header of a repeat."""
    described["parameters"].append(_KEY | {"required": required})
    for response in described["responses"].values():
        response["headers"] = response.get("headers", {}) | {REPLAYED_HEADER: _REPLAYED}
    return described


def describe_models(
    *models: type[BaseModel], package: str = "delivery"
) -> tuple[list[Schema], dict[str, Schema]]:
    """Return a reference to each model of a package, and the definitions that they refer to."""
    return copy.deepcopy(_models_described(models, package))


@lru_cache(maxsize=32)  # routes are built again for each app, and after each new operation
def _models_described(
    models: tuple[type[BaseModel], ...], package: str
) -> tuple[list[Schema], dict[str, Schema]]:
    prefix = f"duly.{package}."
    references, shared = models_json_schema(
        [(model, "validation") for model in models],
        ref_template=f"{REF}{prefix}{{model}}",
        schema_generator=LenientSchema,
    )
    definitions = {prefix + name: schema for name, schema in shared["$defs"].items()}
    return [references[model, "validation"] for model in models], definitions


def location(member: str, prefix: str, links: Iterable[str], *headers: str) -> Schema:
    """Describe an answer's `Location`, and link to the endpoints that take the ID in `member`."""
    required = {"required": True, "schema": {"type": "string"}}
    parameters = {"id": f"$response.body#/{member}"}
    return {
        "headers": dict.fromkeys(("Location", *headers), required),
        "links": {name: {"operationId": prefix + name, "parameters": parameters} for name in links},
    }


def path_parameter(name: str, **constraints: object) -> Schema:
    """Describe a parameter of the path, which is text."""
    return {
        "name": name,
        "in": "path",
        "required": True,
        "schema": with_member_names({"type": "string", **constraints}),
    }


def list_schema(name: str, item: Schema, **more: Schema) -> Schema:
    """Describe an object that holds a list under `name`."""
    properties = {name: {"type": "array", "items": item}, **more}
    return {"type": "object", "properties": properties, "required": list(properties)}


def query_parameters(model: type[BaseModel]) -> list[Schema]:
    """Describe a model of optional scalars as a query."""
    whole: Schema = {"$defs": {}} | model.model_json_schema(ref_template="{model}")
    members = {name: field.get("anyOf", [field])[0] for name, field in whole["properties"].items()}
    return [
        {"name": name, "in": "query", "schema": whole["$defs"].get(member.get("$ref"), member)}
        for name, member in members.items()
    ]
