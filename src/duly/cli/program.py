"""Puts the groups of commands together, and loads only the one that is asked for."""

import copy
import functools
import io
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from duly.cli.core.terminal import explained

# Each group under `duly.cli`, the words that it adds after `duly`, and their lines in `--help`.
GROUPS = {
    "deploy.serve:commands": {
        "serve": "Serve the app over HTTP, with a worker.",
        "worker": "Run deferred operations.",
    },
    "deploy.build:commands": {"build": "Write the app's manifest, and name what changed."},
    "operations.ask:commands": {
        "run": "Run an operation in this process, and print its outcome.",
        "defer": "Store an operation for a worker, and print its ID.",
    },
    "operations.find:commands": {
        "list": "List operations, newest first.",
        "inspect": "Show an operation and its timeline.",
    },
    "operations.failures:commands": {
        "failures": "Count the failures that need attention, by cause.",
        "dismiss": "Mark failures as needing no more attention.",
    },
    "operations.change:commands": {
        "signal": "Send a workflow a signal.",
        "cancel": "Cancel one operation or many.",
        "replay": "Run dead letters again as new operations.",
        "reschedule": "Move the due time of waiting operations.",
        "migrate": "Create the store, or bring its schema up to date.",
    },
    "operations.steer:commands": {
        "types": "List the types, with their depth, limits and pauses.",
        "pause": "Start nothing more of a type, a key or a queue.",
        "resume": "End a pause or a hold, and close an open breaker.",
        "limit": "Override a limit.",
    },
    "operations.schedules:commands": {"schedule": "See and steer schedules."},
    "delivery.messages:commands": {
        "send": "Store a message for a worker to deliver, now or later.",
        "publish": "Send an event to each destination that asked for its type.",
        "message": "Find and change messages.",
    },
    "delivery.destinations:commands": {"destination": "Save where messages go, under a name."},
    "seasons.season:commands": {"season": "Rank, seal, pay and correct a season."},
    "seasons.payouts:wallet_commands": {"wallet": "Show and spend rewards."},
    "deploy.cluster:commands": {"cluster": "Show the nodes and their partitions."},
    "deploy.doctor:commands": {"doctor": "Check the store and its settings."},
    "audit.journal:commands": {
        "journal": "Print the observed journal as JSON Lines.",
        "audit": "Print who read, held, purged or changed what.",
        "observer": "List observers, and replay the journal to one.",
    },
    "audit.retention:commands": {
        "purge": "Count or remove what is past its retention period.",
        "hold": "Keep an operation from being purged.",
    },
    "deploy.tokens:commands": {"token": "Give and take back access."},
    "deploy.keys:commands": {"key": "Make and rotate encryption keys."},
}
_HOMES = {word: group for group, words in GROUPS.items() for word in words}


@functools.cache
def load(group: str) -> Mapping[str, Any]:
    """Import one of `GROUPS`, and build its commands."""
    holder = typer.Typer()
    holder.add_typer(pkgutil.resolve_name(f"duly.cli.{group}"))
    return typer.main.get_group(holder).commands


class _OnDemand(Mapping[str, Any]):
    def __getitem__(self, word: str) -> Any:
        return load(_HOMES[word])[word]

    def __iter__(self) -> Iterator[str]:
        return iter(_HOMES)

    def __len__(self) -> int:
        return len(_HOMES)


class _Program(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _OnDemand()
        super().__init__(**settings)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """List the commands from the table, without importing them."""
        lines = {word: line for words in GROUPS.values() for word, line in words.items()}
        listing = copy.copy(self)
        listing.commands = {word: TyperCommand(word, help=line) for word, line in lines.items()}
        TyperGroup.format_help(listing, ctx, formatter)


program = typer.Typer(
    cls=_Program,
    help="Durable operations: run now or when due, survive crashes, and show what happened.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"duly {version('duly')}")
        raise typer.Exit


@program.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def _prepare(word: str) -> None:
    """Import a command and start the log."""
    from duly.engine.support.garbage import lasting

    with lasting():
        from pydantic import Field, TypeAdapter  # noqa: F401 - typer checks options with these

        from duly.cli.core.logs import start_logging

        load(_HOMES[word])
    start_logging()


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, in an ASCII locale
    with explained():
        if word := next((word for word in sys.argv[1:] if word in _HOMES), None):
            _prepare(word)
        program(prog_name="duly")
