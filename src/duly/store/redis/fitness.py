"""Judges from INFO whether a server can be trusted with a store. Hosted Redis often hides CONFIG."""

import logging
from functools import cache

from duly.model.errors import StoreError, StoreUnavailable

log = logging.getLogger("duly.store")

_OLDEST = 7


def check_server(info: str, label: str) -> None:
    """Refuse a server that cannot run Duly or may drop its keys, and warn of one that may forget."""
    facts = dict(line.partition(":")[::2] for line in info.splitlines())
    version, policy = facts.get("redis_version", "0"), facts.get("maxmemory_policy", "")
    if int(version.partition(".")[0]) < _OLDEST:
        raise StoreError(f"{label} runs Redis {version}; upgrade it to {_OLDEST}.0 or newer")
    if facts.get("cluster_enabled") == "1" or facts.get("redis_mode") == "sentinel":
        raise StoreError(
            f"{label} is a node of Redis Cluster (cluster-enabled yes) or a Sentinel; "
            "point the URL at a single Redis primary"
        )
    # No key of Duly's has an expiry, so the volatile policies leave them alone.
    if policy.startswith("allkeys"):
        raise StoreUnavailable(
            f"{label} has maxmemory-policy {policy}, which deletes operations when memory is "
            "short; set maxmemory-policy noeviction"
        )
    if facts.get("loading") == "1":  # until it has loaded, INFO denies having an append-only file
        raise StoreUnavailable(f"{label} is unavailable: wait until it has loaded its data")
    if facts.get("aof_enabled") != "1":
        _warn_of_forgetting(label)


@cache
def _warn_of_forgetting(label: str) -> None:
    log.warning(
        "%s has no append-only file, so when Redis restarts it LOSES every operation accepted "
        "since its last snapshot; set appendonly yes, and appendfsync always to lose none",
        label,
    )
