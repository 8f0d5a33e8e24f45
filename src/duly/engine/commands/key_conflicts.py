"""Recognises a repeat under a key, where one request had the type's code and the other had not.

Their fingerprints may differ for the same value, so a conflict is judged again by what is stored.
"""

import json
from collections.abc import Sequence
from typing import Any

from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.session import Session
from duly.model.keys import fingerprint
from duly.model.options import Options
from duly.model.sealed import Bound, require_clear
from duly.model.unset_fields import agrees
from duly.store.port import Admission, Refusal, Stored, Verdict

_PAGE = 200


async def reconciled(
    session: Session,
    spec: OperationSpec | None,
    admissions: Sequence[Admission],
    answers: list[Admission | Refusal],
) -> list[Admission | Refusal]:
    """Return the answers, with each conflict that is none as a repeat."""
    store = session.store
    conflicts = [at for at, answer in enumerate(answers) if answer.verdict is Verdict.CONFLICT]
    for start in range(0, len(conflicts), _PAGE):
        ids = list({answers[at].id for at in conflicts[start : start + _PAGE]})
        payloads, found = await store.payloads(ids), await store.read(ids)
        # A worker may have rewritten a value between those two reads.
        if spec and (placed := [it.id for it in found.values() if not _unchecked(it)]):
            payloads |= await store.payloads(placed)
        for at in conflicts[start : start + _PAGE]:
            first = answers[at].id
            text = payloads[first].value if first in found and first in payloads else None
            require_clear(text, Bound.VALUE.describe(first))
            if text is None or not _same(spec, admissions[at], found[first], text, store.hash_key):
                return answers  # the call raises at its first conflict
            answers[at] = Refusal(Verdict.REPLAYED, first)
    return answers


def _same(
    spec: OperationSpec | None, new: Admission, first: Stored, text: str, hash_key: bytes
) -> bool:
    if spec is None:
        return agrees(json.loads(new.value or "null"), text)
    read: Any = spec.values.parse if _unchecked(first) else spec.values.decode
    try:
        return new.key is not None and fingerprint(read(text), hash_key) == new.key.fingerprint
    except Exception:  # a validator may raise anything
        return False


def _unchecked(stored: Stored) -> bool:
    return Options.load(stored.options).asked is not None
