"""Data in memory that is readable on every node: the replicator, and the registry on top of it."""

from duly.replication.quorum import ConsistencyTimeout
from duly.replication.registry import Registry
from duly.replication.replicator import ReplicationStatus, Replicator

__all__ = ["ConsistencyTimeout", "Registry", "ReplicationStatus", "Replicator"]
