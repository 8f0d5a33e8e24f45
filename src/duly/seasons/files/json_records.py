"""JSON Lines, and JSON documents that hold a list of records, as pages of text cells."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TextIO, TypeAlias

import msgspec

from duly.seasons.files.tables import (
    MAX_LINE,
    NOT_TEXT,
    PAGE_ROWS,
    BadRow,
    TablePage,
    Wanted,
    float_cell,
    plain,
    unreadable,
)

Record: TypeAlias = dict[str, Any]
_Numbered: TypeAlias = tuple[dict[int, Record], list[BadRow]]

MAX_DOCUMENT = 128 * 1024 * 1024  # it is held in memory, where it takes several times as much
_DEPTH = 4  # down to which lists are looked for, and the names of fields are offered
_ARRAY = re.compile(r'\[\s*([\[\]{"]|$)')
_VALUE = re.compile(r"\S")
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def is_document(head: str, wanted: Wanted) -> bool:
    """Whether text that begins so is JSON, but not one event a line."""
    if not head.startswith("{"):
        return bool(_ARRAY.match(head))
    first, more, _ = head.partition("\n")
    try:
        record = _decode(first)
    except (msgspec.DecodeError, RecursionError):
        return not more or len(first) > MAX_LINE // 2 or first.rstrip().endswith(("{", "[", ","))
    return wanted.table is not None or (not _is_event(record, wanted) and bool(_lists(record)))


def line_pages(lines: Iterator[str], wanted: Wanted) -> Iterator[TablePage]:
    """Read one record a line."""
    return _pages(_decoded(lines), wanted, "line")


def document_pages(text: TextIO, wanted: Wanted) -> Iterator[TablePage]:
    """Read a document, or several in a row, as the pages of an API's answer are."""
    whole = text.read(MAX_DOCUMENT + 1)
    if len(whole) > MAX_DOCUMENT:
        raise unreadable(
            "it is one JSON document, over the limit of 128 MiB; "
            "write one event a line, as jq -c '.[]' does"
        )
    records = (record for value in _values(whole) for record in _records(value, wanted))
    return _pages(_numbered(records), wanted, "record")


def _decoded(lines: Iterator[str]) -> Iterator[_Numbered]:
    start = 1
    while texts := list(islice(lines, PAGE_ROWS)):
        records, bad = {}, []
        for line, text in enumerate(texts, start):
            try:
                records[line] = _decode(text)
            except (msgspec.DecodeError, RecursionError) as error:
                if text.strip():
                    bad.append(BadRow(line, f"is not one JSON object ({error})"))
        start += len(texts)
        yield records, bad


def _values(whole: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while start := _VALUE.search(whole, end):
        try:
            value, end = decoder.raw_decode(whole, start.start())
        except (ValueError, RecursionError) as error:
            raise unreadable(
                f"it is not whole JSON ({error}); mend it, or export it again"
            ) from None
        yield value


def _records(value: Any, wanted: Wanted) -> list[Any]:
    if wanted.table is None and isinstance(value, list):
        return value
    if wanted.table is None and (not isinstance(value, dict) or _is_event(value, wanted)):
        return [value]
    lists = _lists(value)
    if wanted.table is not None:
        named = [items for path, items in lists.items() if plain(path) == plain(wanted.table)]
    else:  # Nakama repeats some of its `records` under `owner_records`
        named = [lists["records"]] if "records" in lists else [it for it in lists.values() if it]
    if len(named) == 1:
        return named[0]
    if not named and wanted.table is None:
        return [] if lists else [value]
    paths = ", ".join(repr(path[:60]) for path in islice(lists, 10)) or "none"
    raise unreadable(f"its lists are {paths}; name the one with the events, with --table NAME")


def _is_event(record: Record, wanted: Wanted) -> bool:
    """Whether an object has an event's own fields, and so is no envelope around a list."""
    names = set(map(plain, record))
    columns = (wanted.columns["account"], wanted.columns["score"])
    return any({plain(column), plain(column.partition(".")[0])} & names for column in columns)


def _lists(value: Any, depth: int = _DEPTH, above: str = "") -> dict[str, list[Any]]:
    """The lists of objects within an object, by their paths."""
    found: dict[str, list[Any]] = {}
    for key, inner in value.items() if depth and isinstance(value, dict) else ():
        if isinstance(inner, list) and (not inner or isinstance(inner[0], dict)):
            found[above + key] = inner
        found |= _lists(inner, depth - 1, f"{above}{key}.")
    return found


def _numbered(records: Iterator[Any]) -> Iterator[_Numbered]:
    numbered = enumerate(records, 1)
    while some := list(islice(numbered, PAGE_ROWS)):
        bad = [BadRow(n, "is not a JSON object") for n, it in some if not isinstance(it, dict)]
        yield {n: it for n, it in some if isinstance(it, dict)}, bad


def _pages(numbered: Iterator[_Numbered], wanted: Wanted, unit: str) -> Iterator[TablePage]:
    unseen, first = set(wanted.needed), None
    for records, bad in numbered:
        first = first or next(iter(records.values()), None)
        spellings: dict[str, list[str]] = {}
        for key in sorted(set().union(*records.values())):
            spellings.setdefault(plain(key), []).append(key)
        cells = {
            field: _cells(values, field)
            for field, column in wanted.columns.items()
            if (values := _column(records.values(), column, spellings))
        }
        unseen -= cells.keys()
        yield TablePage(list(records), cells, bad, unit)
    if first and unseen:
        raise wanted.lacks(
            f"its first {unit}", _paths(first), [f for f in wanted.needed if f in unseen]
        )


def _column(records: Iterable[Record], column: str, spellings: dict[str, list[str]]) -> list[Any]:
    """A column's values, or none if no record has it."""
    if keys := spellings.get(plain(column)):
        values: list[Any] = [record.get(keys[0]) for record in records]
        for key in keys[1:]:
            values = [record.get(key, value) for record, value in zip(records, values, strict=True)]
        return values
    outer, _, last = column.rpartition(".")
    if not outer:
        return []
    values = [_within(value, last) for value in _column(records, outer, spellings)]
    return values if any(value is not None for value in values) else []


def _within(value: Any, name: str) -> Any:
    """A field of an object or of JSON in a string, or the value under a `key` in a list of pairs."""
    if isinstance(value, str):
        try:
            value = _decode(value)
        except (msgspec.DecodeError, RecursionError):
            return None
    if isinstance(value, list):
        value = {str(it.get("key")): it.get("value") for it in value if isinstance(it, dict)}
    if not isinstance(value, dict):
        return None
    if name in value:
        return value[name]
    return next((inner for key, inner in value.items() if plain(key) == plain(name)), None)


def _paths(record: Record, depth: int = _DEPTH) -> Iterator[str]:
    for key, value in record.items():
        if depth and isinstance(value, dict):
            yield from (f"{key}.{path}" for path in _paths(value, depth - 1))
        else:
            yield key


def _cells(values: list[Any], field: str) -> Sequence[str]:
    if field == "evidence":
        return ["" if value is None else msgspec.json.encode(value).decode() for value in values]
    if set(map(type, values)) <= {str, int}:
        return list(map(str, values))
    if field.startswith("where "):
        return [str(it).lower() if isinstance(it, bool) else _cell(it) for it in values]
    return list(map(_cell, values))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return float_cell(value)
    if value is None or type(value) in (str, int):
        return "" if value is None else str(value)
    return NOT_TEXT
