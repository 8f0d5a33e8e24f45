"""The flags that describe a sink, and the app's `Delivery`. No error quotes what was given."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from duly.cli.core.files import read_json
from duly.cli.core.loading import load_app
from duly.cli.core.options import read_duration
from duly.engine.app import runtime_of
from duly.model.errors import Misuse

if TYPE_CHECKING:
    from duly.delivery import Delivery

# The parser would quote a stray argument, which is often a URL or the value of a header.
TAKES_STRAYS = {"allow_extra_args": True}

UrlOption = Annotated[str | None, typer.Option("--url", metavar="URL", help="Deliver over HTTP.")]
MethodOption = Annotated[
    str | None, typer.Option("--method", metavar="METHOD", help="POST (default), PUT or PATCH.")
]
HeaderOption = Annotated[
    list[str] | None, typer.Option("--header", metavar="'NAME: VALUE'", help="Repeat for more.")
]
SecretOption = Annotated[
    list[str] | None,
    typer.Option("--secret", metavar="SECRET", help="Sign with it; give two while rotating."),
]
TimeoutOption = Annotated[
    str | None, typer.Option("--timeout", metavar="DURATION", help="Of one attempt. Default: 5s.")
]
SinkOption = Annotated[
    str | None,
    typer.Option("--sink", metavar="JSON", help="Any sink, whole; - reads stdin, @FILE a file."),
]


def load_delivery(*, create_store: bool = False) -> "Delivery":
    """Return the app's `Delivery`, which knows the app's own sinks, or else attach one."""
    from duly.delivery import Delivery

    app = load_app(create_store=create_store)
    return runtime_of(app).features.get(Delivery) or Delivery(app)


def refuse_strays(ctx: typer.Context) -> None:
    """Refuse the arguments that belong to no flag."""
    if ctx.args:
        raise Misuse("an argument has no flag; put --url before a URL, and quote text with spaces")


def describe_sink(
    url: str | None,
    method: str | None,
    headers: list[str] | None,
    secrets: list[str] | None,
    timeout: str | None,
    whole: str | None,
) -> Any:
    """Return the sink that the flags describe, in its JSON form, or `None` if there are none."""
    settings = {
        "method": method and method.upper(),
        "headers": _headers(headers) if headers else None,
        "secret": secrets[0] if secrets and len(secrets) == 1 else secrets or None,
        "timeout_seconds": None if timeout is None else read_duration(timeout, "--timeout"),
    }
    given = {name: setting for name, setting in settings.items() if setting is not None}
    if url is not None and whole is not None:
        raise Misuse("give --url or --sink, not both")
    if url is not None:
        return {"type": "http", "url": url, **given}
    if given:
        raise Misuse("--method, --header, --secret and --timeout go with --url; add it")
    return None if whole is None else read_json(whole, "--sink")


def _headers(lines: list[str]) -> dict[str, str]:
    headers = dict(map(_header, lines))
    if len(headers) < len(lines):
        raise Misuse("two --header have one name; give its values in one, separated by commas")
    return headers


def _header(line: str) -> tuple[str, str]:
    name, colon, value = line.partition(":")
    if not colon:
        raise Misuse("a --header has no colon; write it as 'Name: value'")
    return name, value.strip(" \t")
