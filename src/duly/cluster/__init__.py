"""Membership, the controller, and the partitions of the timers."""

from duly.cluster.report import ClusterStatus, NodeStatus
from duly.cluster.service import Cluster

__all__ = ["Cluster", "ClusterStatus", "NodeStatus"]
