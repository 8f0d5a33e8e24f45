"""Test your operations with no server: a throwaway store, a queue to drain, a clock to move."""

from duly.testing.sandbox import Sandbox

__all__ = ["Sandbox"]
