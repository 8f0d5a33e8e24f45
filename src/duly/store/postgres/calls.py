"""Scripts that call the hot-path functions, with each batch turned into columns."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic_core import from_json, to_json

from duly.model.states import TERMINAL
from duly.store.capacity import Capacity, Lack
from duly.store.feed import stored_name
from duly.store.inbox import ENDS, PAGE_OF_ENDS, SHORT_OUTCOME, Arrival, page_of
from duly.store.port import (
    Admission,
    Claim,
    Claims,
    Demand,
    Exchange,
    Key,
    Refusal,
    Served,
    Settlement,
    Verdict,
)
from duly.store.sql.script import Rows, Script, Statement
from duly.store.unchecked import Placement

Form: TypeAlias = Literal["null", "same", "array", "literal"]
_FEW = 64  # rows, up to which a literal saves less than the server spends to parse it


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
            literal = _literal(column) if len(column) > _FEW else None
            forms.append("literal" if literal else "array")
            parameters.append(literal or list(column))
        elif first is None:
            forms.append("null")
        else:
            forms.append("same")
            parameters.append(first)
    return Columns(tuple(forms), parameters)


def _literal(column: Sequence[Any]) -> str | None:
    """Write a column of numbers or plain words as an array's text, which JSON nearly is.

    asyncpg asks of each item of a list whether it is a list too, which costs ten times as much.
    """
    sample = next(each for each in column if each is not None)
    if not isinstance(sample, int | str) or (isinstance(sample, str) and '"' in sample):
        return None
    text = to_json(column).decode()
    return None if "\\" in text else f"{{{text[1:-1]}}}"


def _placed(types: Iterable[str], forms: Iterable[Form], start: int) -> Iterable[tuple[Form, str]]:
    for kind, form in zip(types, forms, strict=True):
        if form == "null":
            yield form, f"NULL::{kind}"
        else:
            cast = {"same": kind, "array": f"{kind}[]", "literal": f"text::{kind}[]"}[form]
            yield "same" if form == "same" else "array", f"${start}::{cast}"
            start += 1


def as_selects(declared: str, forms: tuple[Form, ...]) -> tuple[str, str]:
    """Return a SELECT of the columns that vary, and one of the rest. See `as_rows`."""
    names, types = zip(*(column.split(":") for column in declared.split()), strict=True)
    placed = list(zip(names, _placed(types, forms, 1), strict=True))
    varying = [f"unnest({sql}) AS {name}" for name, (form, sql) in placed if form == "array"]
    same = [f"{sql} AS {name}" for name, (form, sql) in placed if form != "array"]
    return f"SELECT {', '.join(varying)}", f"SELECT {', '.join(same)}"


@lru_cache(maxsize=256)
def as_rows(declared: str, forms: tuple[Form, ...]) -> str:
    """Return a SELECT of the batch, for columns `declared` as `name:type`. Its IDs must differ."""
    varying, same = as_selects(declared, forms)
    names = ", ".join(column.partition(":")[0] for column in declared.split())
    return f"SELECT {names} FROM ({varying}) v, ({same}) s"


@lru_cache(maxsize=256)
def as_arrays(types: str, forms: tuple[Form, ...], start: int) -> str:
    """Return an array for each column. Parameter `start` is the count of rows, then they follow."""
    wrap = {"null": "{}[]", "same": f"array_fill({{}}, ARRAY[${start}::int])", "array": "{}"}
    placed = _placed(types.split(), forms, start + 1)
    return ", ".join(wrap[form].format(sql) for form, sql in placed)


# How long a shared batch waits for a lock before its items are tried apart.
PATIENCE = "25ms"
UNCHECKED = "SELECT * FROM duly.unchecked($1::text[], $2::int)"
UPCOMING = "SELECT * FROM duly.upcoming($1::text[], $2::bigint, $3::int)"

_make_claim = partial(tuple.__new__, Claim)  # `Claim._make`, without a call of Python
_NO_KEY = (None,) * len(Key._fields)
_KEY = Admission._fields.index("key")
_NESTED = ("admissions", "read")

# The columns that each function takes, in order. A field that the port gains has to be given a type
# here, or nothing imports, and an argument in its function, or no call succeeds.
ADMISSION = (*Admission._fields[:_KEY], *Key._fields, *Admission._fields[_KEY + 1 :])
_SETTLEMENT = ("terminal", *(name for name in Settlement._fields if name not in _NESTED))
TYPES = {
    name: kind
    for kind, names in {
        "uuid": "id correlation_id causation_id origin_id parent",
        "bool": "inline terminal",
        "int": "priority fence sequence attempt rank failures losses running burst ends page "
        "key_running key_burst",
        "bigint": "delay at ttl spacing expires_in expires_at cost key_spacing",
        "text": "type queue owner roles value value_view lane reference digest fingerprint trace "
        "state event outcome outcome_view data error cause cause_data answer options "
        "listens name tags fair_lane shared",
    }.items()
    for name in names.split()
}
# The types of each function's leading arguments, and of its columns.
_FUNCTIONS = {
    function: (leading, " ".join(TYPES[name] for name in columns))
    for function, leading, columns in [
        ("admit", "text", ADMISSION),
        ("settle", "text int[] text[] bigint[] uuid[]", _SETTLEMENT),
        ("claim", "int bigint text bool bigint text[] uuid[]", Served._fields),
        ("arrivals", "int", ("id", "name", "page")),
        ("place", "", Placement._fields),
        ("renew", "bigint", ("id", "fence")),
    ]
}


def admission_columns(admissions: Sequence[Admission]) -> list[tuple[Any, ...]]:
    """Return the columns that `ADMISSION` names."""
    columns = list(zip(*admissions, strict=True))
    keys = columns[_KEY]
    if any(keys):
        columns[_KEY : _KEY + 1] = zip(*(key or _NO_KEY for key in keys), strict=True)
    else:
        columns[_KEY : _KEY + 1] = [keys] * len(_NO_KEY)
    return columns


def _call(function: str, leading: Sequence[Any], columns: Sequence[Sequence[Any]]) -> Statement:
    forms, parameters = fold(columns)
    return Statement(_text(function, forms), (*leading, len(columns[0]), *parameters))


@lru_cache(maxsize=256)
def _text(function: str, forms: tuple[Form, ...], start: int = 1, last: str = "") -> str:
    """The call's parameters begin at `start`, and `last` is one more argument."""
    leading, types = _FUNCTIONS[function]
    casts = [f"${n}::{kind}" for n, kind in enumerate(leading.split(), start)]
    count = start + len(casts)
    arguments = ", ".join(filter(None, [*casts, as_arrays(types, forms, count), last]))
    # The last clause gives the count a type, also where no column needs it.
    return f"SELECT * FROM duly.{function}({arguments}) WHERE ${count}::int > 0"


