"""`/metrics`: an operator's Prometheus reads this process's meters and the store's backlog."""

from starlette.responses import Response

from duly.model.errors import Forbidden
from duly.model.route import Route
from duly.web.endpoint import Call, Endpoint
from duly.web.openapi import describe


async def _scrape(call: Call) -> Response:
    from duly.audit import metrics  # a server that is never scraped does not load the client

    if call.caller.tenant is not None:
        raise Forbidden("metrics cover every tenant; use an operator's token that has no tenant")
    scrape = metrics.Scrape(call.app.meters.read(), await metrics.backlog(call.app))
    return Response(scrape.text(), media_type=metrics.MEDIA_TYPE)


_ABOUT = describe("metrics", "Metrics, in Prometheus's text format", {200: None})
_ABOUT["responses"]["200"]["content"] = {"text/plain": {"schema": {"type": "string"}}}
ENDPOINTS = [Endpoint(Route("GET", "/metrics"), _scrape, _ABOUT, role="operator")]
