"""A store's format: which releases may use it, and how a migration shows that it is alive.

A store has a version, and the oldest format that may still use it. A migration that only adds
leaves the second alone, so neighbouring releases share the store.
"""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from duly.model.errors import StoreError

log = logging.getLogger("duly.store")

FORMAT = 2
PROGRESS_SECONDS = 5


class Outdated(StoreError):
    """The store has moved on to a format that this Duly may not use."""

    code = "store.outdated"

    def __init__(self, where: str) -> None:
        super().__init__(
            f"{where} was migrated by a newer Duly, and no longer allows this one's format "
            f"{FORMAT}; upgrade Duly"
        )


def check_format(version: int, oldest: int, where: str, *, create: bool) -> None:
    """Refuse a store that bars this Duly, or that is older when it may not be migrated."""
    if oldest > FORMAT:
        raise Outdated(where)
    if version < FORMAT and not create:
        has = f"has format {version}, not {FORMAT}" if version else "holds no Duly store"
        raise StoreError(f"{where} {has}; check --store or DULY_STORE, or run `duly migrate`")


def versioned(sql: str) -> str:
    """Name this format's own functions and clock. That clock fails once the format is barred."""
    return re.sub(r"duly\.(?:clock\b|\w+(?=\())", rf"\g<0>_{FORMAT}", sql)


@dataclass(slots=True)
class MigrationProgress:
    """What a migration is doing."""

    doing: str = "waiting for another process that migrates or writes"


@contextlib.asynccontextmanager
async def migrating(where: str) -> AsyncIterator[MigrationProgress]:
    """Log the progress of a migration that takes long."""
    progress, began = MigrationProgress(), time.monotonic()

    async def report() -> None:
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            took = time.monotonic() - began
            log.warning(
                "migrating %s to format %d, for %d s: %s", where, FORMAT, took, progress.doing
            )

    reporter = asyncio.create_task(report())
    try:
        yield progress
    finally:
        reporter.cancel()