def admitting(
    admissions: Sequence[Admission], patience: str | None
) -> Script[list[Refusal | None]]:
    """Admit, waiting for a lock no longer than `patience`, if that is given."""
    refusals: list[Refusal | None] = []
    while len(refusals) < len(admissions):
        refusals += yield from _admitting(_independent(admissions[len(refusals) :]), patience)
    return refusals


def _independent(admissions: Sequence[Admission]) -> Sequence[Admission]:
    """Stop before one whose key an earlier one may give up, on being refused over its reference."""
    doubtful: set[str] = set()
    for index, admission in enumerate(admissions):
        if admission.key:
            if admission.key.digest in doubtful:
                return admissions[:index]
            if admission.reference:
                doubtful.add(admission.key.digest)
    return admissions


def _admitting(
    admissions: Sequence[Admission], patience: str | None
) -> Script[list[Refusal | None]]:
    refusals: list[Refusal | None] = [None] * len(admissions)
    columns = admission_columns(admissions)
    for place, verdict, holder in (yield _call("admit", [patience], columns)):
        refusals[place] = Refusal(Verdict(verdict), holder)
    return refusals


def placing(placements: Sequence[Placement]) -> Script[None]:
    """Place unchecked operations, in one statement."""
    yield _call("place", [], list(zip(*placements, strict=True)))


def settling(settlements: Sequence[Settlement], patience: str | None) -> Script[list[bool]]:
    """Settle, in one statement."""
    applied = [True] * len(settlements)
    if settlements:
        for place, repeated in (yield _settle(settlements, patience)):
            applied[place] = repeated
    return applied


def _settle(settlements: Sequence[Settlement], patience: str | None) -> Statement:
    columns = dict(zip(Settlement._fields, zip(*settlements, strict=True), strict=True))
    admissions, reads = map(columns.pop, _NESTED)
    columns["event"] = tuple(map(stored_name, columns["event"]))
    read: Sequence[Any] = [None] * 4
    if any(reads):
        rows = [(n, *entry) for n, some in enumerate(reads, 1) for entry in some]
        read = list(map(list, zip(*rows, strict=True)))
    terminals = [s.state in TERMINAL for s in settlements]
    settle = _call("settle", [patience, *read], [terminals, *columns.values()])
    if not any(admissions):
        return settle
    new = [each for some in admissions for each in some]
    places = [place for place, some in enumerate(admissions) for _ in some]
    forms, parameters = fold(admission_columns(new))
    sql = _with_admissions(settle.sql, len(settle.parameters), forms)
    ids = [each.id for each in new]
    return Statement(sql, (*settle.parameters, ids, places, patience, len(new), *parameters))


