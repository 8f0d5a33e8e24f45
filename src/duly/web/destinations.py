"""`/api/v1/destinations`: an operator keeps the named sinks that every tenant's clients use."""

from functools import partial
from typing import Any

from pydantic import RootModel
from starlette.responses import JSONResponse, Response

from duly.delivery import Delivery
from duly.delivery.destinations import Destination, UnknownDestination
from duly.model.route import Route
from duly.web.binding import read_model
from duly.web.endpoint import Call, Endpoint
from duly.web.openapi import any_sink, describe, describe_models

_PATH = "/api/v1/destinations"
_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
_Settings = RootModel[dict[str, Any]]


async def _list(delivery: Delivery, call: Call) -> Response:
    found = await delivery.destinations.list(caller=call.caller)
    return JSONResponse({"destinations": [each.model_dump(mode="json") for each in found]})


async def _show(delivery: Delivery, call: Call) -> Response:
    for destination in await delivery.destinations.list(caller=call.caller):
        if destination.name == call.parameters["name"]:
            return JSONResponse(destination.model_dump(mode="json"))
    raise UnknownDestination


async def _put(delivery: Delivery, call: Call) -> Response:
    sink = (await read_model(call.request, _Settings)).root
    saved = await delivery.destinations.put(call.parameters["name"], sink, caller=call.caller)
    return JSONResponse(saved.model_dump(mode="json"))


async def _delete(delivery: Delivery, call: Call) -> Response:
    await delivery.destinations.delete(call.parameters["name"], caller=call.caller)
    return Response(status_code=204)


def endpoints(delivery: Delivery) -> list[Endpoint]:
    """Return the four endpoints."""
    (one, *sinks), definitions = describe_models(Destination, *delivery.sinks.values())
    every = {
        "type": "object",
        "properties": {"destinations": {"type": "array", "items": one}},
        "required": ["destinations"],
    }
    listing = describe("destination_list", "List destinations", {200: every})
    show = describe("destination_show", "Show one, without secrets", {200: one}, [404], [_NAME])
    put = describe(
        "destination_put",
        "Add or replace one",
        {200: one},
        [404, 413, 422],
        [_NAME],
        any_sink(sinks),
    )
    delete = describe("destination_delete", "Delete one", {204: None}, [404, 422], [_NAME])
    return [
        Endpoint(
            Route(method, _PATH + path),
            partial(answer, delivery),
            description,
            role="operator",
            definitions=definitions,
        )
        for method, path, answer, description in (
            ("GET", "", _list, listing),
            ("GET", "/{name}", _show, show),
            ("PUT", "/{name}", _put, put),
            ("DELETE", "/{name}", _delete, delete),
        )
    ]
