"""The nodes, the controller and the map of partitions."""

from typing import Any

from duly.cluster import Cluster
from duly.web.console.page import Page, Section
from duly.web.endpoint import Call


async def _show(call: Call) -> dict[str, Any]:
    status = await Cluster(call.app).status(caller=call.caller)
    return {"it": status, "nodes": {node.id: node for node in status.nodes}}


SECTION = Section("Cluster", [Page("/cluster", "cluster.html", _show)])
