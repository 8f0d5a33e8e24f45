"""The commands that mend: `signal`, `cancel`, `replay`, `reschedule` and `migrate`."""

import json
import os
from typing import Annotated

import typer

from duly.cli.core.command import Commands, complete
from duly.cli.core.files import read_json
from duly.cli.core.loading import load_app
from duly.cli.core.options import (
    CallerOption,
    KeyOption,
    SinceOption,
    UntilOption,
    read_duration,
    read_instant,
)
from duly.cli.core.terminal import json_wanted, report, say, show_json
from duly.cli.operations.filters import (
    ChainOption,
    QueueOption,
    StateOption,
    TagOption,
    TenantOption,
    TypeOption,
    read_filter,
)
from duly.cli.operations.many import check_choice, report_count, run_many
from duly.engine.app import runtime_of
from duly.engine.commands.access import Access
from duly.engine.commands.cancel import cancel as cancel_operation
from duly.engine.commands.reschedule import reschedule as reschedule_operation
from duly.engine.commands.search import Filter
from duly.engine.commands.signal import signal as send_signal
from duly.model.caller import as_caller
from duly.model.errors import Misuse, WrongState
from duly.model.ids import parse_id
from duly.model.states import State
from duly.model.time import due_time
from duly.store import schema_sql

commands = Commands()
_One = Annotated[
    str | None, typer.Argument(metavar="ID", help="The operation's ID. For many, give filters.")
]
_Confirm = Annotated[
    bool, typer.Option("--confirm", help="With filters: do it. Without this, it is a dry run.")
]


@commands.command()
def signal(
    operation_id: Annotated[str, typer.Argument(metavar="ID", help="The workflow's ID.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="A signal that it declares.")],
    value: Annotated[
        str, typer.Option("--value", metavar="JSON", help="Its value; @FILE, or - for stdin.")
    ] = "{}",
    key: KeyOption = None,
    caller: CallerOption = None,
) -> None:
    """Send a workflow a signal."""
    text = json.dumps(read_json(value, "--value"))
    app, access = load_app(), Access(as_caller(caller))
    sent = send_signal(runtime_of(app), operation_id, access, text, name=name, key=key, parse=True)
    new, operation_id = complete(app, sent), parse_id(operation_id)
    report(
        {"id": operation_id, "signal": name, "replayed": not new},
        f'the signal "{name}" {"is sent" if new else "was sent before"} to workflow {operation_id}',
    )


@commands.command()
def cancel(
    operation_id: _One = None,
    state: StateOption = None,
    name: TypeOption = None,
    tag: TagOption = None,
    queue: QueueOption = None,
    tenant: TenantOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    correlation: ChainOption = None,
    confirm: _Confirm = False,
    force: Annotated[
        bool, typer.Option("--force", help="End a workflow at once, without its undos.")
    ] = False,
    caller: CallerOption = None,
) -> None:
    """Cancel one operation or many: a waiting one never runs, and a running one is interrupted."""
    wanted = read_filter(state, name, tag, queue, tenant, since, until, correlation)
    check_choice(operation_id, wanted)
    app, access = load_app(), Access(as_caller(caller))
    if operation_id is None:
        count, _ = run_many(app, wanted, access, confirm, "cancelled", lambda it: it.cancel(force))
        report_count(count, confirm, "cancelled")
        return
    asked = cancel_operation(runtime_of(app), operation_id, access, force)
    operation_id, stored, now = complete(app, asked)
    if json_wanted.get():
        show_json({"id": operation_id, "state": now})
    if not stored:
        raise WrongState(f"operation {operation_id} is {now}; it is too late to cancel it", now)
    if not json_wanted.get():
        later = "" if now.terminal else ", and keeps its lease until its handler returns"
        later = ", and ends after its undos" if now is State.WAITING else later
        print(f"operation {operation_id} is cancelled{later}")


@commands.command()
def replay(
    operation_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="A dead letter, or a workflow that failed.")
    ] = None,
    state: StateOption = None,
    name: TypeOption = None,
    tag: TagOption = None,
    queue: QueueOption = None,
    tenant: TenantOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    correlation: ChainOption = None,
    confirm: _Confirm = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also those overtaken under their serial_by key.")
    ] = False,
    again: Annotated[
        bool, typer.Option("--again", help="Run anew one that ended in any way, as new work.")
    ] = False,
    caller: CallerOption = None,
) -> None:
    """Run dead letters again as new operations, and print the new IDs. --type alone needs no --confirm."""
    wanted = read_filter(state, name, tag, queue, tenant, since, until, correlation)
    if again and wanted != Filter():
        raise Misuse("--again takes the ID of one operation, and no --type or other filter")
    check_choice(operation_id, wanted)
    app = load_app()
    if operation_id is not None:
        handle = complete(app, app.handle(operation_id).replay(again=again, caller=caller))
        if handle.replayed:
            say("it was replayed before, as:")
        report({"id": handle.id, "replayed": handle.replayed}, handle.id)
        return
    confirm, access = confirm or wanted == Filter(type=name), Access(as_caller(caller))
    count, done = run_many(app, wanted, access, confirm, "replayed", lambda it: it.replay(force))
    if confirm:
        of_type = f' of "{name}"' if name else ""
        say(f"dead letters{of_type} replayed: {count:,}")
    for letter, later in done.left_out.items():
        what = later or "one that has been purged"
        say(f"left out {letter}: it could undo {what}, a later one with its serial_by key")
    if done.left_out:
        say("to replay those all the same, add --force")
    if not confirm:
        report_count(count, confirm, "replayed")
    elif json_wanted.get():
        show_json([{"id": each, "replayed": False} for each in done.made.values()])
    else:
        for each in done.made.values():
            print(each)


