"""`/api/v1/operations`: an operator finds, inspects, cancels and replays anyone's operations."""

from uuid import UUID

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import JSONResponse, Response

from duly.model.codec import violations
from duly.model.errors import InvalidValue
from duly.model.route import Route
from duly.model.states import State
from duly.web import owner
from duly.web.endpoint import Call, Endpoint
from duly.web.openapi import ID, describe, query_parameters, ref

_PATH = "/api/v1/operations"
MAX_PAGE = 1000


class _Search(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt filter must not widen the answer

    state: State | None = None
    type: str | None = Field(None, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:/-]{0,199}$")
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    correlation_id: UUID | None = None
    cursor: UUID | None = None
    limit: int = Field(100, ge=1, le=MAX_PAGE)


async def _search(call: Call) -> Response:
    query = call.request.query_params
    given = {key: query[key] if len(each := query.getlist(key)) == 1 else each for key in query}
    try:
        search = _Search.model_validate(given)
    except ValidationError as error:
        raise InvalidValue("the query", violations(error)) from None
    found = await call.app.search(
        **search.model_dump(exclude={"cursor", "limit"}),
        after=None if search.cursor is None else str(search.cursor),
        limit=search.limit + 1,
    )
    page = found[: search.limit]
    return JSONResponse(
        {
            "operations": [summary.to_dict() for summary in page],
            "next_cursor": page[-1].id if len(found) > len(page) else None,
        }
    )


async def _inspect(call: Call) -> Response:
    document = (await call.app.handle(call.parameters["id"]).inspect()).to_dict()
    del document["journal"]  # the canonical records are an auditor's to read
    return JSONResponse(document)


async def _cancel(call: Call) -> Response:
    return await owner.cancel(call, call.app.handle(call.parameters["id"]))


async def _replay(call: Call) -> Response:
    replay = await call.app.handle(call.parameters["id"]).replay()
    return JSONResponse(
        {"id": replay.id, "replayed": replay.replayed},
        200 if replay.replayed else 201,
        {"Location": call.link(f"{_PATH}/{replay.id}")},
    )


_FILTERS = query_parameters(_Search)
_REPLAYS = {200: ref("Replay"), 201: ref("Replay")}
ENDPOINTS = [
    Endpoint(Route(method, _PATH + path), answer, description, role="operator")
    for method, path, answer, description in (
        (
            "GET",
            "",
            _search,
            describe("search", "List operations", {200: ref("Page")}, [422, 503], _FILTERS),
        ),
        (
            "GET",
            "/{id}",
            _inspect,
            describe("inspect", "Show one, projected", {200: ref("Inspection")}, [404, 503], [ID]),
        ),
        (
            "POST",
            "/{id}/cancel",
            _cancel,
            describe("cancel_any", "Cancel one", {200: ref("Receipt")}, [404, 409, 503], [ID]),
        ),
        (
            "POST",
            "/{id}/replay",
            _replay,
            describe("replay", "Replay a dead letter, once", _REPLAYS, [404, 409, 503], [ID]),
        ),
    )
]
