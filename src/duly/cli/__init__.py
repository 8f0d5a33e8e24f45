"""The `duly` command. Each group of commands has a module, and joins the others in `program`."""

from duly.cli.program import main

__all__ = ["main"]
