import sys

import pytest

from duly.cli.core.colour import aligned, show_styled, styled


@pytest.mark.parametrize(
    ("terminal", "variables", "coloured"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"NO_COLOR": "1"}, False),
        (True, {"TERM": "dumb"}, False),
        (False, {"FORCE_COLOR": "1"}, True),
    ],
)
def test_columns_line_up_with_or_without_colour(terminal, variables, coloured, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    for name in ("NO_COLOR", "FORCE_COLOR", "TERM"):
        monkeypatch.setenv(name, variables.get(name, ""))
    rows = [(styled("failed", "red"), styled("\x1b[31m")), (styled("注文"), styled(2))]
    show_styled(aligned(rows))
    failed = "\x1b[31mfailed\x1b[0m" if coloured else "failed"
    assert capsys.readouterr().out == f"{failed}  \\u001b[31m\n注文    2\n"
