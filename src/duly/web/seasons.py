"""`/api/v1/seasons` and `/api/v1/wallets`: each route is one method of `Seasons`."""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any, NamedTuple, get_type_hints

from pydantic import BaseModel
from starlette.responses import JSONResponse, Response

from duly.model.errors import Misuse
from duly.model.route import Route
from duly.seasons import Rules, Seasons
from duly.seasons.base import OVERSEERS, READERS, Who
from duly.seasons.catalog import SeasonSummary
from duly.seasons.ranking.standings import Standings
from duly.seasons.rewards.money import Spent
from duly.web import keys
from duly.web import season_shapes as shapes
from duly.web.binding import read_model
from duly.web.endpoint import Call, Endpoint
from duly.web.openapi import describe, describe_models, keyed, query_parameters
from duly.web.queries import Listing
from duly.web.schemas import Schema

MAX_BODY = 32 * 1024 * 1024  # of a batch of events, with all the evidence that it may have
MAX_RULING_BODY = 4 * 1024 * 1024  # 10,000 of the longest IDs
_OPERATOR = ("operator",)


class _Action(NamedTuple):
    """`method` takes the path's parameters and the fields of `given`, which is a query or a body."""

    route: str
    method: Callable[..., Awaitable[BaseModel]]
    given: type[BaseModel] | None
    roles: tuple[str, ...]
    summary: str


async def _list(seasons: Seasons, after: int, limit: int, caller: Who) -> shapes.SeasonPage:
    found, end = await seasons.list(caller=caller), after + limit
    return shapes.SeasonPage(seasons=found[after:end], next=str(end) if end < len(found) else None)


async def _create(seasons: Seasons, season: str, caller: Who, **rules: Any) -> SeasonSummary:
    return await seasons.create(season, Rules(**rules), caller=caller)


async def _add_rules(seasons: Seasons, season: str, caller: Who, **rules: Any) -> SeasonSummary:
    return await seasons.add_rules(season, Rules(**rules), caller=caller)


async def _standings(seasons: Seasons, season: str, limit: int, **more: Any) -> Standings:
    return await seasons.standings(season, top=limit, **more)


async def _held(
    seasons: Seasons, season: str, after: int, limit: int, caller: Who
) -> shapes.HeldPage:
    found = await seasons.held(season, after=after, limit=limit + 1, caller=caller)
    cursor = str(found[limit - 1].number) if len(found) > limit else None
    return shapes.HeldPage(events=found[:limit], next=cursor)


async def _admit(seasons: Seasons, **given: Any) -> shapes.Admitted:
    return shapes.Admitted(rulings=await seasons.admit(**given))


async def _spend(seasons: Seasons, key: str | None, **given: Any) -> Spent:
    if key is None:
        raise Misuse(f"send the header {keys.HEADER}, so that a repeat does not spend again")
    return await seasons.spend(key=key, **given)