@lru_cache(maxsize=256)
def _with_admissions(settle: str, used: int, forms: tuple[Form, ...]) -> str:
    """Admit after settling, but for the admissions of the settlements that were passed over."""
    withheld = (
        f"ARRAY(SELECT a.id FROM unnest(${used + 1}::uuid[], ${used + 2}::int[]) a (id, place) "
        "WHERE (a.place IN (SELECT place FROM passed)) IS TRUE)"
    )
    return (
        f"WITH passed AS MATERIALIZED ({settle}) SELECT * FROM passed UNION ALL "
        f"SELECT NULL, NULL FROM ({_text('admit', forms, used + 3, withheld)}) a WHERE a.place < 0"
    )


def reading_inboxes(asked: Sequence[tuple[str, str]]) -> Script[tuple[int, list[list[Arrival]]]]:
    """Read the clock, and the first entries of each name in each inbox."""
    ids, names = zip(*asked, strict=True)
    rows = yield _call("arrivals", [SHORT_OUTCOME], [ids, names, [*map(page_of, names)]])
    return _pages(rows, len(asked))


def _pages(found: Rows, count: int) -> tuple[int, list[list[Arrival]]]:
    clock, *rows = found
    pages: list[list[Arrival]] = [[] for _ in range(count)]
    for row in rows:
        pages[row[0]].append(Arrival._make(row[1:]))
    return clock[2], pages


def claiming(
    served: Sequence[Served], count: int, lease: int, data: str, last_try: bool, capacity: Capacity
) -> Script[Claims]:
    """Claim."""
    if not served:
        return Claims()
    return _claims(
        (yield _call("claim", (count, lease, data, last_try, *capacity), _served_columns(served)))
    )


def _served_columns(served: Sequence[Served]) -> list[Sequence[Any]]:
    *columns, shared = zip(*served, strict=True)
    return [
        *columns,
        [to_json([it._asdict() for it in each]).decode() if each else None for each in shared],
    ]


def _claims(rows: Rows) -> Claims:
    claims = Claims(map(_make_claim, rows))
    if rows and rows[-1][0] is None:
        left = claims.pop()
        claims.held_for, claims.cut = left.late, bool(left.lost)
        claims.lack = None if left.error is None else Lack(left.error, left.type)
    return claims


def exchanging(
    settlements: Sequence[Settlement], demand: Demand, workflows: Sequence[str]
) -> Script[Exchange]:
    """Settle, claim, and read the inboxes of the workflows that were claimed, in one statement."""
    settle = _settle(settlements, PATIENCE)
    forms, parameters = fold(_served_columns(demand.served))
    sql = _with_claim(settle.sql, len(settle.parameters), forms)
    given = (
        *settle.parameters,
        workflows,
        *demand[1:-1],
        *demand.capacity,
        len(demand.served),
        *parameters,
    )
    *rows, last = yield Statement(sql, given)
    passed, ids, read = from_json(last[0])
    applied, inboxes = [True] * len(settlements), {}
    for place, repeated in passed or ():
        applied[place] = repeated
    if ids:
        now, pages = _pages(read, len(ids))
        inboxes = {each: (now, page) for each, page in zip(ids, pages, strict=True)}
    return Exchange(applied, _claims([row[1:] for row in rows]), inboxes)


@lru_cache(maxsize=256)
def _with_claim(settle: str, used: int, forms: tuple[Form, ...]) -> str:
    """Each part reads the one before, and so runs after it. The last row has all but the claims."""
    room = f"${used + 2}::int"
    claim = _text("claim", forms, used + 2).replace(room, f"{room} + 0 * (TABLE counted)", 1)
    return f"""
        WITH settled (place, repeated) AS MATERIALIZED ({settle}),
        counted AS (SELECT count(*)::int FROM settled),
        claimed AS MATERIALIZED ({claim})
        SELECT NULL, * FROM claimed
        UNION ALL
        SELECT json_build_array(
            (SELECT json_agg(json_build_array(place, repeated)) FROM settled), w.ids,
            (SELECT json_agg(json_build_array(
                 a.place, a.name, a.at, a.id, a.body, a.long, a.state, a.error, a.owner, a.roles))
             FROM duly.arrivals({SHORT_OUTCOME}, w.ids, array_fill('{ENDS}'::text, ARRAY[w.count]),
                                array_fill({PAGE_OF_ENDS}, ARRAY[w.count])) a
             WHERE w.count > 0)
        )::text, claimed.*
        FROM (SELECT array_agg(id::uuid) AS ids, count(*)::int FROM claimed
              WHERE type = ANY(${used + 1}::text[])) w
        LEFT JOIN claimed ON false
    """


def renewing(leases: Sequence[tuple[str, int]], lease: int) -> Script[list[bool]]:
    """Renew."""
    held = [True] * len(leases)
    if leases:
        for (place,) in (yield _call("renew", [lease], list(zip(*leases, strict=True)))):
            held[place] = False
    return held
