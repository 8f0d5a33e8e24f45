"""Speaks SQLite: translates statements, and moves batches in and out as JSON."""

import re
import sqlite3
from functools import lru_cache
from typing import Any

from pydantic_core import from_json, to_json

from duly.store.sql.reading import SQL as SHARED
from duly.store.sql.script import Rows, Script, Statement, load

SQL = load("duly.store.sqlite", "statements.sql")
# The clock rounds down to a millisecond, so a wait counts from the next one and is never short.
_CLOCK_STEP = 1000


@lru_cache(maxsize=512)
def translate(sql: str) -> str:
    """Turn a shared statement into SQLite's spelling. `@3` is the fourth item of a batch's row."""
    sql = re.sub(r"= ANY\((\$\d+)\)", r"IN (SELECT value FROM json_each(\1))", sql)
    sql = re.sub(r"\$(\d+)", r":p\1", sql)
    sql = re.sub(r"@(\d+)", r"json_extract(j.value, '$[\1]')", sql)
    return sql.replace("duly.", "duly_").replace(" FOR UPDATE", "")


def execute(connection: sqlite3.Connection, statement: Statement) -> Rows:
    """Run one statement. A list among its parameters becomes a JSON array."""
    parameters = {
        f"p{number}": to_json(given).decode() if isinstance(given, list) else given
        for number, given in enumerate(statement.parameters, start=1)
    }
    cursor = connection.cursor()
    cursor.row_factory = None
    return cursor.execute(translate(statement.sql), parameters).fetchall()


def run(name: str, *parameters: Any) -> Statement:
    """Name a statement of `statements.sql`."""
    return Statement(SQL[name], parameters)


def gather(name: str, *parameters: Any) -> Script[Any]:
    """Run a statement that answers with one JSON text, and parse that."""
    rows = yield run(name, *parameters)
    return from_json(rows[0][0])


def clock() -> Script[int]:
    """Read the store's clock."""
    rows = yield Statement(SHARED["now"])
    return int(rows[0][0])


def due_at(now: int, delay: int, at: int | None) -> int:
    """The due time for a `delay` or an `at`."""
    if at is not None:
        return max(at, now)
    return now + _CLOCK_STEP + delay if delay else now