_OF_A_SEASON = [
    _Action("PUT /", _create, Rules, _OPERATOR, "Create a season"),
    _Action("GET /", Seasons.describe, None, OVERSEERS, "Show a season"),
    _Action("POST /rules", _add_rules, Rules, _OPERATOR, "Add a version of the rules"),
    _Action("POST /events", Seasons.submit, shapes.Events, ("scorer",), "Submit scores"),
    _Action(
        "POST /watermarks",
        Seasons.watermark,
        shapes.Mark,
        ("scorer", "operator"),
        "Say how far a shard is",
    ),
    _Action("GET /standings", _standings, shapes.Around, READERS, "List the standings"),
    _Action("GET /standings/{account}", Seasons.rank, None, READERS, "Show one rank"),
    _Action("GET /held", _held, shapes.Numbered, OVERSEERS, "List held events"),
    _Action("POST /admit", _admit, shapes.Admit, _OPERATOR, "Admit held events"),
    _Action("POST /flag", Seasons.flag, shapes.Flagging, _OPERATOR, "Flag an account"),
    _Action("POST /void", Seasons.void, shapes.Void, _OPERATOR, "Void an event"),
    _Action("POST /seal", Seasons.seal, shapes.Seal, _OPERATOR, "Seal the standings"),
    _Action("POST /verify", Seasons.verify, shapes.Verify, OVERSEERS, "Verify a cutoff"),
    _Action("POST /pay", Seasons.pay, shapes.Pay, _OPERATOR, "Pay the rewards"),
    _Action("POST /correct", Seasons.correct, shapes.Correct, _OPERATOR, "Correct it"),
    _Action("GET /review", Seasons.awaiting, shapes.Paged, OVERSEERS, "List what waits"),
    _Action("POST /approve", Seasons.approve, shapes.Approve, _OPERATOR, "Approve"),
    _Action("POST /resolve", Seasons.resolve, shapes.Resolve, _OPERATOR, "End a review"),
    _Action("POST /reconcile", Seasons.reconcile, shapes.Reconcile, OVERSEERS, "Reconcile"),
    _Action("GET /explain/{account}", Seasons.explain, None, OVERSEERS, "Explain a rank"),
]
_ACTIONS = [
    _Action("GET /seasons", _list, shapes.Numbered, (*OVERSEERS, "scorer"), "List seasons"),
    *(
        it._replace(route=it.route.replace(" ", " /seasons/{season}").rstrip("/"))
        for it in _OF_A_SEASON
    ),
    _Action(
        "GET /wallets/{account}",
        Seasons.wallet,
        shapes.Paged,
        ("client", *OVERSEERS),
        "Show a wallet",
    ),
    _Action("POST /wallets/{account}/spend", _spend, shapes.Spend, _OPERATOR, "Spend from it"),
]


async def _answer(seasons: Seasons, action: _Action, call: Call) -> Response:
    arguments: dict[str, Any] = {}
    if action.given and issubclass(action.given, Listing):
        arguments = dict(action.given.of(call.request))
        arguments["after"] = arguments.pop("cursor")
    elif action.given:
        limit = MAX_BODY if action.given is shapes.Events else MAX_RULING_BODY
        arguments = dict(await read_model(call.request, action.given, limit))
    if action.method is _spend:
        arguments["key"] = call.key
    result = await action.method(seasons, **call.parameters, **arguments, caller=call.caller)
    response = JSONResponse(_with_cursor(result.model_dump(mode="json")))
    return keys.marked(response, isinstance(result, Spent) and result.replayed)


def _with_cursor(fields: dict[str, Any]) -> dict[str, Any]:
    """Name a page's cursor as the rest of the API does."""
    return {"next_cursor" if name == "next" else name: it for name, it in fields.items()}


@cache
def _described() -> tuple[list[tuple[_Action, Route, Schema]], dict[str, Schema]]:
    results = [get_type_hints(action.method)["return"] for action in _ACTIONS]
    bodies = [a.given for a in _ACTIONS if a.given and not issubclass(a.given, Listing)]
    models = list(dict.fromkeys([*results, *bodies]))
    references, definitions = describe_models(*models, package="seasons")
    schemas = dict(zip(models, references, strict=True))
    for definition in definitions.values():
        if "next" in definition.get("properties", ()):
            definition["properties"] = _with_cursor(definition["properties"])
            definition["required"] = list(_with_cursor(dict.fromkeys(definition["required"])))
    described = []
    for action, result in zip(_ACTIONS, results, strict=True):
        method, path = action.route.split()
        route = Route(method, f"/api/v1{path}")
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.parameters
        ]
        if action.given and issubclass(action.given, Listing):
            parameters += query_parameters(action.given)
        name = f"season_{action.method.__name__.lstrip('_')}"
        answers, problems = {200: schemas[result]}, [404, 409, 413, 422]
        about = describe(
            name, action.summary, answers, problems, parameters, schemas.get(action.given)
        )
        if action.method is _spend:
            keyed(about)["parameters"][-1] = about["parameters"][-1] | {"required": True}
        described.append((action, route, about))
    return described, definitions


def endpoints(seasons: Seasons) -> list[Endpoint]:
    """Return the endpoints. `Seasons` checks each caller too, and knows whose a wallet is."""
    described, definitions = _described()
    return [
        Endpoint(
            route,
            partial(_answer, seasons, action),
            description,
            role=action.roles,
            identified=True,
            slashes="account",
            definitions=definitions,
        )
        for action, route, description in described
    ]
