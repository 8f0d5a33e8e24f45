"""The commands that steer workers: `types`, `pause`, `resume` and `limit`."""

from typing import Annotated

import typer
from pydantic_core import to_jsonable_python

from duly.cli.core.command import Commands, complete
from duly.cli.core.loading import load_app
from duly.cli.core.options import CallerOption, read_duration, read_instant, spell
from duly.cli.core.terminal import json_wanted, one_line, report, report_rows, say, show_table
from duly.engine.app import runtime_of
from duly.engine.commands import steer
from duly.engine.commands.survey import TypeStatus, survey
from duly.engine.commands.targets import Target
from duly.model.caller import LOCAL, as_operator
from duly.model.errors import Misuse, misnamed
from duly.model.obstacles import Obstacle

commands = Commands()

_Type = Annotated[str | None, typer.Option("--type", metavar="TYPE", help="An operation type.")]
_Queue = Annotated[str | None, typer.Option("--queue", metavar="QUEUE", help="A whole queue.")]
_Key = Annotated[
    str | None, typer.Option("--key", metavar="KEY", help="Only this key of the type.")
]
_Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="Why, for the audit log.")]
_STATES = {"pause": "paused", "breaker": "breaker open", "hold": "held", "limit": "at its limit"}


@commands.command()
def types(
    name: Annotated[
        str | None, typer.Argument(metavar="TYPE", help="Only this type, with its busiest keys.")
    ] = None,
) -> None:
    """List the types, with their depth, limits and pauses."""
    app = load_app()
    rows = complete(app, survey(runtime_of(app), LOCAL))
    if name is not None:
        if name not in (names := [row.type for row in rows]):
            raise misnamed("type", name, names, "the types are")
        rows = [row for row in rows if row.type == name]
    head = "TYPE", "QUEUE", "QUEUED", "DUE", "PAUSED", "RUNNING", "OLDEST", "STATE", "LIMITS"
    none = "no types are known; a worker publishes its own when it starts"
    report_rows(to_jsonable_python(rows), [head, *map(_row, rows)], none)
    if json_wanted.get():
        return
    if name is not None and (keys := rows[0].keys):
        print()
        cells = [
            (
                it.key or "(no key)",
                f"{it.due:,}",
                it.running,
                f"{it.oldest_wait:,.0f}s",
                _state(it.held_by),
                it.limit or "-",
            )
            for it in keys
        ]
        show_table([("KEY", "DUE", "RUNNING", "OLDEST", "STATE", "LIMIT"), *cells])
    if notes := dict.fromkeys(note for row in rows for note in _notes(row)):
        print("", *map(one_line, notes), sep="\n")


@commands.command()
def pause(
    name: _Type = None,
    key: _Key = None,
    queue: _Queue = None,
    length: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 30m. Default: no end.")
    ] = None,
    until: Annotated[
        str | None, typer.Option("--until", metavar="TIME", help="When it ends, instead.")
    ] = None,
    reason: _Reason = "",
    caller: CallerOption = None,
) -> None:
    """Start nothing more of a type, a key or a queue. New work is still admitted."""
    if length is not None and until is not None:
        raise Misuse("give --for or --until, not both")
    at = None if until is None else read_instant(until, "--until")
    end = at if length is None else read_duration(length, "--for")
    app, target = load_app(), Target(name, queue, key)
    done = complete(app, steer.pause(runtime_of(app), target, as_operator(caller), reason, end))
    ending = spell(done.until) if done.until else "it is resumed"
    report(to_jsonable_python(done), f"{done.subject} is paused until {ending}")


@commands.command()
def resume(
    name: _Type = None,
    key: _Key = None,
    queue: _Queue = None,
    reason: _Reason = "",
    caller: CallerOption = None,
) -> None:
    """End a pause or a hold, and close an open breaker."""
    app, target = load_app(), Target(name, queue, key)

    async def resuming() -> tuple[steer.Steered, list[TypeStatus]]:
        done = await steer.resume(runtime_of(app), target, as_operator(caller), reason)
        return done, await survey(runtime_of(app), LOCAL)

    done, rows = complete(app, resuming())
    text = f"{done.subject} {'is resumed' if done.changed else 'was not paused'}"
    report(to_jsonable_python(done), text)
    near = [row for row in rows if row.type == name or row.queue == queue]
    for note in dict.fromkeys(note for row in near for note in _notes(row)):
        say(f"note: {note}")


@commands.command()
def limit(
    type_name: Annotated[
        str | None, typer.Argument(metavar="TYPE", help="An operation type.")
    ] = None,
    key: _Key = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="A shared limit, in place of TYPE.")
    ] = None,
    running: Annotated[int | None, typer.Option(metavar="N", help="How many run at once.")] = None,
    per_second: Annotated[
        float | None, typer.Option(metavar="R", help="How many start in a second.")
    ] = None,
    per_minute: Annotated[
        int | None, typer.Option(metavar="N", help="The budget for a minute.")
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the code's limit.")] = False,
    reason: _Reason = "",
    caller: CallerOption = None,
) -> None:
    """Override the limit of a type, of a key, or one that types share."""
    numbers = running, per_second, per_minute
    if reset == any(it is not None for it in numbers):
        raise Misuse("give any of --running, --per-second and --per-minute, or else --reset")
    app = load_app()
    asked = runtime_of(app), Target(type_name, None, key, name), as_operator(caller), reason
    done = complete(app, steer.reset_limit(*asked) if reset else steer.set_limit(*asked, *numbers))
    now = "has the code's numbers" if reset else "has these numbers until they are reset"
    report(to_jsonable_python(done), f"{done.subject} {now}")


def _row(it: TypeStatus) -> tuple[object, ...]:
    counts = (f"{n:,}{'+' * bool(n and it.capped)}" for n in (it.waiting, it.due, it.paused))
    state = _state([each for each in it.held_by if each.on != "key"])
    state = "not declared" if state == "-" and not it.declared else state
    oldest, limits = f"{it.oldest_wait:,.0f}s" if it.due else "-", "; ".join(map(str, it.limits))
    return it.type, it.queue, *counts, f"{it.running:,}", oldest, state, limits or "-"


def _state(obstacles: list[Obstacle]) -> str:
    return ", ".join(dict.fromkeys(_STATES[it.kind] for it in obstacles)) or "-"


def _notes(row: TypeStatus) -> list[str]:
    notes = [it.message for it in row.held_by if it.kind != "limit" and it.on != "key"]
    for key in row.keys:
        overridden = [key.limit.obstacle()] if key.limit and key.limit.overridden else []
        notes += (f"{row.type}: {it.message}" for it in (*key.held_by, *overridden))
    return notes
