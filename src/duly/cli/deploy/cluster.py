"""`duly cluster`: the nodes, the controller and the partitions."""

import typer

from duly.cli.core.command import Commands, complete
from duly.cli.core.loading import load_app
from duly.cli.core.options import spell
from duly.cli.core.terminal import json_wanted, say, show_json, show_table
from duly.cluster import Cluster, ClusterStatus
from duly.process.exit_codes import REFUSED

commands = Commands()


@commands.command()
def cluster() -> None:
    """Show the nodes, their partitions, and who has departed. Exits with 1 if degraded."""
    app = load_app()
    status = complete(app, Cluster(app).status())
    if json_wanted.get():
        show_json(status.model_dump(mode="json"))
    elif status.nodes:
        _show(status)
    elif not status.degraded:
        say(f"no node is registered in {status.coordinator}; set DULY_ETCD as the nodes have it")
    if status.departures and not json_wanted.get():
        _show_departures(status)
    if status.recently_lost:
        say(f"nodes lost in the last hour: {status.recently_lost}; their logs may say why")
    if status.degraded:
        say(f"degraded, and nodes go on without partitions: {status.degraded}")
        raise typer.Exit(REFUSED)


def _show(status: ClusterStatus) -> None:
    print(f"epoch {status.epoch}, coordinated through {status.coordinator}\n")
    head = ("worker", "node", "role", "address", "queues", "primary", "standby", "wheel")
    rows = [
        (
            node.worker_id,
            node.name,
            "controller" if node.id == status.controller else "member",
            node.address or "-",
            ",".join(node.queues) or "-",
            node.primaries,
            node.standbys,
            node.wheel,
        )
        for node in status.nodes
    ]
    show_table([[title.upper() for title in head], *rows])


def _show_departures(status: ClusterStatus) -> None:
    rows = [
        (it.name, it.how, spell(it.last_seen_at), it.address or "-", ",".join(it.queues) or "-")
        for it in status.departures
    ]
    if status.nodes:
        print()
    show_table([("DEPARTED", "HOW", "LAST SEEN", "ADDRESS", "QUEUES"), *rows])
