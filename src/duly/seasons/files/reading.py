"""A file of events, read as batches of checked rows in constant memory."""

import functools
import hashlib
import os
import sqlite3
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import repeat
from operator import floordiv, itemgetter, sub
from typing import Any, NamedTuple, TypeAlias, get_args

from pydantic_core import from_json, to_json

from duly.model.errors import Misuse
from duly.model.time import to_datetime, to_micros
from duly.seasons.events import event
from duly.seasons.events.event import EventRow
from duly.seasons.files import formats, names
from duly.seasons.files.cells import (
    Epoch,
    instant,
    settle_date_order,
    settle_decimal_mark,
    whole_number,
)
from duly.seasons.files.filters import RowFilter
from duly.seasons.files.options import FileOptions
from duly.seasons.files.source import SourceFile, open_source
from duly.seasons.files.tables import NOT_TEXT, BadRow, TablePage, Wanted, unreadable
from duly.timing.cron import read_zone

Misfit: TypeAlias = Callable[[EventRow], str | None]

BATCH_ROWS = 10_000
_BATCH_EVIDENCE = 4 * 1024 * 1024
_event_id = itemgetter(0)
_NAMES = ("event_id", "account", "shard")
_TIMES = ("occurred_at", "received_at")
_RANGES = {"score": (-event.MAX_SCORE, event.MAX_SCORE), "position": (1, event.MAX_POSITION)}
_EPOCH, _MICROSECOND = to_datetime(0), timedelta(microseconds=1)
_as_row: Callable[[Any], EventRow] = functools.partial(
    tuple.__new__, EventRow
)  # a third of the cost of `EventRow(...)`


class RowsRead(NamedTuple):
    """Some rows of a file, the bad ones among them, and how much of the file has been read."""

    rows: list[EventRow]
    bad: list[BadRow]
    fraction_read: float


