"""Tells a file's format from its first bytes, and has it read as pages."""

import io
import json
import re
from collections.abc import Iterator

from duly.model.errors import Misuse
from duly.seasons.files import json_records, workbooks
from duly.seasons.files.tables import MAX_LINE, TablePage, Wanted, csv_pages, lines_of, unreadable

_PREFACED_JSON = re.compile(r"""(//|#|```).*\n\s*[\[{]\s*["{]""")
_OTHERS = {
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password; save it as .xlsx or CSV, with none",
    b"PAR1\x15": "Parquet; export it as CSV or JSON",
    b"Obj\x01": "Avro; export it as CSV or JSON",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it first",
    b"\xfd7zXZ": "packed with xz; unpack it first",
    b"BZh91AY": "packed with bzip2; unpack it first",
}


def pages(raw: io.BufferedReader, wanted: Wanted, encoding: str | None) -> Iterator[TablePage]:
    """Read CSV, JSON, JSON Lines or an .xlsx workbook."""
    start = raw.peek(8)
    for mark, kind in _OTHERS.items():
        if start.startswith(mark):
            raise unreadable(f"it is {kind}")
    if start.startswith(b"PK\x03\x04"):
        yield from workbooks.pages(raw, wanted)
        return
    try:
        text = io.TextIOWrapper(raw, encoding or json.detect_encoding(start))
    except LookupError as error:
        raise Misuse(f"--encoding: {error}") from None
    try:
        with text:
            yield from _text_pages(text, wanted)
    except UnicodeError:
        raise unreadable(
            f"it is not {encoding or 'Unicode'} text; save it as CSV UTF-8, or give "
            "--encoding, such as cp1252 for Excel's plain CSV"
        ) from None


def _text_pages(text: io.TextIOWrapper, wanted: Wanted) -> Iterator[TablePage]:
    head = text.read(MAX_LINE).lstrip()
    text.seek(0)
    if not head:
        raise unreadable("it is empty")
    if _PREFACED_JSON.match(head):
        raise unreadable("it is JSON below a comment or a code fence; delete what is not JSON")
    if json_records.is_document(head, wanted):
        return json_records.document_pages(text, wanted)
    if wanted.table is not None:
        raise unreadable("it has no sheets or lists to choose from; leave --table out")
    if head.startswith("{"):
        return json_records.line_pages(lines_of(text), wanted)
    return csv_pages(lines_of(text), wanted)
