"""Speaks SQLite: translates statements, and moves batches in and out in few steps."""

import re
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydantic_core import from_json, to_json

from duly.model.time import SECOND
from duly.store.formats import versioned
from duly.store.sql.reading import SQL as SHARED
from duly.store.sql.script import Rows, Script, Statement, load

SQL = load("duly.store.sqlite", "statements.sql") | load("duly.store.sqlite", "gates.sql")
# The clock rounds down to a millisecond, so a wait counts from the next one and is never short.
CLOCK_STEP = 1000
_MOST_ROWS = 512
_PLAIN_INSERT = re.compile(r"(INSERT [^)]+\))\s+SELECT (.+)\sFROM batch", re.DOTALL)


class Batch:
    """As a statement's last parameter: rows that it reads `FROM batch`, with `@0` their first item."""

    __slots__ = ("columns", "count", "first")

    def __init__(self, rows: Rows) -> None:
        self.count = len(rows)
        self.first = list(rows[0]) if rows else []
        self.columns: list[Sequence[Any]] = list(zip(*rows, strict=True))

    def widen(self, *columns: Sequence[Any]) -> None:
        """Add an item to each row from each of `columns`."""
        self.columns += columns
        self.first += [column[0] for column in columns]


def execute(cursor: Any, statement: Statement) -> Rows:
    """Run one statement on a DB-API cursor. A list among its parameters becomes a JSON array."""
    given: list[Any] = [to_json(p).decode() if type(p) is list else p for p in statement.parameters]
    if not given or type(given[-1]) is not Batch:
        sql, order = translate(statement.sql)
        cursor.execute(sql, [given[index] for index in order])
        rows: Rows = cursor.fetchall()
        return rows
    batch = given.pop()
    if batch.count == 1:
        sql, order = translate(statement.sql, len(given), (), 1)
        given += batch.first
        cursor.execute(sql, [given[index] for index in order])
        return ()
    if batch.count:
        _execute_rows(cursor, statement.sql, given, batch)
    return ()


def _execute_rows(cursor: Any, shared: str, given: list[Any], batch: Batch) -> None:
    """Bind rows as VALUES lists, and a column in which they all agree just once.

    That is a fifth of the cost of extracting columns from JSON, and unlike `executemany` it gives
    up the GIL once and not for each row.
    """
    total, first, columns = batch.count, batch.first, batch.columns
    varying = (0, *[i for i in _columns_read(shared) if columns[i].count(first[i]) < total])
    width, constants = len(varying), [*given, *first]
    for at in range(0, total, _MOST_ROWS):
        count = min(total - at, _MOST_ROWS)
        size = 2 ** (count - 1).bit_length()  # few sizes, since each has to be compiled
        sql, order = translate(shared, len(given), varying, size)
        parameters = [0] * (size * width)
        for place, index in enumerate(varying):
            parameters[place : count * width : width] = columns[index][at : at + count]
        cursor.execute(sql, [*parameters, count, *[constants[index] for index in order]])


@lru_cache
def _columns_read(sql: str) -> list[int]:
    return sorted({int(number) for number in re.findall(r"@(\d+)", sql)} - {0})


@lru_cache(maxsize=1024)
def translate(
    sql: str, given: int = 0, varying: tuple[int, ...] = (), rows: int = 0
) -> tuple[str, list[int]]:
    """Return a shared statement in SQLite's spelling, and which parameter goes to each `?`."""
    order: list[int] = []

    def place(match: re.Match[str]) -> str:
        number = int(match[2])
        if match[1] == "@" and number in varying:
            return f"batch.column{varying.index(number) + 1}"
        order.append(given + number if match[1] == "@" else number - 1)
        return "?"

    sql = re.sub(r"= ANY\(ARRAY\(([^()]*)\)\)", r"IN (\1)", sql)
    sql = re.sub(r"(\S+) BETWEEN (\S+) AND \2\b", r"\1 = \2", sql)
    sql = re.sub(r"= ANY\((\$\d+)\)", r"IN (SELECT value FROM json_each(\1))", sql)
    sql = re.sub(r"::(?:bigint|int|text|boolean|uuid)\b(?:\[\])?", "", sql)
    sql = versioned(sql)
    sql = re.sub(r"([$@])(\d+)", place, sql).replace("duly.", "duly_").replace(" FOR UPDATE", "")
    sql = sql.removesuffix(" SKIP LOCKED")
    sql = sql.replace("NOT parked", "parked = 0").replace("strpos(", "instr(")
    if rows and not varying and (plain := _PLAIN_INSERT.fullmatch(sql)):
        sql = f"{plain[1]} VALUES ({plain[2]})"  # for which SQLite keeps no statement journal
    elif rows and not varying:
        sql = f"WITH batch AS (SELECT 1)\n{sql}"
    elif rows:
        values = ",".join([f"({','.join('?' * len(varying))})"] * rows)
        sql = f"WITH batch AS (SELECT * FROM (VALUES {values}) LIMIT ?)\n{sql}"
    return sql, order


def defining(sql: str) -> Statement:
    """Spell a shared `CREATE`. An index gets the tables' prefix, and text sorts by code point."""
    sql = re.sub(r"(CREATE (?:UNIQUE )?INDEX )", r"\1duly_", sql).replace(' COLLATE "C"', "")
    return Statement(sql.replace("/* WITHOUT ROWID */", "WITHOUT ROWID"))


def inserting(table: str, columns: str, rows: Rows, tail: str) -> Statement:
    """Insert a batch into `columns`, which are declared as `name:type`."""
    names = [column.partition(":")[0] for column in columns.split()]
    items = ", ".join(f"@{number}" for number in range(len(names)))
    # Without a WHERE, SQLite would read the ON of a conflict clause as that of a join.
    sql = f"INSERT INTO {table} ({', '.join(names)}) SELECT {items} FROM batch WHERE true {tail}"
    return Statement(sql, [Batch(rows)])


def run(name: str, *parameters: Any) -> Statement:
    """Name a statement of `statements.sql`."""
    return Statement(SQL[name], parameters)


def run_batch(
    name: str, fields: tuple[str, ...], rows: Rows | Batch, *parameters: Any
) -> Statement:
    """Name a statement that reads the `fields` of `rows`, each as `@field`."""
    batch = rows if isinstance(rows, Batch) else Batch(rows)
    return Statement(_numbered(name, fields), (*parameters, batch))


@lru_cache
def _numbered(name: str, fields: tuple[str, ...]) -> str:
    return re.sub(r"@(\w+)", lambda field: f"@{fields.index(field[1])}", SQL[name])


def gather(name: str, *parameters: Any) -> Script[Any]:
    """Run a statement that answers with one JSON text, and parse that."""
    rows = yield run(name, *parameters)
    return from_json(rows[0][0])


def clock() -> Script[int]:
    """Read the store's clock."""
    rows = yield Statement(SHARED["now"])
    return int(rows[0][0])


def let_clock_step() -> None:
    """Keep what a handler has deferred from having the same time as the handler's end.

    Once values are purged, that is how erasure tells it from a copy of a dead letter or a message.
    """
    time.sleep(CLOCK_STEP / SECOND)


def due_at(now: int, delay: int, at: int | None) -> int:
    """The due time for a `delay` or an `at`."""
    if at is not None:
        return max(at, now)
    return now + CLOCK_STEP + delay if delay else now
