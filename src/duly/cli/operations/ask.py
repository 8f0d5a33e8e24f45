"""The commands that ask for an operation: `run` and `defer`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from duly.cli.core.command import Commands, complete, named_app
from duly.cli.core.loading import load_app
from duly.cli.core.options import CallerOption, KeyOption, read_duration, read_instant
from duly.cli.core.terminal import json_wanted, one_line, printable, report, say, show_json
from duly.cli.operations.fields import fields_of, read_flags
from duly.engine.app import App
from duly.engine.declare.spec import OperationSpec
from duly.engine.operation import Operation, spec_of
from duly.model.codec import MAX_BYTES, Codec
from duly.model.errors import InvalidValue, Misuse, NotCompleted, ValueTooLarge, Violation
from duly.model.states import State

commands = Commands()
# Flags that are not the command's own are fields, and help depends on the type.
_takes_fields = commands.command(
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
)

Type = Annotated[
    str | None,
    typer.Argument(metavar="TYPE", help="The operation type. One flag per field may follow."),
]
Value = Annotated[
    str | None, typer.Option(metavar="JSON", help="The whole value; - reads it from stdin.")
]
Help = Annotated[bool, typer.Option("--help", help="Show this message, with the fields of TYPE.")]
_JSON = Codec[Any](Any, "the value")


@_takes_fields
def run(
    ctx: typer.Context,
    name: Type = None,
    value: Value = None,
    key: KeyOption = None,
    caller: CallerOption = None,
    explain: Help = False,
) -> None:
    """Run an operation in this process, and print its outcome."""
    app, operation = _operation(ctx, name, explain)
    work = operation.execute(_value(ctx, spec_of(operation), value), key=key, caller=caller)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what a handler prints is no result
            done = complete(app, work)
    except NotCompleted as ending:
        repeat = _repeat(key, ending.replayed)
        if json_wanted.get():
            error = asdict(ending.error)
            show_json(
                {"id": ending.operation_id, "state": ending.state, "outcome": None, "error": error}
                | repeat
            )
        raise
    outcome = json.loads(spec_of(operation).outcomes.answer(done.outcome))
    repeat = _repeat(key, done.replayed)
    if json_wanted.get():
        show_json(
            {"id": done.id, "state": State.COMPLETED, "outcome": outcome, "error": None} | repeat
        )
        return
    say(f"operation {done.id} completed")
    if outcome is not None:
        show_json(outcome)


@_takes_fields
def defer(
    ctx: typer.Context,
    name: Type = None,
    value: Value = None,
    values_from: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Defer one for each line of JSON; - reads stdin."),
    ] = None,
    delay: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Wait this long: 90, 15m, 1h30m.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Wait until then: 2030-01-31T09:00:00Z.")
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Refuse if an unfinished operation has this name."),
    ] = None,
    key: KeyOption = None,
    caller: CallerOption = None,
    explain: Help = False,
) -> None:
    """Store an operation for a worker, and print its ID. With --value, it needs no app."""
    options: dict[str, Any] = {
        "delay": None if delay is None else read_duration(delay, "--delay"),
        "at": None if at is None else read_instant(at, "--at"),
        "caller": caller,
    }
    plain = name is not None and not (name.startswith("-") or explain or ctx.args)
    if values_from is not None and not explain:
        if name is None or not plain or value is not None or reference is not None:
            raise Misuse("--values-from takes a TYPE, and no --value, --reference or field")
        _defer_many(name, list(read_values(values_from)), key, options)
        return
    options |= {"key": key, "reference": reference}
    if name and plain and name not in (app := _any_app()).operations:
        given = None if value is None else parse_value(_read_stdin() if value == "-" else value)
        handle = complete(app, app.defer(name, given, **options))
    else:
        app, operation = _operation(ctx, name, explain)
        handle = complete(app, operation.defer(_value(ctx, spec_of(operation), value), **options))
    repeat = _repeat(key, handle.replayed)
    report({"id": handle.id, "state": State.ACCEPTED} | repeat, handle.id)


def _any_app() -> App:
    """Without an app, a store that is not there has no types, so none is made."""
    return load_app(create_store=bool(named_app()))


def _defer_many(name: str, values: list[Any], key: str | None, options: dict[str, Any]) -> None:
    """Each value's key is `key` and its number, so that the same command can be run again."""
    app = _any_app()
    keys = None if key is None else [f"{key}:{number + 1}" for number in range(len(values))]
    handles = complete(app, app.defer_many(name, values, keys=keys, **options))
    made = [{"id": each.id, "replayed": each.replayed} for each in handles]
    report({"operations": made}, "\n".join(each.id for each in handles))


