"""An app's settings, from its arguments or else the environment."""

import logging
import os
from pathlib import Path

from duly.model.errors import Misuse
from duly.model.time import Duration, to_seconds

log = logging.getLogger("duly")

DEFAULT_FILE = "duly.db"
LEASE = 10
MIN_LEASE = 0.1
MAX_LEASE = 3600


def default_store() -> str:
    """The store that nobody chose. Two processes in different directories would get two."""
    path = Path(DEFAULT_FILE).absolute()
    log.warning(
        "no store is set, so Duly uses %s; choose one with DULY_STORE or App(store=...)", path
    )
    return f"sqlite:///{path}"


def read_lease(given: Duration | None) -> float:
    """The lease in seconds: as given, else `DULY_LEASE`, else ten."""
    name = "lease"
    if given is None:
        name, text = "DULY_LEASE", os.environ.get("DULY_LEASE")
        try:
            given = float(text or LEASE)
        except ValueError:
            raise Misuse(f"DULY_LEASE must be seconds, such as 10, not {text!r}") from None
    seconds = to_seconds(given, name)
    if not MIN_LEASE <= seconds <= MAX_LEASE:
        raise Misuse(f"{name} must be from {MIN_LEASE} to {MAX_LEASE} seconds, not {seconds:g}")
    return seconds
