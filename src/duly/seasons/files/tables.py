"""Pages of text cells, by the field of an event that they hold, from CSV or any rows with a header."""

import csv
import difflib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice
from typing import NamedTuple, TextIO

from duly.model.errors import InvalidValue, Violation

PAGE_ROWS = 250  # small enough to stay in the processor's cache, and to spare the collector
MAX_LINE = 1024 * 1024
MAX_TITLE_LINES = 50
NOT_TEXT = "\0"  # the cell of a JSON list, object or boolean, which no field accepts
_BLOCK = 256 * 1024
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_NOT_IN_A_NAME = re.compile(r"[\W_]+")


class BadRow(NamedTuple):
    """A row that cannot be imported, and why. The first line of a file is 1."""

    line: int
    message: str


class TablePage(NamedTuple):
    """Some rows: the line of each, their cells by field, and the rows that had no cells to give."""

    lines: Sequence[int]
    cells: dict[str, Sequence[str]]
    bad: list[BadRow]
    unit: str  # what `lines` count: a line, a sheet's row or a document's record


class Wanted(NamedTuple):
    """The column of each field, the fields that a file must have, and its sheet or list."""

    columns: Mapping[str, str]
    needed: Sequence[str]
    table: str | None

    def missing(self, header: list[str]) -> list[str]:
        """The needed fields that a header lacks."""
        names = set(map(plain, header))
        return [field for field in self.needed if plain(self.columns[field]) not in names]

    def lacks(self, place: str, header: Iterable[str], missing: list[str]) -> InvalidValue:
        """Return the error for a file that lacks some fields."""
        names = [name.strip()[:40] for name in header if name.strip()][:30]
        remedies = "; ".join(_remedy(field, self.columns[field], names) for field in missing)
        return unreadable(f"{place} has the columns {', '.join(map(repr, names))}; {remedies}")


def unreadable(message: str) -> InvalidValue:
    """Return the error for a fault of the whole file."""
    return InvalidValue("the file", [Violation("", "file_invalid", message)])


def float_cell(value: float) -> str:
    """A number as a cell: never with three decimals, which would look like thousands."""
    if abs(value) >= 2**53:
        return f"{value:.15E}"
    return str(int(value)) if value.is_integer() else f"{value:.17f}"


def lines_of(text: TextIO) -> Iterator[str]:
    """The lines of a file, none of them much over the limit."""
    return chain.from_iterable(_blocks(text))


def _blocks(text: TextIO) -> Iterator[Iterable[str]]:
    while block := text.read(_BLOCK):
        rest = text.readline(MAX_LINE)
        if len(rest) == MAX_LINE:
            raise unreadable("a line is over the limit of 1 MiB; is it CSV or JSON Lines?")
        yield io.StringIO(block + rest)


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return _NOT_IN_A_NAME.sub("", name).casefold() or name.strip()


def find_header(
    candidates: list[tuple[int, str, list[str]]], wanted: Wanted, unit: str
) -> tuple[int, str, list[str]]:
    """Of lines, each split by some delimiter, the first with the needed columns."""
    line, delimiter, header = min(
        candidates, key=lambda c: (len(wanted.missing(c[2])), sum(map(bool, c[2])) < 2)
    )
    if missing := wanted.missing(header):
        raise wanted.lacks(f"{unit} {line}", header, missing)
    return line, delimiter, header


def _remedy(field: str, column: str, names: list[str]) -> str:
    close = difflib.get_close_matches(column, filter(str.isprintable, names), n=1)
    if field.startswith("where "):
        return f"none is {column!r}, which --where names"
    fixed = ", or give all rows one time with --occurred-at TIME" if field == "occurred_at" else ""
    option = f"{field.split()[0]}={close[0] if close else 'NAME'}"
    return f'none is {column!r}: name it with --column "{option}"{fixed}'


def page_maker(
    line: int, header: list[str], wanted: Wanted, unit: str
) -> Callable[[Sequence[int], list[list[str]]], TablePage]:
    """Return what makes a page of some numbered rows below a header."""
    names, columns = list(map(plain, header)), wanted.columns
    places = {field: names.index(plain(c)) for field, c in columns.items() if plain(c) in names}
    for field, place in places.items():
        if names.count(names[place]) > 1:
            raise unreadable(f"{unit} {line} has the column {columns[field]!r} twice; rename one")
    width = max(place for place, name in enumerate(names, 1) if name)

    def make(numbers: Sequence[int], rows: list[list[str]]) -> TablePage:
        bad: list[BadRow] = []
        if set(map(len, rows)) != {width} or header in rows or not all(map(any, rows)):
            numbers, rows = _squared(numbers, rows, header, width, bad)
        cells = list(zip(*rows, strict=True)) or [()] * width
        return TablePage(
            numbers, {field: cells[place] for field, place in places.items()}, bad, unit
        )

    return make


def csv_pages(lines: Iterator[str], wanted: Wanted) -> Iterator[TablePage]:
    """Read CSV. The header, which may be below a title, also tells the delimiter."""
    head = list(islice(lines, MAX_TITLE_LINES))
    declared = _SEPARATOR_LINE.fullmatch(head[0])
    candidates = [
        (
            line,
            delimiter,
            next(csv.reader([text[:65_536]], delimiter=delimiter, skipinitialspace=True), []),
        )
        for line, text in enumerate(head, 1)
        for delimiter in (declared[1] if declared else ",;\t|")
    ]
    above, delimiter, header = find_header(candidates, wanted, "line")
    make, lines = page_maker(above, header, wanted, "line"), chain(head[above:], lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        start = above + reader.line_num + 1
        rows: list[list[str]] = []
        try:
            rows.extend(islice(reader, PAGE_ROWS))
        except csv.Error as error:
            line = start + sum(map(_height, rows))
            raise unreadable(
                f"line {line}: a quote is unclosed or misplaced, or a cell is too long ({error})"
            ) from None
        if not rows:
            return
        numbers: Sequence[int] = range(start, above + reader.line_num + 1)
        if len(numbers) != len(rows):
            numbers = list(accumulate(map(_height, rows[:-1]), initial=start))
        yield make(numbers, rows)


def _height(row: list[str]) -> int:
    return 1 + sum(cell.count("\n") for cell in row)


def _squared(
    numbers: Sequence[int], rows: list[list[str]], header: list[str], width: int, bad: list[BadRow]
) -> tuple[list[int], list[list[str]]]:
    """Give every row the header's width, and drop empty rows and repeats of the header."""
    kept = {}
    for line, row in zip(numbers, rows, strict=True):
        if "".join(row[width:]).strip():
            bad.append(
                BadRow(
                    line,
                    "has more cells than the header; put quotes around a cell that holds the separator",
                )
            )
        elif row != header and "".join(row).strip():
            kept[line] = row[:width] + [""] * (width - len(row))
    return list(kept), list(kept.values())
