"""Says which versions of a store this Duly may open."""

from duly.model.errors import StoreError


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
