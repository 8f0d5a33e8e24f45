"""Ranking seasons that close fairly, pay each reward once, and can be corrected and proved."""

from duly.seasons.base import SeasonRefused
from duly.seasons.event import Event
from duly.seasons.importing import ImportReport
from duly.seasons.rules import Rules
from duly.seasons.service import Seasons

__all__ = [
    "Event",
    "ImportReport",
    "Rules",
    "SeasonRefused",
    "Seasons",
]
