"""Scripts that call the hot-path functions, with each batch turned into columns."""

from collections.abc import Iterable, Sequence
from typing import Any

from duly.model.states import TERMINAL
from duly.store.port import Admission, Claim, Refusal, Served, Settlement, Verdict
from duly.store.sql.script import Script, Statement

_NO_KEY = (None, None, None)


def _call(function: str, types: str) -> str:
    casts = ", ".join(f"${n}::{name}" for n, name in enumerate(types.split(), start=1))
    return f"SELECT * FROM duly.{function}({casts})"


_ADMIT = _call(
    "admit",
    "text uuid[] text[] text[] int[] text[] text[] text[] text[] bigint[] bigint[] uuid[] uuid[] "
    "bool[] text[] text[] text[] text[] bigint[]",
)
_SETTLE = _call(
    "settle",
    "text bool[] uuid[] int[] int[] int[] text[] text[] text[] text[] text[] text[] text[] text[] "
    "bigint[] bigint[] int[] int[] int[]",
)
_CLAIM = _call("claim", "int bigint text bool text[] int[] int[] bigint[]")
_RENEW = _call("renew", "bigint uuid[] int[]")
UPCOMING = _call("upcoming", "text[] bigint int")


def _columns(columns: Iterable[Sequence[Any]]) -> list[list[Any] | None]:
    return [None if c[0] is None and c.count(None) == len(c) else list(c) for c in columns]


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
    *plain, keys = zip(*admissions, strict=True)
    keyed = _columns(zip(*(k or _NO_KEY for k in keys), strict=True)) if any(keys) else _NO_KEY
    for place, verdict, holder in (yield Statement(_ADMIT, (patience, *_columns(plain), *keyed))):
        refusals[place] = Refusal(Verdict(verdict), holder)
    return refusals


def settling(settlements: Sequence[Settlement], patience: str | None) -> Script[list[bool]]:
    """Settle. Follow-ups take a second statement, and so need a transaction around the script."""
    applied = [True] * len(settlements)
    if settlements:
        *plain, follow_ups = zip(*settlements, strict=True)
        terminals = [s.state in TERMINAL for s in settlements]
        passed_over = yield Statement(_SETTLE, (patience, terminals, *_columns(plain)))
        for place, repeated in passed_over:
            applied[place] = repeated
        if any(follow_ups):
            stale = {place for place, _ in passed_over}
            yield from admitting(
                [a for n, a in enumerate(follow_ups) if a and n not in stale], None
            )
    return applied


def claiming(
    served: Sequence[Served], count: int, lease: int, data: str, last_try: bool
) -> Script[list[Claim]]:
    """Claim."""
    if not served:
        return []
    columns = _columns(zip(*served, strict=True))
    return list(
        map(Claim._make, (yield Statement(_CLAIM, (count, lease, data, last_try, *columns))))
    )


def renewing(leases: Sequence[tuple[str, int]], lease: int) -> Script[list[bool]]:
    """Renew."""
    held = [True] * len(leases)
    if leases:
        for (place,) in (yield Statement(_RENEW, (lease, *_columns(zip(*leases, strict=True))))):
            held[place] = False
    return held
