"""Runs a change to many operations, and tells how far it has come."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from duly.cli.core.command import complete
from duly.cli.core.terminal import report, say
from duly.engine.app import App, runtime_of
from duly.engine.commands.access import Access
from duly.engine.commands.bulk import Bulk
from duly.engine.commands.search import Filter
from duly.model.errors import Misuse, StoreError

T = TypeVar("T")
_TELL_SECONDS = 1


def check_choice(operation_id: str | None, wanted: Filter) -> None:
    """Refuse both an ID and filters, or neither."""
    if (operation_id is None) == (wanted == Filter()):
        raise Misuse("give either the ID of one operation, or filters such as --type TYPE")


def run_many(
    app: App,
    wanted: Filter,
    access: Access,
    confirm: bool,
    done: str,
    change: Callable[[Bulk], Awaitable[T]],
) -> tuple[int, T]:
    """Return the count, and what `change` returns. `done` is a word such as "cancelled"."""
    told_at = time.monotonic()

    def tell(count: int) -> None:
        nonlocal told_at
        if time.monotonic() - told_at >= _TELL_SECONDS:
            told_at = time.monotonic()
            say(f"{done if confirm else 'found'} so far: {count:,}")

    bulk = Bulk(runtime_of(app), wanted, access, confirm, tell)
    try:
        result = complete(app, change(bulk))
    except (KeyboardInterrupt, StoreError):
        if confirm:
            say(f"stopped with {bulk.count:,} {done}; run the same command again for the rest")
        raise
    return bulk.count, result


def report_count(count: int, confirm: bool, done: str, noun: str = "operation") -> None:
    """Print how many were changed, or would be."""
    verb = done if confirm else f"would be {done}"
    report({"count": count, "confirmed": confirm}, f"{count:,} {noun}{'s' * (count != 1)} {verb}")
    if not confirm:
        say("this was a dry run; add --confirm to do it")
