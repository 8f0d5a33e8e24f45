"""The console's menu, in order."""

from duly.web.console import (
    cluster,
    dead_letters,
    destinations,
    holds,
    messages,
    operations,
    overview,
    seasons,
)

SECTIONS = [
    overview.SECTION,
    operations.SECTION,
    dead_letters.SECTION,
    holds.SECTION,
    messages.SECTION,
    destinations.SECTION,
    seasons.SECTION,
    cluster.SECTION,
]
