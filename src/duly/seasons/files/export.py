"""Standings as CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from typing import Protocol, TextIO

# A spreadsheet that splits on semicolons or tabs starts a cell after each, whatever the quotes.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@\uff1d\uff0b\uff0d\uff20])""")


class Placed(Protocol):
    """One line of the standings."""

    @property
    def rank(self) -> int: ...
    @property
    def account(self) -> str: ...
    @property
    def score(self) -> int: ...


def write_csv(standings: Iterable[Placed], stream: TextIO, *, header: bool = True) -> None:
    """Write `rank,account,score`, with an apostrophe before what would start a formula."""
    writer = csv.writer(stream, lineterminator="\n")
    if header:
        writer.writerow(["rank", "account", "score"])
    writer.writerows((s.rank, _FORMULA.sub(r"\1'", s.account), s.score) for s in standings)
