"""Plain admissions and completions, which cost the server about half of what the functions do."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeVar

from duly.model.states import Event, State
from duly.store.port import Admission, Refusal, Settlement
from duly.store.postgres import calls
from duly.store.postgres.calls import Form, as_selects, fold
from duly.store.postgres.schema import LARGE_SIZE, SYNC_COMMIT
from duly.store.sql.script import Script, Statement, load

Item = TypeVar("Item", Admission, Settlement)
Answer = TypeVar("Answer")

_SQL = load("duly.store.postgres", "shortcuts.sql")


class Shortcut:
    """A statement that carries some of a batch's columns, and so fits only some batches.

    Every other column, unless it is `ignored`, must hold its `usual` value throughout. So a field
    that the port gains sends the items that set it to the functions.
    """

    def __init__(
        self,
        name: str,
        columns: Sequence[str],
        usual: Mapping[str, object],
        carried: str,
        ignored: str = "",
    ) -> None:
        self.name = name
        self.carried = carried.split()
        self.pick = itemgetter(*map(columns.index, self.carried))
        others = [each for each in columns if each not in (*self.carried, *ignored.split())]
        self._pick_others = itemgetter(*map(columns.index, others))
        self._usual = [usual[each] for each in others]

    def fits(self, columns: Sequence[tuple[Any, ...]]) -> bool:
        """Whether the statement would leave out nothing that the batch says."""
        usual: int = sum(map(tuple.count, self._pick_others(columns), self._usual))
        return usual == len(columns[0]) * len(self._usual)


_ADMIT = Shortcut(
    "admit",
    calls.ADMISSION,
    Admission._field_defaults,
    carried="id type queue priority owner roles value value_view delay at correlation_id "
    "causation_id trace digest fingerprint ttl",
)
_COMPLETE = Shortcut(
    "complete",
    Settlement._fields,
    {**Settlement._field_defaults, "state": State.COMPLETED, "event": Event.COMPLETED},
    carried="id fence sequence attempt outcome outcome_view",
    ignored="delay at rank failures losses",  # these count only where an operation goes on
)
_DIGEST = calls.ADMISSION.index("digest")
_ID, _ATTEMPT = map(Settlement._fields.index, ("id", "attempt"))


@lru_cache(maxsize=256)
def _text(shortcut: Shortcut, forms: tuple[Form, ...]) -> str:
    patience = f"'{calls.PATIENCE}'"
    keyed = dict(zip(shortcut.carried, forms, strict=True)).get("digest", "null") != "null"
    gate = _SQL["gate with keys" if keyed else "gate without keys"]
    declared = " ".join(f"{name}:{calls.TYPES[name]}" for name in shortcut.carried)
    varying, same = as_selects(declared, forms)
    return _SQL[shortcut.name].format(
        varying=varying,
        same=same,
        patience=patience,
        large_size=LARGE_SIZE,
        sync_commit=SYNC_COMMIT,
        gate=gate.format(patience=patience),
    )


def admitting(admissions: Sequence[Admission]) -> Script[list[Refusal | None]]:
    """Admit. A repeat of the call raises `Contended`, and is then for `calls.admitting`."""
    if admissions and _ADMIT.fits(columns := calls.admission_columns(admissions)):
        digests = list(filter(None, columns[_DIGEST]))
        if len(set(digests)) == len(digests):
            return (yield from _run(_ADMIT, columns, admissions, None, calls.admitting))
    return (yield from calls.admitting(admissions, calls.PATIENCE))


def settling(settlements: Sequence[Settlement]) -> Script[list[bool]]:
    """Settle."""
    columns = list(zip(*settlements, strict=True))
    if (
        columns
        and _COMPLETE.fits(columns)
        and len(set(columns[_ID])) == len(settlements)
        and all(columns[_ATTEMPT])
    ):
        return (yield from _run(_COMPLETE, columns, settlements, True, calls.settling))
    return (yield from calls.settling(settlements, calls.PATIENCE))


def _run(
    shortcut: Shortcut,
    columns: Sequence[Sequence[Any]],
    items: Sequence[Item],
    applied: Answer,
    function: Callable[[Sequence[Item], str], Script[list[Answer]]],
) -> Script[list[Answer]]:
    """Run a shortcut, and the function for the items that it leaves."""
    forms, parameters = fold(shortcut.pick(columns))
    left = {row[0] for row in (yield Statement(_text(shortcut, forms), parameters))}
    if not left:
        return [applied] * len(items)
    answers = iter((yield from function([i for i in items if i.id in left], calls.PATIENCE)))
    return [next(answers) if item.id in left else applied for item in items]
