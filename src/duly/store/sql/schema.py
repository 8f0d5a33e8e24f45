"""Migrates a SQL schema forward."""

from collections.abc import Iterable, Sequence

from duly.store.sql.script import Script, Statement


def upgrade(found: int, migrations: Sequence[Iterable[str]]) -> Script[None]:
    """Apply the migrations after version `found`. The caller holds the lock."""
    for version, statements in enumerate(migrations[found:], start=found + 1):
        for sql in statements:
            yield Statement(sql)
        yield Statement(f"UPDATE duly.meta SET version = {version}")
