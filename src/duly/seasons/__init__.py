"""Ranking seasons that close fairly, pay each reward once, and can be corrected and proved."""

from duly.seasons.base import SeasonRefused
from duly.seasons.event import Event
from duly.seasons.http_provider import HttpProvider
from duly.seasons.importing import ImportReport
from duly.seasons.money import Adjustment
from duly.seasons.providers import Provider, ProviderRefused, ProviderUnavailable, Transfer
from duly.seasons.rules import Rules
from duly.seasons.service import Seasons
from duly.seasons.wallets import Overdraft

__all__ = [
    "Adjustment",
    "Event",
    "HttpProvider",
    "ImportReport",
    "Overdraft",
    "Provider",
    "ProviderRefused",
    "ProviderUnavailable",
    "Rules",
    "SeasonRefused",
    "Seasons",
    "Transfer",
]
