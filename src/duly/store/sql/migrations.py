"""Migrates the store's own tables, and those that a feature makes on first use."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from duly.store.formats import MigrationProgress
from duly.store.sql.base import SqlStore
from duly.store.sql.script import Rows, Script, Statement, load

# For each named set of tables, the SQL of its migrations, in order.
Migrations: TypeAlias = Mapping[str, Sequence[str]]

_CREATE = "CREATE TABLE IF NOT EXISTS duly.features (name text PRIMARY KEY, version int NOT NULL)"
_VERSIONS = "SELECT name, version FROM duly.features"
_RECORD = """
INSERT INTO duly.features (name, version) VALUES ($1, $2)
ON CONFLICT (name) DO UPDATE SET version = excluded.version
"""


async def prepare(store: SqlStore, migrations: Migrations, *, create: bool) -> bool:
    """Bring a feature's tables up to date, and say whether it has them.

    Without `create`, a store that has never had the feature is left as it is. Newer tables are
    used as they are, since a release that does more than add to them bars the format before it.
    """
    rows = await store.select(_VERSIONS) if await store.has_table("features") else ()
    found = _versions(rows, migrations)
    if not create and not any(found.values()):
        return False
    if any(found[name] < len(steps) for name, steps in migrations.items()):
        await store.transact(_upgrading(store, migrations))
    return True


def _versions(rows: Rows, migrations: Migrations) -> dict[str, int]:
    stored = {row[0]: row[1] for row in rows}
    return {name: stored.get(name, 0) for name in migrations}


def _upgrading(store: SqlStore, migrations: Migrations) -> Script[None]:
    yield Statement("SELECT version FROM duly.meta FOR UPDATE")
    yield Statement(_CREATE)
    found = _versions((yield Statement(_VERSIONS)), migrations)  # someone may have been first
    for name, steps in migrations.items():
        for step in steps[found[name] :]:
            for sql in step.split(";\n"):
                yield store.defining(sql)
        yield Statement(_RECORD, (name, max(len(steps), found[name])))


def load_migrations(package: str) -> list[list[str]]:
    """Read the statements of each migration in a package's `schema.sql`."""
    statement = re.compile(r"(?:\$\$.*?\$\$|.)+?;(?=\n|$)", re.DOTALL)
    texts = load(package, "schema.sql").values()
    return [[sql.strip() for sql in statement.findall(text)] for text in texts]


def reading_meta(exists: bool) -> Script[tuple[int, int, bytes]]:
    """Return a store's format, the oldest that may use it, and its hash key."""
    if not exists:
        return 0, 0, b""
    [(version, key)] = yield Statement("SELECT version, hash_key FROM duly.meta")
    [(oldest,)] = (yield Statement("SELECT oldest FROM duly.meta")) if version > 1 else [(1,)]
    return version, oldest, bytes.fromhex(key)


def upgrade(found: int, migrations: Sequence[Sequence[str]]) -> list[str]:
    """Return the statements of the migrations after version `found`, for one transaction."""
    steps: list[str] = []
    for version, statements in enumerate(migrations[found:], start=found + 1):
        steps += [*statements, f"UPDATE duly.meta SET version = {version}"]
    return steps


def stepping(statements: Sequence[str], progress: MigrationProgress) -> Iterator[str]:
    """Yield statements, and keep `progress` at the one under way."""
    for number, sql in enumerate(statements, start=1):
        start = next(line for line in sql.splitlines() if line and not line.startswith("--"))
        progress.doing = f"step {number} of {len(statements)}, {start}"
        yield sql
