"""A sheet of an .xlsx workbook, as pages of text cells."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date
from itertools import islice
from typing import IO, TYPE_CHECKING, Any

from duly.model.errors import DulyError, Misuse, install_line
from duly.seasons.files.tables import (
    MAX_TITLE_LINES,
    PAGE_ROWS,
    TablePage,
    Wanted,
    find_header,
    float_cell,
    page_maker,
    plain,
    unreadable,
)

if TYPE_CHECKING:
    from openpyxl import Workbook

MAX_UNPACKED = 512 * 1024 * 1024
MAX_ROWS = 1_048_576  # a sheet's own limit
_EXACT = 10**15  # a spreadsheet keeps 15 digits of a number


def pages(raw: IO[bytes], wanted: Wanted) -> Iterator[TablePage]:
    """Read the sheet that is named, or else the only one with the needed columns."""
    with _damage_refused(), closing(_workbook(raw)) as book:
        sheet = _choose(book, wanted)
        line, _, header = find_header(_candidates(sheet), wanted, "row")
        make, rows, start = (
            page_maker(line, header, wanted, "row"),
            _rows(sheet, line + 1),
            line + 1,
        )
        while some := list(islice(rows, PAGE_ROWS)):
            # Nothing shifts a sheet's cells, so those beyond the header are only notes.
            yield make(range(start, start + len(some)), [row[: len(header)] for row in some])
            start += len(some)


@contextmanager
def _damage_refused() -> Iterator[None]:
    try:
        yield
    except DulyError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise unreadable(
            f"the workbook is cut short or damaged ({type(error).__name__}); save it again"
        ) from None


def _workbook(raw: IO[bytes]) -> "Workbook":
    with zipfile.ZipFile(raw) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise unreadable(
                "it is a zip archive, but no .xlsx; unpack it, or save it as .xlsx or CSV"
            )
        # `zipfile` never gives more of a member than the size that it declares.
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
            raise unreadable("the workbook unpacks to over the limit of 512 MiB; save it as CSV")
    try:
        import defusedxml  # type: ignore[import-untyped]  # noqa: F401 - openpyxl refuses entities with it
        import openpyxl
    except ImportError:
        raise Misuse(
            f"an .xlsx file needs openpyxl and defusedxml; run {install_line('xlsx')}, or save it as CSV"
        ) from None
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
        return openpyxl.load_workbook(raw, read_only=True, data_only=True, keep_links=False)


def _choose(book: "Workbook", wanted: Wanted) -> Any:
    if wanted.table is not None:
        sheets = [it for it in book.worksheets if plain(it.title) == plain(wanted.table)]
    else:
        shown = [it for it in book.worksheets if it.sheet_state == "visible"]
        fit = [it for it in shown if any(not wanted.missing(row) for *_, row in _candidates(it))]
        sheets = fit or [it for it in shown if any(any(row) for *_, row in _candidates(it))]
        if not sheets:
            raise unreadable("it is empty")
    if len(sheets) != 1:
        titles = ", ".join(repr(it.title) for it in book.worksheets[:30])
        raise unreadable(
            f"its sheets are {titles}; name the one with the events, with --table NAME"
        )
    return sheets[0]


def _candidates(sheet: Any) -> list[tuple[int, str, list[str]]]:
    head = islice(_rows(sheet, 1), MAX_TITLE_LINES)
    return [(line, "", row) for line, row in enumerate(head, 1)] or [(1, "", [])]


def _rows(sheet: Any, first: int) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs record too small a size, which would cut rows off
    for number, row in enumerate(sheet.iter_rows(min_row=first, values_only=True), first):
        if number > MAX_ROWS:
            raise unreadable(f"a sheet has at most {MAX_ROWS:,} rows; save it as CSV")
        yield list(map(_cell, row))


def _cell(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case int() | float() if abs(value) > _EXACT:
            return f"{value:.15E}"
        case float():
            return float_cell(value)
        case date():
            return value.isoformat()
    return str(value)
