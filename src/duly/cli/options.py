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
