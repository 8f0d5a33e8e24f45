"""What every command shares: `--app`, `--store` and `--json`, and closing the store at its end."""

import asyncio
import functools
import inspect
import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Annotated, Any, Protocol, TypeVar

import typer

from duly.cli.core.terminal import json_wanted
from duly.model.errors import Misuse

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_APP = "module:attribute or file.py:attribute. Default: DULY_APP."
AppArgument = Annotated[str | None, typer.Argument(metavar="APP", help=_APP, show_default=False)]
_AppOption = Annotated[str | None, typer.Option("--app", metavar="APP", help=_APP)]
_StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help="Default: the app's store, else DULY_STORE, else the project's duly.db.",
    ),
]
# The `--app` and `--store` of the command that is running.
_given: ContextVar[tuple[str | None, str | None]] = ContextVar("duly.command")


class Commands(typer.Typer):
    """A group whose every command also takes `--app` and `--store` for `load_app`, and `--json`."""

    def command(
        self, *names: Any, json: str | None = "Print JSON.", **settings: Any
    ) -> Callable[[F], F]:
        """Register the decorated function as a command. `json` is the help of that flag, if it has it."""
        flag = Annotated[bool | None, typer.Option("--json", help=json)]
        register = super().command(*names, **settings)

        def add(function: F) -> F:
            @functools.wraps(function)
            def run(
                spec: str | None, store: str | None, as_json: bool | None = None, **own: Any
            ) -> None:
                json_wanted.set(bool(as_json))
                _given.set((spec, store))
                function(**own)

            shared = ({"as_json": flag} if json else {}) | {
                "spec": _AppOption,
                "store": _StoreOption,
            }
            parameters = list(inspect.signature(function).parameters.values())
            parameters += (
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind
                )
                for name, kind in shared.items()
            )
            run.__annotations__ = function.__annotations__ | shared
            vars(run)["__signature__"] = inspect.Signature(parameters)
            register(run)
            return function

        return add


def named_app(argument: str | None = None) -> str | None:
    """Return the app that is named as APP, with `--app`, or else by `DULY_APP`."""
    option, _ = _given.get()
    if argument and option and argument != option:
        raise Misuse(f"two apps are named, {argument} and {option}; give APP or --app, not both")
    return argument or option or os.environ.get("DULY_APP")


def names_a_store() -> bool:
    """Whether the command says which store it means, by its URL or by its app."""
    return bool(named_app() or _given.get()[1] or os.environ.get("DULY_STORE"))


def store_option() -> str | None:
    """Return the command's `--store`, if it was given."""
    _, store = _given.get()
    if store == "":
        raise Misuse("--store is empty; give a URL, such as sqlite:///duly.db")
    return store


class _Closable(Protocol):
    async def close(self) -> None: ...


def complete(app: _Closable, work: Awaitable[T]) -> T:
    """Run a command's work, and close the app or runtime after it."""

    async def closing() -> T:
        try:
            return await work
        finally:
            await app.close()

    return asyncio.run(closing())
