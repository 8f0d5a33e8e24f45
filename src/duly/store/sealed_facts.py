"""Encrypts those facts of a JSON object that are the user's, and leaves Duly's own readable.

They move together under the name `SEALED_FACTS`. Where a reader expects one, a stand-in stays.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from duly.model.keyring import Keyring
from duly.model.scrub import screened
from duly.model.sealed import ENCRYPTED, SEALED_FACTS, Bound, is_sealed, stand_in

# These errors say only who stopped an operation, and a process without keys must read that too.
_OWN_ERRORS = ("stopping.", "operation.cancelled", "workflow.cancelling")


class Facts(NamedTuple):
    """The `names` that are private in one kind of object."""

    part: Bound
    names: tuple[str, ...]

    def private(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return the facts that are the user's, and still clear."""
        if SEALED_FACTS in data or _is_own(data):
            return {}
        return {name: it for name in self.names if (it := data.get(name)) and not _is_own(it)}

    def sealed(self, keyring: Keyring, data: Mapping[str, Any], subject: str) -> Mapping[str, Any]:
        """The same facts give the same result, since a store recognises a repeat by its data."""
        if not (private := self.private(data)):
            return data
        stand_ins = _stand_ins(private, ENCRYPTED)
        clear = {name: it for name, it in data.items() if name in stand_ins or name not in private}
        text = keyring.seal_repeatably(json.dumps(private), self.part, subject)
        return clear | stand_ins | {SEALED_FACTS: text}

    def opened(self, keyring: Keyring, data: Mapping[str, Any], subject: str) -> Mapping[str, Any]:
        """Undo `sealed`. If the facts do not decrypt, their stand-ins say why."""
        if SEALED_FACTS not in data:
            return data
        text = keyring.try_open(data[SEALED_FACTS], self.part, subject)
        if is_sealed(text):
            return {**data, **_stand_ins(data, stand_in(text))}
        clear = {name: it for name, it in data.items() if name != SEALED_FACTS}
        return clear | screened(json.loads(text))

    def seal(self, keyring: Keyring, text: str | None, subject: str) -> str | None:
        """As `sealed`, for JSON text."""
        if text is None or not any(f'"{name}"' in text for name in self.names):
            return text
        data = json.loads(text)
        return text if (new := self.sealed(keyring, data, subject)) is data else _dumps(new)

    def open(self, keyring: Keyring, text: str | None, subject: str) -> str | None:
        """As `opened`, for JSON text."""
        if text is None or f'"{SEALED_FACTS}":' not in text:
            return text
        return _dumps(self.opened(keyring, json.loads(text), subject))


RECORD = Facts(Bound.FACTS, ("reply", "error", "traceback"))
ERROR = Facts(Bound.ERROR, ("message",))
AUDIT = Facts(Bound.AUDIT, ("key", "filter", "sink"))
CONTROL = Facts(Bound.CONTROL, ("key",))


def _is_own(error: object) -> bool:
    return isinstance(error, Mapping) and str(error.get("code")).startswith(_OWN_ERRORS)


def _stand_ins(facts: Mapping[str, Any], text: str) -> dict[str, Any]:
    found: dict[str, Any] = {name: text for name in ("message", "key") if name in facts}
    if "error" in facts:
        found["error"] = facts["error"] | {"message": text}
    return found


def _dumps(data: Mapping[str, Any]) -> str:
    return json.dumps(data, separators=(",", ":"))
