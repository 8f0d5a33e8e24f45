"""The HTTP API. It translates requests for the engine, and decides nothing."""

from duly.web.api import asgi

__all__ = ["asgi"]
