"""Schema versions: migrate forward, and refuse what a newer Duly wrote."""

from collections.abc import Iterable, Sequence

from duly.model.errors import StoreError
from duly.store.sql.script import Script, Statement


def check_version(found: int, known: int, where: str, *, create: bool) -> None:
    """Refuse a schema that is newer than this Duly, or older when it may not be migrated."""
    if found > known:
        raise StoreError(
            f"{where} has schema version {found}, and this Duly knows versions up to {known}; "
            "upgrade Duly"
        )
    if found < known and not create:
        has = f"has schema version {found}, not {known}" if found else "holds no Duly store"
        raise StoreError(f"{where} {has}; check --store or DULY_STORE, or run `duly migrate`")


def upgrade(found: int, migrations: Sequence[Iterable[str]]) -> Script[None]:
    """Apply the migrations after version `found`. The caller holds the lock."""
    for version, statements in enumerate(migrations[found:], start=found + 1):
        for sql in statements:
            yield Statement(sql)
        yield Statement(f"UPDATE duly.meta SET version = {version}")
