"""The last-writer-wins register."""

import json
import re
from typing import Any

from duly.crdt.base import Crdt
from duly.crdt.dots import Path
from duly.crdt.text import is_text, to_text

_STAMPED = re.compile(r"-?[0-9]{1,19} (.+)")


class LWWRegister(Crdt):
    """One JSON value. A write beats all that it has seen; the clocks decide between concurrent ones."""

    kind = "LWWRegister"

    def set(self, value: object) -> None:
        """Replace the value."""
        self._replace(value, self._path)

    @property
    def value(self) -> Any:
        """The value, or None before the first write."""
        writes = self._writes()
        return json.loads(max(writes)[2]) if writes else None

    def __repr__(self) -> str:
        return f"<LWWRegister {self.value!r}>"

    def _replace(self, value: object, replaced: Path) -> None:
        # Passing the stamps seen also beats what they beat, should that arrive later.
        stamp = max([self._dots.now(), *(write[0] + 1 for write in self._writes())])
        text = f"{min(stamp, 2**63)} {to_text(value)}"
        self._dots.write((*self._path, "v"), text, self._dots.under(replaced))

    def _writes(self) -> list[tuple[int, object, str]]:
        split = (
            (dot, text.split(" ", 1)) for dot, text in self._dots.at((*self._path, "v")).items()
        )
        return [(int(stamp), dot, value) for dot, (stamp, value) in split]

    @classmethod
    def _accepts(cls, path: Path, text: str) -> bool:
        stamped = _STAMPED.fullmatch(text)
        return path == ("v",) and stamped is not None and is_text(stamped[1])
