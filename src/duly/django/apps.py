"""Finds the project's tasks, and has `migrate` and the test runner look after the store."""

import functools
from collections.abc import Callable
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules

from duly.django.options import apply_settings, check_environment
from duly.django.project import app, close_store, project
from duly.django.stand_in import StandInLink, stand_in
from duly.engine.app import runtime_of
from duly.engine.support.sync import run_sync
from duly.store.drivers import BlockingRunner, Link, recognise
from duly.store.drivers.django import DjangoLink


class DulyConfig(AppConfig):
    """What `"duly.django"` in `INSTALLED_APPS` loads."""

    name = "duly.django"
    label = "duly"
    verbose_name = "Duly"

    def ready(self) -> None:
        """Import `jobs` and `tasks` from every installed app."""
        stand_in.remember()
        recognise.django_link = _link
        # Before the project's migrations, since one of them may defer.
        pre_migrate.connect(_migrate, self)
        post_migrate.connect(_after_flush, self)
        checks.register(check_environment, "duly")
        apply_settings()
        _load_task_backends()
        autodiscover_modules("jobs", "tasks")


def _load_task_backends() -> None:
    """A worker must serve a backend that no task is defined for, since `using()` may name it."""
    for alias, given in getattr(settings, "TASKS", {}).items():
        if given.get("BACKEND") == "duly.django.Backend":
            from duly.django.backend.api import task_backends

            task_backends[alias]


def _link(connection: Any, call: BlockingRunner) -> Link:
    url = project.apart() if connection.alias == DEFAULT_DB_ALIAS else None
    return StandInLink(connection, call, url) if url else DjangoLink(connection, call)


def _migrate(using: str, **_: object) -> None:
    if using != DEFAULT_DB_ALIAS or stand_in.url():
        return
    run_sync(runtime_of(app).store())
    close_store()
    creation = connections[using].creation
    # PostgreSQL neither copies nor drops a database that is in use, and no signal comes first.
    for method in ("clone_test_db", "destroy_test_db"):
        if method not in vars(creation):
            setattr(creation, method, _after_closing(getattr(creation, method)))


def _after_closing(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def closing(*arguments: Any, **options: Any) -> None:
        close_store()
        connections[DEFAULT_DB_ALIAS].close()  # which folds SQLite's log into the file
        method(*arguments, **options)

    return closing


def _after_flush(using: str, plan: object = None, **_: object) -> None:
    """Empty the test's store when a `TransactionTestCase` empties the database."""
    if using != DEFAULT_DB_ALIAS or plan is not None or not stand_in.testing:
        return
    if stand_in.url():
        stand_in.empty()
    elif runtime_of(app).is_open and not project.apart():
        close_store()
        _drop_store(connections[using])
        _migrate(using)


def _drop_store(connection: Any) -> None:
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            schema = connection.ops.quote_name(project.schema or "duly")
            cursor.execute(f"DROP SCHEMA {schema} CASCADE")
            return
        cursor.execute(
            "SELECT type, name FROM sqlite_master "
            "WHERE type IN ('table', 'view') AND name GLOB 'duly_*'"
        )
        models = set(connection.introspection.django_table_names())
        with connection.constraint_checks_disabled():
            for kind, name in cursor.fetchall():
                if name not in models:
                    cursor.execute(f"DROP {kind} {name}")
