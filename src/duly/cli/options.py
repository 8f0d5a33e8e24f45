"""The options that commands share."""

from typing import Annotated

import typer

_APP = "module:attribute or file.py:attribute. Default: DULY_APP."

AppArgument = Annotated[str | None, typer.Argument(metavar="APP", help=_APP, show_default=False)]
AppOption = Annotated[str | None, typer.Option("--app", metavar="APP", help=_APP)]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help="Default: the app's store, else DULY_STORE, else sqlite:///duly.db.",
    ),
]
CallerOption = Annotated[
    str | None, typer.Option("--caller", metavar="ID", help="Who asks. Default: local.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
KeyOption = Annotated[
    str | None,
    typer.Option("--key", metavar="KEY", help="A repeat with this key gets the first answer."),
]
SinceOption = Annotated[
    str | None,
    typer.Option("--since", metavar="TIME", help="Created since a time, or an age such as 2h."),
]
UntilOption = Annotated[
    str | None, typer.Option("--until", metavar="TIME", help="Created before a time, or an age.")
]
AfterOption = Annotated[
    str | None, typer.Option("--after", metavar="ID", help="The last ID of the page before.")
]