class EventFile:
    """A file of events. What the public attributes say of it is known once it has been read."""

    _source: SourceFile

    def __init__(self, path: str | os.PathLike[str], options: FileOptions) -> None:
        self.path, self.options = os.fspath(path), options
        zone, dates, received_at = options.zone, options.dates, options.received_at
        if options.epoch not in (None, *get_args(Epoch)):
            raise Misuse("--epoch must be s, ms, us, ns or excel")
        if dates not in (None, "dmy", "mdy"):
            raise Misuse("--dates must be dmy or mdy")
        try:
            self._zone: tzinfo | None = (
                None if zone is None else UTC if zone.upper() == "UTC" else read_zone(zone)
            )
        except ValueError as error:
            raise Misuse(str(error)) from None
        self._received_as_occurred = received_at == "occurred"
        given = {
            "occurred_at": options.occurred_at,
            "received_at": None if self._received_as_occurred else received_at,
        }
        self._fixed = {
            field: self._option(field, at) for field, at in given.items() if at is not None
        }
        self.filter = RowFilter(options.where)
        self._wanted = _wanted(options, self._fixed, self.filter)
        self._id_parts = [field for field in self._wanted.columns if field.startswith("event_id ")]
        self.digest, self.unit = "", "line"
        self.times_replaced = False  # whether `occurred_at` took the place of a row's own time
        self.made_ids = False  # whether a row that was read had no ID
        self.timeless = False  # whether such a row had no time of its own either
        # Each costs one more pass over the file, and only a doubtful cell asks for it.
        self._decimal_mark = functools.cache(lambda f: settle_decimal_mark(self._column(f)))
        self._date_order = functools.cache(
            lambda: dates or settle_date_order(self._column(*_TIMES))
        )

    def batches(self, misfit: Misfit = lambda _: None) -> Generator[RowsRead, None, None]:
        """Read the file from its start.

        `misfit` says why a row's shard and position do not fit the season, if they do not.
        """
        # A private database spills to disk, so counting equal rows takes constant memory.
        with (
            closing(sqlite3.connect("", check_same_thread=False)) as seen,
            open_source(self.path) as self._source,
        ):
            self.digest = self._source.digest
            seen.execute("CREATE TABLE seen (content TEXT PRIMARY KEY, n INTEGER) WITHOUT ROWID")
            yield from self._gathered(misfit, seen)

    def _gathered(self, misfit: Misfit, seen: sqlite3.Connection) -> Iterator[RowsRead]:
        rows: list[EventRow] = []
        bad: list[BadRow] = []
        evidence = 0
        with closing(self._pages(count=True)) as pages:
            for page, fraction in pages:
                good, faults = self._rows(page, misfit, seen)
                rows += good
                bad += faults
                evidence += sum(map(len, page.cells.get("evidence", ())))
                if len(rows) + len(bad) >= BATCH_ROWS or evidence >= _BATCH_EVIDENCE:
                    yield RowsRead(rows, bad, fraction)
                    rows, bad, evidence = [], [], 0
        yield RowsRead(rows, bad, 1)

    def _option(self, field: str, given: datetime | str) -> int:
        flag = f"--{field.replace('_', '-')}"
        try:
            if isinstance(given, str):
                return event.check_time(
                    instant(given.strip(), self._zone, lambda: self.options.dates)
                )
            return event.check_time(to_micros(given, "the time"))
        except ValueError as error:
            raise Misuse(f"{flag} {str(given)[:60]!r} {error}") from None

    def _pages(self, *, count: bool = False) -> Generator[tuple[TablePage, float], None, None]:
        try:
            with self._source.reading() as raw:
                for page in formats.pages(raw, self._wanted, self.options.encoding):
                    self.unit = page.unit
                    fraction = min(raw.tell() / (self._source.size or 1), 1)
                    yield self.filter.apply(page, count=count), fraction
        except OSError as error:
            raise Misuse(f"cannot read {self.path!r}: {error}") from None

    def _column(self, *fields: str) -> Iterator[str]:
        for page, _ in self._pages():
            for field in fields:
                yield from page.cells.get(field, ())

    def _rows(
        self, page: TablePage, misfit: Misfit, seen: sqlite3.Connection
    ) -> tuple[list[EventRow], list[BadRow]]:
        if "shard" not in page.cells:  # then it is a leaderboard's own column, such as 1st, 2nd
            page.cells.pop("position", None)
        count = len(page.lines)
        faults: dict[int, str] = {}
        self._check_replaced(page)
        if self._id_parts:
            page.cells["event_id"] = self._joined_ids(page, faults)
        values: dict[str, Sequence[Any]] = {}
        for field in EventRow._fields:
            if field in self._wanted.needed or (field in page.cells and field not in self._fixed):
                cells = page.cells.get(field) or [""] * count
                values[field] = _clean(field, cells) or self._each(field, cells, faults)
            else:
                values[field] = [
                    self._fixed.get(field, "" if field == "event_id" else None)
                ] * count
        if self._received_as_occurred:
            values["received_at"] = values["occurred_at"]
        rows = list(map(_as_row, zip(*values.values(), strict=True)))
        # Where no row has a shard, the first stands for all.
        if "shard" in page.cells or any(map(misfit, rows[:1])):
            for index, row in enumerate(rows):
                if index not in faults and (message := misfit(row)):
                    faults[index] = message
        if not all(map(_event_id, rows)):
            unnamed = (i for i, row in enumerate(rows) if not row.event_id and i not in faults)
            written = self._written_times(page, values["occurred_at"])
            times = {index: written[index] for index in unnamed}
            self.made_ids |= bool(times)
            self.timeless |= "" in times.values()
            _identify(rows, times, seen)
        if not faults:
            return rows, page.bad
        bad = [BadRow(page.lines[index], message) for index, message in faults.items()]
        return [row for i, row in enumerate(rows) if i not in faults], sorted(page.bad + bad)

    def _check_replaced(self, page: TablePage) -> None:
        """An option never takes the place of the file's own times without a word."""
        if (
            self.options.received_at is not None
            and "".join(page.cells.pop("received_at", ())).strip()
        ):
            raise unreadable(
                f"its column {self._wanted.columns['received_at']!r} says when the events were "
                "received, and so does --received-at; leave the option out to use the column, "
                "or add --column received_at= to ignore the column"
            )
        if "occurred_at" in self._fixed and any(page.cells.get("occurred_at", ())):
            self.times_replaced = True

    def _joined_ids(self, page: TablePage, faults: dict[int, str]) -> list[str]:
        blank = [""] * len(page.lines)
        parts = [self._each("event_id", page.cells.get(it, blank), faults) for it in self._id_parts]
        return [":".join(row) if all(row) else "" for row in zip(*parts, strict=True)]

    def _written_times(self, page: TablePage, read: Sequence[int]) -> Sequence[int | str]:
        """The rows' own times, as neither `zone` nor `occurred_at` can change them."""
        if "occurred_at" not in self._fixed and self._zone in (None, UTC):
            return read

        def written(cell: str) -> int | str:
            with suppress(ValueError):
                return cell and instant(cell, UTC, self._date_order, self.options.epoch)
            return cell

        return [written(cell.strip()) for cell in page.cells.get("occurred_at") or [""] * len(read)]

    def _each(self, field: str, cells: Sequence[str], faults: dict[int, str]) -> list[Any]:
        """Read a column cell by cell, and note in `faults` what is wrong with any."""
        values: list[Any] = []
        for index, cell in enumerate(cells):
            try:
                values.append(self._cell(field, cell.strip()))
            except ValueError as error:
                values.append(None)
                quoted = f" {cell[:40]!r}" if cell.strip(" \0") and field != "evidence" else ""
                faults.setdefault(index, f"{field}{quoted} {error}")
        return values

    def _cell(self, field: str, text: str) -> object:
        if not text:
            if field in ("account", "score", "occurred_at"):
                raise ValueError(
                    f"is missing; fill it in, or name its column with --column {field}=NAME"
                )
            return "" if field == "event_id" else None
        if text == NOT_TEXT:
            raise ValueError("is neither text nor a number")
        if field in _NAMES:
            if field != "shard" and text not in self.options.literal and (why := names.doubt(text)):
                raise ValueError(f'{why}, or if it is meant, give --literal "{text}"')
            return event.check_name(text)
        if field in _TIMES:
            return event.check_time(instant(text, self._zone, self._date_order, self.options.epoch))
        if field in _RANGES:
            number = whole_number(text, lambda: self._decimal_mark(field))
            least, most = _RANGES[field]
            if not least <= number <= most:
                raise ValueError(f"must be from {least:,} to {most:,}")
            return number
        evidence: object = text
        with suppress(ValueError):  # what is not JSON is a string
            evidence = from_json(text)
        return event.evidence_text(evidence)


