"""The `Sensitive` marker, and the map of where a type keeps sensitive data."""

import dataclasses
import re
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeAlias, get_args, get_origin

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr

from duly.model.errors import DeclarationError

Mode: TypeAlias = Literal["omit", "hash", "mask", "show"]
STRICTEST_FIRST: tuple[Mode, ...] = get_args(Mode)
SECRET_TYPES = (SecretStr, SecretBytes, Secret)

_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret(?!ar)|token(?!iz|is)|credential|apikey|privatekey|accesskey"
    r"|authorization|^pwd$"
)


@dataclass(frozen=True, slots=True)
class Sensitive:
    """Marks a field, as `Annotated[str, Sensitive("mask")]`, wherever Duly shows its data.

    `omit` leaves it out, `mask` keeps at most its last four characters, and `hash` gives a keyed
    hash that is equal for equal data. `show` exempts a field whose name looks like a secret's.
    """

    mode: Mode = "omit"

    def __post_init__(self) -> None:
        if self.mode not in STRICTEST_FIRST:
            raise DeclarationError(
                f"Sensitive takes one of {', '.join(STRICTEST_FIRST)}, not {self.mode!r}"
            )


@lru_cache(maxsize=4096)
def named_like_secret(name: str) -> bool:
    """Whether a field or key is called something like a password, token or secret."""
    return _SECRET_NAME.search(re.sub(r"[^a-z0-9]", "", name.lower())) is not None


@dataclass(eq=False, slots=True)
class Shape:
    """One place in a type's JSON form. A union has a shape for each of its members."""

    mode: Mode | None = None
    fields: dict[str, list["Shape"]] = field(default_factory=dict)
    items: list["Shape"] = field(default_factory=list)
    open: bool = False  # whether it may hold keys that the type does not name
    secret_type: bool = False


def shapes_of(annotation: object) -> list[Shape]:
    """Map a type."""
    return _shapes(annotation, {})


def reachable(shapes: list[Shape]) -> Iterator[Shape]:
    """Yield each shape in or below `shapes`, once."""
    seen: set[Shape] = set()
    stack = list(shapes)
    while stack:
        shape = stack.pop()
        if shape not in seen:
            seen.add(shape)
            yield shape
            stack += shape.items
            stack += (child for children in shape.fields.values() for child in children)


def _shapes(annotation: Any, known: dict[object, list[Shape]]) -> list[Shape]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _marked(arguments[0], arguments[1:], known)
    if origin in (typing.Union, types.UnionType, typing.Required, typing.NotRequired):
        return [shape for member in arguments for shape in _shapes(member, known)]
    if origin is Literal:
        return []
    if hasattr(annotation, "__supertype__"):  # a NewType
        return _shapes(annotation.__supertype__, known)
    base = origin or annotation
    if isinstance(base, type) and issubclass(base, SECRET_TYPES):
        return [Shape("omit", secret_type=True)]
    if isinstance(base, type) and issubclass(base, Mapping) and not hasattr(base, "__total__"):
        return [Shape(items=_shapes(arguments[-1] if arguments else Any, known), open=True)]
    if base in known or _has_members(base):
        shapes = known[base] if base in known else _named(base, known)
        # A type argument may stand for any member, so its marks apply throughout.
        return shapes + [shape for given in arguments for shape in _anywhere(_shapes(given, known))]
    if arguments:
        return [Shape(items=[shape for item in arguments for shape in _shapes(item, known)])]
    is_open = not isinstance(base, type) or base in (Any, object, list, tuple, set, frozenset)
    return [Shape(open=True)] if is_open and base is not Ellipsis else []


def _anywhere(shapes: list[Shape]) -> list[Shape]:
    holder = Shape(items=list(shapes))
    holder.items.append(holder)
    return [holder, *(shape for shape in shapes if shape.mode is None)]


def _marked(annotation: Any, marks: Any, known: dict[object, list[Shape]]) -> list[Shape]:
    own = [Shape(mark.mode) for mark in marks if isinstance(mark, Sensitive)]
    own += [Shape("omit") for mark in marks if mark is Sensitive]
    inner = _shapes(annotation, known)
    if own:  # a mark overrides the default of a Secret type
        inner = [Shape(secret_type=True) if shape.secret_type else shape for shape in inner]
    return own + inner


def _has_members(base: Any) -> bool:
    return (
        type(base).__name__ == "TypeAliasType"
        or (isinstance(base, type) and issubclass(base, BaseModel))
        or dataclasses.is_dataclass(base)
        or hasattr(base, "__total__")
        or hasattr(base, "_fields")
    )


def _named(base: Any, known: dict[object, list[Shape]]) -> list[Shape]:
    """Map a type that has a name, and so may refer to itself."""
    shape = Shape()
    shapes = known[base] = [shape]
    if not isinstance(base, type):
        shapes += _shapes(base.__value__, known)
    elif issubclass(base, BaseModel):
        base.model_rebuild(raise_errors=False)
        for name, info in base.model_fields.items():
            shape.fields[name] = _marked(info.annotation, info.metadata, known)
        shape.open = base.model_config.get("extra") == "allow"
        if issubclass(base, RootModel):
            shapes += shape.fields.pop("root")
    else:
        for name, hint in typing.get_type_hints(base, include_extras=True).items():
            shape.fields[name] = _shapes(hint, known)
            if issubclass(base, tuple):  # a named tuple is a JSON array
                shape.items += shape.fields[name]
                shape.items += [Shape("omit")] if named_like_secret(name) else []
    return shapes
