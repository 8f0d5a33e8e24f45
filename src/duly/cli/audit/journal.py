"""The commands about the record: `journal`, `observer` and `audit`."""

import asyncio
import json
import os
import select
import sys
from collections.abc import Awaitable
from dataclasses import asdict
from typing import Annotated

import typer

from duly.audit.journal import Journal, ObserverStatus
from duly.cli.core.command import Commands, complete
from duly.cli.core.loading import load_app
from duly.cli.core.options import CallerOption, spell
from duly.cli.core.terminal import json_wanted, one_line, say, show_json
from duly.engine.app import App
from duly.model.errors import Misuse
from duly.store.audit_log import AuditEntry

commands = Commands()
observer = Commands(help="List observers, and replay the journal to one.", no_args_is_help=True)
commands.add_typer(observer, name="observer")

AfterOption = Annotated[
    str | None, typer.Option(metavar="CURSOR", help="Start after the record with this cursor.")
]


@commands.command(json="It is always JSON Lines.")
def journal(
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on with new records, until Ctrl-C.")
    ] = False,
    after: AfterOption = None,
) -> None:
    """Print the observed journal as JSON Lines, without sensitive data."""
    app = load_app()

    async def work() -> None:
        async for batch in Journal(app).batches(after, follow=follow):
            if not batch and _nobody_reads():
                return
            await _print("".join(record.to_line() for record in batch))

    _stream(app, work())


@commands.command(json="Print JSON Lines.")
def audit(
    operation_id: Annotated[
        str | None, typer.Option("--operation", metavar="ID", help="Only about this operation.")
    ] = None,
    after: Annotated[
        str | None, typer.Option(metavar="ID", help="Start after the entry with this ID.")
    ] = None,
) -> None:
    """Print the audit log, oldest first: who read, held, purged or changed what."""
    app = load_app()

    async def work() -> None:
        last = after
        while page := await Journal(app).audit_log(last, operation_id=operation_id):
            lines = (json.dumps(it.to_dict()) if json_wanted.get() else _entry(it) for it in page)
            await _print("".join(f"{line}\n" for line in lines))
            last = page[-1].id
        if last == after and not json_wanted.get():
            say("no audit entries match")

    _stream(app, work())


@observer.command("list")
def list_observers() -> None:
    """Show how far each observer has got."""
    app = load_app()
    found = complete(app, Journal(app).observers())
    if json_wanted.get():
        show_json([asdict(status) for status in found])
    elif found:
        width = max(len(status.name) for status in found)
        for it in found:
            gap = f"; missed records purged by {it.overtaken_at}" if it.overtaken_at else ""
            print(one_line(f"{it.name:{width}}  {it.cursor or '-'}  {_condition(it)}{gap}"))
    else:
        say("no observers; declare one with duly.audit.Journal(app).observe(name, target)")


@observer.command("replay", json=None)
def replay_observer(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The observer's name.")],
    after: AfterOption = None,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Start with the first record.")
    ] = False,
    caller: CallerOption = None,
) -> None:
    """Move an observer's cursor, back or forward. A worker then delivers from there."""
    if from_start == (after is not None):
        raise Misuse("give either --after CURSOR or --from-start")
    app = load_app()
    complete(app, Journal(app).replay(name, after, caller=caller))
    print(f'observer "{name}" goes on {"from the start" if from_start else f"after {after}"}')


def _condition(it: ObserverStatus) -> str:
    if it.failures:
        return f"failing ({it.failures} in a row): {it.error}"
    return f"{'behind' if it.behind else 'up to date'}, {'running' if it.running else 'no worker'}"


def _entry(it: AuditEntry) -> str:
    cells = (it.id, it.at and spell(it.at), it.action, it.actor, it.operation_id or "-")
    return one_line("  ".join(map(str, (*cells, json.dumps(it.data, ensure_ascii=False)))))


async def _print(text: str) -> None:
    print(text, end="", flush=True)
    await asyncio.sleep(0)  # Ctrl-C takes effect here, between whole lines


def _nobody_reads() -> bool:
    watch = select.poll()
    watch.register(sys.stdout, select.POLLERR)
    return bool(watch.poll(0))


def _stream(app: App, work: Awaitable[None]) -> None:
    """A reader that has had enough, such as `head`, is no error."""
    try:
        complete(app, work)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
