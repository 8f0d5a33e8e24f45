"""CSV and JSON Lines as one thing: pages of text cells, by the field of an event that they hold."""

import csv
import difflib
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, TextIO

import msgspec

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


class Page(NamedTuple):
    """Some rows: the line of each, their cells by field, and the rows that had no cells to give."""

    lines: Sequence[int]
    cells: dict[str, Sequence[str]]
    bad: list[BadRow]


def unreadable(message: str) -> InvalidValue:
    """Return the error for a fault of the whole file."""
    return InvalidValue("the file", [Violation("", "file_invalid", message)])


def pages(text: TextIO, columns: Mapping[str, str], needed: Sequence[str]) -> Iterator[Page]:
    """Read a file whose `columns` are named by field. A CSV header must have the `needed` fields."""
    lines = chain.from_iterable(_blocks(text))
    head = list(islice(lines, MAX_TITLE_LINES))
    first = next(filter(None, map(str.strip, head)), None)
    if first is None:
        raise unreadable("it is empty")
    if first.startswith(("[{", '["')) or first in ("[", "{"):
        raise unreadable("it is one JSON document; write one event a line, as jq -c '.[]' does")
    if first.startswith("{"):
        return _json_pages(chain(head, lines), columns)
    line, delimiter, header = _find_header(head, columns, needed)
    return _csv_pages(chain(head[line:], lines), line, delimiter, header, columns)


def _blocks(text: TextIO) -> Iterator[Iterable[str]]:
    while block := text.read(_BLOCK):
        rest = text.readline(MAX_LINE)
        if len(rest) == MAX_LINE:
            raise unreadable("a line is over the limit of 1 MiB; is it CSV or JSON Lines?")
        yield io.StringIO(block + rest)


def _plain(name: str) -> str:
    return _NOT_IN_A_NAME.sub("", name).casefold() or name.strip()


def _find_header(
    head: list[str], columns: Mapping[str, str], needed: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The header is the first line with the needed columns, which also tells the delimiter."""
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

    def lacking(header: list[str]) -> list[str]:
        names = set(map(_plain, header))
        return [field for field in needed if _plain(columns[field]) not in names]

    line, delimiter, header = min(
        candidates, key=lambda c: (len(lacking(c[2])), sum(map(bool, c[2])) < 2)
    )
    if missing := lacking(header):
        names = [name.strip()[:40] for name in header if name.strip()][:30]
        remedies = "; ".join(_remedy(field, columns[field], names) for field in missing)
        raise unreadable(f"line {line} has the columns {', '.join(map(repr, names))}; {remedies}")
    return line, delimiter, header


def _remedy(field: str, column: str, names: list[str]) -> str:
    close = difflib.get_close_matches(column, filter(str.isprintable, names), n=1)
    fixed = ", or give all rows one time with --occurred-at TIME" if field == "occurred_at" else ""
    return f'none is {column!r}: name it with --column "{field}={close[0] if close else "NAME"}"{fixed}'


def _csv_pages(
    lines: Iterator[str], above: int, delimiter: str, header: list[str], columns: Mapping[str, str]
) -> Iterator[Page]:
    names = list(map(_plain, header))
    places = {field: names.index(_plain(c)) for field, c in columns.items() if _plain(c) in names}
    for field, place in places.items():
        if names.count(names[place]) > 1:
            raise unreadable(f"line {above} has the column {columns[field]!r} twice; rename one")
    width = max(place for place, name in enumerate(names, 1) if name)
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
        bad: list[BadRow] = []
        if set(map(len, rows)) != {width} or header in rows or not all(map(any, rows)):
            numbers, rows = _squared(numbers, rows, header, width, bad)
        cells = list(zip(*rows, strict=True)) or [()] * width
        yield Page(numbers, {field: cells[place] for field, place in places.items()}, bad)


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


def _json_pages(lines: Iterator[str], columns: Mapping[str, str]) -> Iterator[Page]:
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    start = 1
    while texts := list(islice(lines, PAGE_ROWS)):
        records, bad = {}, []
        for line, text in enumerate(texts, start):
            try:
                records[line] = decode(text)
            except (msgspec.DecodeError, RecursionError) as error:
                if text.strip():
                    bad.append(BadRow(line, f"is not one JSON object ({error})"))
        start += len(texts)
        spellings: dict[str, list[str]] = {}
        for key in sorted(set().union(*records.values())):
            spellings.setdefault(_plain(key), []).append(key)
        cells = {
            field: _json_cells(records.values(), spellings[_plain(column)], field == "evidence")
            for field, column in columns.items()
            if _plain(column) in spellings
        }
        yield Page(list(records), cells, bad)


def _json_cells(records: Iterable[dict[str, Any]], keys: list[str], as_json: bool) -> Sequence[str]:
    values: list[Any] = [record.get(keys[0]) for record in records]
    for key in keys[1:]:
        values = [record.get(key, value) for record, value in zip(records, values, strict=True)]
    if as_json:
        return ["" if value is None else msgspec.json.encode(value).decode() for value in values]
    if set(map(type, values)) <= {str, int}:
        return list(map(str, values))
    return list(map(_json_cell, values))


def _json_cell(value: object) -> str:
    if isinstance(value, float):  # never three decimals, which would look like thousands
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.17f}"
    if value is None or type(value) in (str, int):
        return "" if value is None else str(value)
    return NOT_TEXT