def _wanted(options: FileOptions, fixed: Mapping[str, int], rows: RowFilter) -> Wanted:
    """The columns to read. An empty name says that the file has none for a field."""
    named = dict(options.columns or {})
    for field, name in named.items():
        if field not in EventRow._fields:
            raise Misuse(
                f"--column takes FIELD=NAME, and {field!r} is none of {', '.join(EventRow._fields)}"
            )
        if not name and field in {"account", "score", "occurred_at"} - fixed.keys():
            raise Misuse(f"every event has its {field}; give --column {field}=NAME")
    # The file's own `occurred_at` is read even if an option replaces it: it tells rows apart.
    columns = {field: name for field in EventRow._fields if (name := named.get(field, field))}
    if len(parts := list(filter(None, columns.get("event_id", "").split("+")))) > 1:
        del columns["event_id"]
        columns |= {f"event_id {place}": name for place, name in enumerate(parts)}
    columns |= rows.columns
    optional = {*EventRow._fields} - {"account", "score", "occurred_at", *named} | fixed.keys()
    return Wanted(columns, [field for field in columns if field not in optional], options.table)


def _clean(field: str, cells: Sequence[str]) -> list[Any] | None:
    """Read a column at once if every cell is plainly right, which is several times as fast."""
    with suppress(ValueError, TypeError):
        if field in _NAMES:
            texts = list(map(str.strip, cells))
            joined = "".join(texts)
            if (
                all(texts)
                and max(map(len, texts)) <= event.MAX_NAME
                and joined.isprintable()
                and not names.may_be_doubtful(texts, joined)
            ):
                return texts
        elif field in _RANGES:
            numbers = list(map(int, cells))
            least, most = _RANGES[field]
            if least <= min(numbers) and max(numbers) <= most and "_" not in "".join(cells):
                return numbers
        elif field in _TIMES:
            ages = map(sub, map(datetime.fromisoformat, cells), repeat(_EPOCH))
            times = list(map(floordiv, ages, repeat(_MICROSECOND)))
            if min(times) >= 0 and max(times) < event.MAX_TIME:
                return times
    return None


def _identify(
    rows: list[EventRow], times: Mapping[int, int | str], seen: sqlite3.Connection
) -> None:
    """Give each row in `times` an ID from its own values, and its ordinal among equal rows."""
    contents = {
        index: hashlib.blake2b(
            to_json((*rows[index][1:3], at, *rows[index][5:])), digest_size=12
        ).hexdigest()
        for index, at in times.items()
    }
    counts = dict(
        seen.execute(
            "SELECT content, n FROM seen WHERE content IN (SELECT value FROM json_each(?))",
            [to_json(list(contents.values())).decode()],
        )
    )
    for index, content in contents.items():
        counts[content] = ordinal = counts.get(content, 0) + 1
        rows[index] = _as_row((f"{content}-{ordinal}", *rows[index][1:]))
    seen.execute(
        "REPLACE INTO seen SELECT key, value FROM json_each(?)", [to_json(counts).decode()]
    )
