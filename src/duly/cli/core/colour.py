"""Columns of text in colour, for a terminal. Importing rich's console would slow each command by 30 ms."""

import os
import re
import sys
from collections.abc import Sequence

import typer
from rich.cells import cell_len

from duly.cli.core.terminal import one_line

_STYLE = re.compile(r"\x1b\[\d+m")


class Styled(str):
    """One line whose only control characters are Duly's own styles."""


def styled(content: object, style: str = "") -> Styled:
    """Spell anything as one line that is plain, "bold", "dim", or in a colour such as "red"."""
    text = one_line(str(content))
    if style == "bold":
        return Styled(typer.style(text, bold=True))
    if style == "dim":
        return Styled(typer.style(text, dim=True))
    return Styled(typer.style(text, fg=style) if style else text)


def aligned(rows: Sequence[Sequence[Styled]]) -> list[Styled]:
    """Return a line for each row, with its cells in columns."""
    columns = map(_padded, zip(*rows, strict=True))
    return [Styled("  ".join(row).rstrip()) for row in zip(*columns, strict=True)]


def _padded(column: Sequence[Styled]) -> list[str]:
    widths = [cell_len(_STYLE.sub("", cell)) for cell in column]
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(column, widths, strict=True)]


def show_styled(lines: Sequence[Styled]) -> None:
    """Print lines, without their styles unless a terminal shows them or `FORCE_COLOR` is set."""
    text = "\n".join(lines)
    is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    wanted = (is_terminal or os.environ.get("FORCE_COLOR")) and not os.environ.get("NO_COLOR")
    print(text if wanted else _STYLE.sub("", text), flush=True)
