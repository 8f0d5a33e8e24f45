"""The checks that only a Redis store can make. Opening it has refused the worst settings already."""

from functools import partial
from importlib.metadata import version
from typing import Any

from redis import exceptions

from duly.store.checkup import CheckResult, Checkup, ServerPath, headroom, ok, problem, warning
from duly.store.redis.errors import DRIVER_ERRORS, explain
from duly.store.redis.runner import ScriptRunner
from duly.store.redis.safety import Facts, read_info
from duly.store.redis.store import RedisStore

_UNLESS_VOLATILE = "and remove volatile=true from the store URL"


async def checkup(store: RedisStore) -> Checkup:
    """Describe the server."""
    runner = store._runner
    try:
        facts = read_info(await runner.pool.send("INFO"))
    except DRIVER_ERRORS as error:
        raise explain(error, runner.address.label) from None
    checks = {
        "durability": partial(_durability, runner, facts),
        "replication": partial(_replication, runner, facts),
        "rights": partial(_rights, runner),
        "connections": partial(_connections, facts),
    }
    name = "valkey" if "valkey_version" in facts else "redis"
    software = f"{name.title()} {facts.get(f'{name}_version')}, redis-py {version('redis')}"
    most = int(facts.get("maxmemory", 0))
    room = max(most - int(facts.get("used_memory", 0)), 0) if most else None
    return Checkup(software, _link(runner), room, checks)


def _link(runner: ScriptRunner) -> ServerPath:
    address = runner.address
    hosts = [host for host, _ in address.sentinels.places] if address.sentinels else []
    return ServerPath(
        tuple(hosts or [address.options.get("path") or address.options["host"]]),
        address.tls,
        address.options.get("ssl_cert_reqs") != "none",
        "use rediss://, without ssl_cert_reqs=none",
    )


async def _ask(runner: ScriptRunner, *command: str | int) -> Any:
    """The reply, or `None` if the server refuses the command."""
    try:
        return await runner.pool.send(*command)
    except exceptions.ResponseError:
        return None
    except DRIVER_ERRORS as error:
        raise explain(error, runner.address.label) from None


async def _durability(runner: ScriptRunner, facts: Facts) -> CheckResult:
    if facts.get("aof_enabled") != "1":
        return problem(
            "there is no append-only file, so a crash loses all since the last snapshot",
            f"set appendonly yes, {_UNLESS_VOLATILE}",
        )
    match await _ask(runner, "CONFIG", "GET", "appendfsync"):
        case [_, b"always"]:
            return ok("every write is synced")
        case [_, b"everysec"]:
            return warning(
                "appendfsync is everysec, so a failure of the machine loses a second or two",
                "set appendfsync always",
            )
        case [_, b"no"]:
            return problem(
                "appendfsync is no, so a failure of the machine loses about 30 s",
                f"set appendfsync always, {_UNLESS_VOLATILE}",
            )
    return warning("the server hides appendfsync", "ask its host whether that is always")


async def _replication(runner: ScriptRunner, facts: Facts) -> CheckResult:
    if facts.get("role") != "master":
        return problem("this server is a replica", "point the URL at the primary")
    if not any("state=online" in text for text in facts.values()):
        return warning(
            "no replica is connected, so losing the server's disk loses all since the last backup",
            "add a replica, unless the host replicates the storage",
        )
    if runner.address.volatile:
        return warning(
            "writes wait for no replica, so a failover can lose the last ones",
            "remove volatile=true from the store URL",
        )
    return ok("each write waits for a replica")


async def _rights(runner: ScriptRunner) -> CheckResult:
    """Opening the store took scripts, keys and INFO. Nobody listens on this channel."""
    channel = f"{runner.address.prefix}:doctor"
    if await _ask(runner, "PUBLISH", channel, "") is None:
        return problem(
            "the user may not publish, so no worker is woken",
            f"allow it +publish +subscribe &{runner.address.prefix}:*",
        )
    if not runner.address.volatile and await _ask(runner, "WAIT", 0, 1) is None:
        return warning("WAIT is refused, so writes fail once there is a replica", "allow it +wait")
    return ok("the user may run scripts, and publish")


async def _connections(facts: Facts) -> CheckResult:
    used = int(facts.get("connected_clients", 0))
    if most := int(facts.get("maxclients", 0)):
        return headroom(used, most, "maxclients")
    return ok(f"{used:,} are in use, and the server names no limit")