def _repeat(key: str | None, replayed: bool) -> dict[str, Any]:
    """Say so if the answer is an earlier request's, and return what `--json` adds for a key."""
    if replayed:
        say("the key was used before; this is the first answer")
    return {} if key is None else {"replayed": replayed}


def _operation(
    ctx: typer.Context, name: str | None, explain: bool
) -> tuple[App, Operation[Any, Any]]:
    """Find the operation type, or else show help and exit."""
    if name is None or name.startswith("-"):
        if explain or name == "-h":
            print(ctx.get_help())
            raise typer.Exit
        types = load_app().operations if named_app() else ()
        known = f"; the types are: {', '.join(sorted(types))}" if types else ""
        raise Misuse(f"name the type first, as in {ctx.command_path} TYPE --field VALUE{known}")
    if ctx.info_name == "defer" and not named_app():
        raise Misuse(
            "this command needs an app to know the fields; set --app or DULY_APP, "
            "or give the whole value with --value JSON"
        )
    app = load_app(create_store=True, required=True)
    operation = app.named(name)
    if explain or ctx.args == ["-h"]:
        print(ctx.get_help())
        _list_fields(ctx, spec_of(operation))
        raise typer.Exit
    return app, operation


def _list_fields(ctx: typer.Context, operation: OperationSpec) -> None:
    fields = fields_of(operation)
    own = {flag for option in ctx.command.params for flag in option.opts}
    if operation.description:
        print(printable(operation.description), end="\n\n")
    print(f"Fields of {operation.name}:" if fields else f"{operation.name} has no fields.")
    width = max((len(field.usage) for field in fields), default=0)
    for field in fields:
        notes = (
            "required" if field.required else "optional",
            f"give it after --, as {field.flag} is an option too" if field.flag in own else "",
            field.description,
        )
        print(one_line(f"  {field.usage:{width}}  {'; '.join(filter(None, notes))}"))


def _value(ctx: typer.Context, operation: OperationSpec, whole: str | None) -> Any:
    if whole is None or ctx.args:
        text = read_flags(operation, ctx.args)
        _point_out_namesakes(ctx, operation, json.loads(text))
        if whole is not None:
            raise Misuse("give the whole value with --value, or one flag per field, not both")
        return operation.values.parse(text, only_fields=True)
    if not whole.lstrip().startswith(("{", "-")):
        _point_out_namesakes(ctx, operation, {})
    return operation.values.parse(_read_stdin() if whole == "-" else whole, only_fields=True)


def _point_out_namesakes(
    ctx: typer.Context, operation: OperationSpec, given: dict[str, Any]
) -> None:
    """Say so when an option may have been meant for the field of the same name."""
    used = {option.opts[0] for option in ctx.command.params if ctx.params.get(option.name or "")}
    for field in fields_of(operation):
        if field.flag in used and field.key not in given:
            say(
                f"note: {field.flag} is read as the option of {ctx.command_path}; "
                f"to set the field {field.name}, end with: -- {field.usage}"
            )


def _read_stdin() -> bytes:
    raw = sys.stdin.buffer.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        message = "it is over the limit of 1 MiB; keep large data elsewhere and pass a pointer"
        raise ValueTooLarge("the value on stdin", [Violation("", "too_large", message)])
    return raw


def parse_value(text: str | bytes) -> Any:
    """Read any JSON that is within the limits of a value."""
    return _JSON.parse(text)


def read_values(path: str) -> Iterator[Any]:
    """Yield the value on each line that is not blank. `-` is stdin."""
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BYTES + 1), b""), 1):
                if line.strip():
                    yield _parse_line(line, number)
    except OSError as error:
        raise Misuse(f"--values-from: cannot read {path}: {error.strerror}") from None


def _parse_line(line: bytes, number: int) -> Any:
    try:
        return parse_value(line)
    except InvalidValue as error:
        raise type(error)(f"the value on line {number}", error.violations) from None