@commands.command()
def reschedule(
    operation_id: _One = None,
    now: Annotated[bool, typer.Option("--now", help="Make it due now.")] = False,
    delay: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Make it due after this, such as 30m.")
    ] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Make it due then.")] = None,
    state: StateOption = None,
    name: TypeOption = None,
    tag: TagOption = None,
    queue: QueueOption = None,
    tenant: TenantOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    correlation: ChainOption = None,
    confirm: _Confirm = False,
    caller: CallerOption = None,
) -> None:
    """Move the due time of one waiting operation, or of many."""
    wanted = read_filter(state, name, tag, queue, tenant, since, until, correlation)
    check_choice(operation_id, wanted)
    if now + (delay is not None) + (at is not None) != 1:
        raise Misuse("give one of --now, --delay DURATION and --at TIME")
    due = due_time(
        None if delay is None else read_duration(delay, "--delay"),
        None if at is None else read_instant(at, "--at"),
        ("--delay", "--at"),
    )
    app, access = load_app(), Access(as_caller(caller))
    if operation_id is None:
        done = "rescheduled"
        count, _ = run_many(app, wanted, access, confirm, done, lambda it: it.reschedule(*due))
        report_count(count, confirm, done)
        return
    complete(app, reschedule_operation(runtime_of(app), operation_id, access, *due))
    operation_id = parse_id(operation_id)
    report({"id": operation_id}, f"operation {operation_id} is rescheduled")


@commands.command(json=None)
def migrate(
    sql: Annotated[
        bool, typer.Option("--sql", help="Print PostgreSQL's statements for a DBA; run nothing.")
    ] = False,
    found: Annotated[
        int, typer.Option("--from", metavar="VERSION", help="With --sql: upgrade this version.")
    ] = 0,
) -> None:
    """Create the store, or bring its schema up to date."""
    app = load_app(create_store=True)
    if sql:
        print(schema_sql(app.store or os.environ.get("DULY_STORE") or "postgresql://", found))
        return
    complete(app, runtime_of(app).session())
    print("the store is up to date")
