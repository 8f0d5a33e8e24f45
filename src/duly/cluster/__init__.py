"""Membership, the controller, and the partitions of the timers."""
