"""Plain admissions and completions, which cost the server about half of what the functions do."""

from collections.abc import Sequence
from functools import lru_cache

from duly.model.states import State
from duly.store.port import Admission, Settlement
from duly.store.postgres import calls
from duly.store.postgres.columns import Form, as_rows, fold
from duly.store.sql.script import Script, Statement, load

_SQL = load("duly.store.postgres", "shortcuts.sql")
_COLUMNS = {
    "admit": "id:uuid type:text queue:text priority:int owner:text roles:text value:text "
    "value_view:text delay:bigint at:bigint correlation_id:uuid causation_id:uuid",
    "complete": "id:uuid fence:int sequence:int attempt:int outcome:text outcome_view:text",
}


@lru_cache(maxsize=256)
def _statement(name: str, forms: tuple[Form, ...]) -> str:
    return _SQL[name].format(batch=as_rows(_COLUMNS[name], forms), patience=f"'{calls.PATIENCE}'")


def admission(admissions: Sequence[Admission]) -> Statement | None:
    """Return the statement that stores all of these, if they are plain."""
    columns = list(zip(*admissions, strict=True))
    if not columns or any(map(any, columns[12:])):  # inline, lane, reference or key
        return None
    forms, parameters = fold(columns[:12])
    return Statement(_statement("admit", forms), parameters)


def settling(settlements: Sequence[Settlement]) -> Script[list[bool]]:
    """Settle without follow-ups. What the shortcut leaves goes to the function."""
    if settlements:
        ids, fences, sequences, attempts, states, _, outcomes, views, *rest = zip(
            *settlements, strict=True
        )
        plain = states.count(State.COMPLETED) == len(set(ids)) == len(ids)
        if plain and all(attempts) and not any(map(any, rest[:3])):  # data, error or cause
            forms, parameters = fold((ids, fences, sequences, attempts, outcomes, views))
            left = {row[0] for row in (yield Statement(_statement("complete", forms), parameters))}
            rest_of = [s for s in settlements if s.id in left] if left else []
            answers = iter((yield from calls.settling(rest_of, calls.PATIENCE)))
            return [next(answers) if each in left else True for each in ids]
    return (yield from calls.settling(settlements, calls.PATIENCE))
