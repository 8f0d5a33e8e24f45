"""`Seasons`: every part, put together over one app."""

from collections.abc import Callable
from typing import Any

from duly.engine.app import App
from duly.seasons.base import SeasonsBase


class Seasons(
    SeasonsBase,
):
    """Ranking seasons on an app's SQLite or PostgreSQL store."""

    def __init__(
        self,
        app: App,
        *,
        validate: Callable[..., Any] | None = None,
        provider: Any = None,
        on_adjustment: Any = None,
    ) -> None:
        self.app = app
        self._validate = validate
        self._provider = provider
        self._on_adjustment = on_adjustment
