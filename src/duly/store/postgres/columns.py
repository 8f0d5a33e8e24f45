"""Turns a batch into parameters: an array for each column that varies, and one value otherwise.

A driver spends about half a microsecond on each element, and most columns of a batch agree.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

Form: TypeAlias = Literal["null", "same", "array"]


class Columns(NamedTuple):
    """How each column is sent, and the parameters of those that are not null throughout."""

    forms: tuple[Form, ...]
    parameters: list[Any]


def fold(columns: Iterable[Sequence[Any]]) -> Columns:
    """Find the columns that are null, or the same, in every row."""
    forms: list[Form] = []
    parameters = []
    for column in columns:
        first = column[0]
        if column.count(first) < len(column):
            forms.append("array")
            parameters.append(list(column))
        elif first is None:
            forms.append("null")
        else:
            forms.append("same")
            parameters.append(first)
    return Columns(tuple(forms), parameters)


def _placed(types: Iterable[str], forms: Iterable[Form], start: int) -> Iterable[tuple[Form, str]]:
    for kind, form in zip(types, forms, strict=True):
        if form == "null":
            yield form, f"NULL::{kind}"
        else:
            yield form, f"${start}::{kind}{'[]' if form == 'array' else ''}"
            start += 1


@lru_cache(maxsize=256)
def as_rows(declared: str, forms: tuple[Form, ...]) -> str:
    """Return a SELECT of the batch, for columns `declared` as `name:type`. Its IDs must differ."""
    names, types = zip(*(column.split(":") for column in declared.split()), strict=True)
    items = (f"unnest({sql})" if form == "array" else sql for form, sql in _placed(types, forms, 1))
    return "SELECT " + ", ".join(f"{sql} AS {name}" for name, sql in zip(names, items, strict=True))


@lru_cache(maxsize=256)
def as_arrays(types: str, forms: tuple[Form, ...], start: int) -> str:
    """Return an array for each column. Parameter `start` is the count of rows, then they follow."""
    wrap = {"null": "{}[]", "same": f"array_fill({{}}, ARRAY[${start}::int])", "array": "{}"}
    placed = _placed(types.split(), forms, start + 1)
    return ", ".join(wrap[form].format(sql) for form, sql in placed)
