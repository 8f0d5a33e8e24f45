"""Runs a store's scripts over a user's own connection. No driver or ORM is imported until it is met."""

from duly.store.drivers.host import Elsewhere, Host, require_sql
from duly.store.drivers.link import BlockingRunner, Link
from duly.store.drivers.recognise import host_for, link_to

__all__ = ["BlockingRunner", "Elsewhere", "Host", "Link", "host_for", "link_to", "require_sql"]
