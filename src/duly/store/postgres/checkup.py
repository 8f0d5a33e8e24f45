"""The checks that only a PostgreSQL store can make."""

import os
import re
from functools import partial
from importlib.metadata import version
from urllib.parse import parse_qsl, unquote, urlsplit

from duly.model.time import SECOND
from duly.store.checkup import CheckResult, Checkup, ServerPath, headroom, ok, problem, warning
from duly.store.postgres.store import PostgresStore
from duly.store.sql.script import load

_SQL = load("duly.store.postgres", "checkup.sql")
_LONGEST_TRANSACTION = 300 * SECOND


async def checkup(store: PostgresStore) -> Checkup:
    """Describe the server."""
    [(server, encrypted)] = await store.select(_SQL["server"])
    checks = {
        "durability": partial(_durability, store),
        "replication": partial(_replication, store),
        "rights": partial(_rights, store),
        "connections": partial(_connections, store),
        "transactions": partial(_transactions, store),
    }
    software = f"PostgreSQL {server}, asyncpg {version('asyncpg')}"
    return Checkup(software, _link(store, encrypted), None, checks)


def _link(store: PostgresStore, encrypted: bool) -> ServerPath:
    """`encrypted` is the server's word, which behind a pooler is about the pooler's link."""
    url = urlsplit(store.address.dsn)
    mode = dict(parse_qsl(url.query)).get("sslmode", "")
    places = url.netloc.rpartition("@")[2] or os.environ.get("PGHOST", "")
    hosts = (unquote(re.sub(r":\d+$", "", place)).strip("[]") for place in places.split(","))
    return ServerPath(
        tuple(host or "localhost" for host in hosts),
        mode.startswith(("require", "verify")) or (encrypted and not store.pooled),
        mode.startswith("verify"),
        "add sslmode=verify-full to the store URL",
    )


async def _durability(store: PostgresStore) -> CheckResult:
    if off := [name for (name,) in await store.select(_SQL["off"], ["fsync", "full_page_writes"])]:
        return problem(
            f"{off[0]} is off, so a failure of the machine can corrupt the database",
            f"set {' and '.join(f'{name} = on' for name in off)}, unless the storage beneath "
            "makes up for it",
        )
    return ok("every commit is synced")


async def _replication(store: PostgresStore) -> CheckResult:
    [(standby, named, local, connected, confirming)] = await store.select(_SQL["replication"])
    if standby:
        return problem("this server is a standby", "point the URL at the primary")
    if named and not local:
        if confirming:
            return ok("each commit waits for a standby")
        return problem(
            "commits wait for a standby, and none that is named is connected",
            "start it, or correct synchronous_standby_names",
        )
    if not connected:
        return warning(
            "no standby is connected, so losing the server's disk loses all since the last backup",
            "add a synchronous standby, unless the host replicates the storage",
        )
    return warning(
        "commits wait for no standby, so a failover can lose the last ones",
        "set synchronous_commit = on" if named else "name one in synchronous_standby_names",
    )


async def _rights(store: PostgresStore) -> CheckResult:
    if missing := await store.select(_SQL["missing rights"], store.schema):
        grants = (
            f"GRANT {rights} ON ALL {kind} IN SCHEMA {schema} TO {role}"
            for role, schema, kind, rights in missing
        )
        return problem("the role lacks rights that Duly needs", f"run `{'; '.join(grants)}`")
    return ok("the role has all that Duly needs")


async def _connections(store: PostgresStore) -> CheckResult:
    [row] = await store.select(_SQL["connections"])
    return headroom(*row)


async def _transactions(store: PostgresStore) -> CheckResult:
    now, transactions = await store.now(), await store.select(_SQL["oldest transaction"])
    for began, who, ending in transactions:
        if began is not None and now - began > _LONGEST_TRANSACTION:
            return problem(
                f"{who} has been in a transaction for {(now - began) // (60 * SECOND):,} minutes, "
                "which slows claims and can hold up the journal's readers",
                f"end it, at worst with `{ending}`",
            )
    if await store.select(_SQL["off"], ["autovacuum"]):
        return problem("autovacuum is off, so claims get ever slower", "set autovacuum = on")
    if any(began is None for began, *_ in transactions):
        return warning(
            "another role has a transaction open, and this role cannot see for how long",
            "grant this role pg_read_all_stats",
        )
    return ok("none has been open for long")
