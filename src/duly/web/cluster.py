"""`/api/v1/cluster`: an operator sees the nodes, the controller and the partitions."""

from starlette.responses import JSONResponse, Response

from duly.cluster import Cluster, ClusterStatus
from duly.model.route import Route
from duly.web.endpoint import Call, Endpoint
from duly.web.openapi import describe, describe_models


async def _show(call: Call) -> Response:
    status = await Cluster(call.app).status(caller=call.caller)
    return JSONResponse(status.model_dump(mode="json"))


(_STATUS,), _DEFINITIONS = describe_models(ClusterStatus, package="cluster")
ENDPOINTS = [
    Endpoint(
        Route("GET", "/api/v1/cluster"),
        _show,
        describe("cluster", "Show the nodes and their partitions", {200: _STATUS}),
        role="operator",
        definitions=_DEFINITIONS,
    )
]
