"""Loads the Lua scripts in `lua/`, each with the parts of `lua/prelude/` that its second line needs.

Of those parts it keeps only the unindented `local` definitions that the script uses.

Tuples reach Lua as lists. A script names their fields as Python does, and loading puts positions in
their place: `head[Head.fence]` becomes `head[5]`, and `Head{...}`, with a `field = value,` on each
line, becomes a list in the class's order.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from duly.model.time import NEVER
from duly.store.capacity import LARGE
from duly.store.controls import BUCKETS, PASSES, RECHECK, RESERVED, Control, Gate
from duly.store.formats import FORMAT
from duly.store.inbox import StoredSignal
from duly.store.port import Admission, Key, Served, Settlement
from duly.store.redis.heads import Entry, Head
from duly.store.schedules import ScheduleRow
from duly.store.unchecked import Placement

_NEEDS = "-- needs:"
_FIELDS: Mapping[str, Sequence[str]] = {
    kind.__name__: kind.__match_args__
    for kind in (
        Admission,
        Key,
        Served,
        Settlement,
        Placement,
        StoredSignal,
        Gate,
        Control,
        Entry,
        Head,
        ScheduleRow,
    )
}
_NUMBERS = {
    "FORMAT": FORMAT, "NEVER": NEVER, "BUCKETS": BUCKETS, "PASSES": PASSES, "RECHECK": RECHECK,
    "RESERVED": RESERVED, "LARGE": LARGE,
}  # fmt: skip
_FIELD = re.compile(rf"\b({'|'.join(_FIELDS)})\.(\w+)")
_TABLE = re.compile(rf"\b({'|'.join(_FIELDS)})\{{\n((?: *\w+ = .*,\n)+) *\}}")

_COMMENT = re.compile(r"^ *--.*\n", re.MULTILINE)
_STATEMENT = re.compile(r"^(?=\w)(?!end\b|else)", re.MULTILINE)  # where one begins, unindented
_DEFINITION = re.compile(r"local (?:function )?(\w+(?:, \w+)*)")
_NAME = re.compile(r"\w+")


class LuaScript(NamedTuple):
    """A script's whole text, the name that Redis knows it by, and whether it may write."""

    text: str
    sha: str
    writes: bool


@cache
def load_script(name: str) -> LuaScript:
    """Load a script.

    Its first line, `#!lua`, makes a full or read-only Redis refuse it before it starts, and never
    halfway.
    """
    folder = files("duly.store.redis") / "lua"
    flags, second, body = (folder / f"{name}.lua").read_text("utf-8").split("\n", 2)
    needs = second.removeprefix(_NEEDS).split() if second.startswith(_NEEDS) else []
    if "heads" in needs:  # which keeps fair lanes and failures in step
        at = needs.index("heads")
        needs[at:at] = "fair", "failures"
    if "admission" in needs:  # which lists operations by their owners
        needs.insert(needs.index("admission"), "lists")
    prelude = [(folder / "prelude" / f"{part}.lua").read_text("utf-8") for part in needs]
    text = "\n".join([flags, _with_what_it_uses(body, "".join(prelude))])
    text = _FIELD.sub(_position, _TABLE.sub(_in_order, text))
    text = re.sub(rf"\b(?:{'|'.join(_NUMBERS)})\b", lambda name: str(_NUMBERS[name[0]]), text)
    sha = hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()
    return LuaScript(text, sha, "no-writes" not in flags)


def _with_what_it_uses(body: str, prelude: str) -> str:
    """Leave out each definition that nothing names, since Lua would make it anew in every run."""
    kept, used = [body], set(_NAME.findall(_COMMENT.sub("", body)))
    for statement in reversed(_STATEMENT.split(_COMMENT.sub("", prelude))):
        defined = _DEFINITION.match(statement)
        if not defined or not used.isdisjoint(defined[1].split(", ")):
            kept.append(statement)
            used.update(_NAME.findall(statement))
    return "".join(reversed(kept))


def _position(field: re.Match[str]) -> str:
    return str(_FIELDS[field[1]].index(field[2]) + 1)


def _in_order(table: re.Match[str]) -> str:
    values = dict(line.strip().split(" = ", 1) for line in table[2].splitlines())
    fields = _FIELDS[table[1]]
    if odd := values.keys() ^ set(fields):
        raise ValueError(f"{table[1]} has other fields in Lua than in Python: {sorted(odd)}")
    return "\n".join(["{", *(values[field] for field in fields), "}"])
