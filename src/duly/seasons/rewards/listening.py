"""`on_adjustment`: the store remembers it, so that an app without it makes no adjustment."""

from collections.abc import Sequence
from typing import Any

from duly.engine.operation import Operation
from duly.model.errors import Misuse
from duly.seasons.base import Opened, SeasonRefused, SeasonsBase, Who
from duly.seasons.rewards.ledger import SQL
from duly.seasons.rewards.money import Adjustment
from duly.store.sql.script import fetch


def check_listener(told: Operation[Adjustment, Any] | None) -> Operation[Adjustment, Any] | None:
    """Return an `on_adjustment` that can be deferred with an `Adjustment`."""
    if told is not None and (
        not isinstance(told, Operation)
        or told.handler.value_type is not Adjustment
        or told.ephemeral
    ):
        raise Misuse(
            "on_adjustment must be an operation that takes a duly.seasons.Adjustment "
            "and is not ephemeral"
        )
    return told


class Listening(SeasonsBase):
    """Marks each season that an app with a listener operates, by hand or through its chore."""

    _on_adjustment: Operation[Adjustment, Any] | None

    async def _open(self, name: str, caller: Who, role: str | Sequence[str]) -> Opened:
        opened, told = await super()._open(name, caller, role), self._on_adjustment
        if told is not None and role == "operator" and await _remembered(opened) != told.name:
            await opened.store.transact(fetch(SQL["set listener"], name, told.name))
        return opened

    async def _require_listener(self, opened: Opened) -> None:
        """Refuse to adjust rewards where the players would not be told."""
        if self._on_adjustment is None and (told := await _remembered(opened)):
            raise SeasonRefused(
                f"season {opened.season.name!r} tells players of adjustments through {told!r}; "
                "use the app that gives Seasons an on_adjustment, with --app or DULY_APP"
            )


async def _remembered(opened: Opened) -> str | None:
    rows = await opened.store.select(SQL["listener"], opened.season.name)
    return rows[0][0] if rows else None
