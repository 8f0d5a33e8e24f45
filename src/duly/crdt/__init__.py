"""Data types that are changed on any node without coordination, and agree once they are merged."""

from duly.crdt.base import Crdt
from duly.crdt.counters import GCounter, PNCounter
from duly.crdt.ormap import ORMap
from duly.crdt.orset import ORSet
from duly.crdt.register import LWWRegister
from duly.crdt.wire import MalformedState, dumps, loads

__all__ = [
    "Crdt",
    "GCounter",
    "LWWRegister",
    "MalformedState",
    "ORMap",
    "ORSet",
    "PNCounter",
    "dumps",
    "loads",
]
