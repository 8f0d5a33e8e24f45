"""The queues that Duly is compared with, each driven through its own public API."""
