"""The `Sensitive` marker, and the map of where a type keeps sensitive data."""

import dataclasses
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ForwardRef, Literal, TypeAlias, TypeVar, get_args, get_origin

from pydantic import BaseModel, Json, RootModel, Secret, SecretBytes, SecretStr
from pydantic.fields import FieldInfo

from duly.model.credentials import looks_secret
from duly.model.errors import DeclarationError

Mode: TypeAlias = Literal["omit", "hash", "mask", "show"]
STRICTEST_FIRST: tuple[Mode, ...] = get_args(Mode)
SECRET_TYPES = (SecretStr, SecretBytes, Secret)

# Qualifiers that say nothing about a field's JSON form.
_TRANSPARENT = ("Required", "NotRequired", "ReadOnly", "Final")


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


@dataclass(eq=False, slots=True)
class Shape:
    """One place in a type's JSON form. A union has a shape for each of its members."""

    mode: Mode | None = None
    fields: dict[str, list["Shape"]] = field(default_factory=dict)
    items: list["Shape"] = field(default_factory=list)
    open: bool = False  # whether it may hold keys that the type does not name
    secret_type: bool = False
    names: tuple[str, ...] = ()  # an unmarked field's name and aliases that look like a secret's
    also: list["Shape"] = field(default_factory=list)  # what an alias or root model stands for


def shapes_of(annotation: object) -> list[Shape]:
    """Map a type."""
    shapes = _whole(_shapes(annotation, {}))
    # A type that refers to itself is met before it is known what it stands for.
    for shape in reachable(shapes):
        shape.items = _whole(shape.items)
        shape.fields = {name: _whole(children) for name, children in shape.fields.items()}
    return shapes


def _whole(shapes: list[Shape]) -> list[Shape]:
    return list(dict.fromkeys(each for shape in shapes for each in (shape, *shape.also)))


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
    if isinstance(annotation, TypeVar):
        arguments = annotation.__constraints__ or (annotation.__bound__ or Any,)
        origin = typing.Union
    if origin in (typing.Union, types.UnionType) or getattr(origin, "_name", None) in _TRANSPARENT:
        return [shape for member in arguments for shape in _shapes(member, known)]
    if origin is Literal:
        return []
    if isinstance(annotation, str | ForwardRef):  # what cannot be resolved may hold anything
        name = getattr(annotation, "__forward_arg__", annotation)
        named = (found for kind, found in known.items() if getattr(kind, "__name__", "") == name)
        return list(next(named, [Shape("omit")]))
    if hasattr(annotation, "__supertype__"):  # a NewType
        return _shapes(annotation.__supertype__, known)
    base = origin or annotation
    if isinstance(base, type) and issubclass(base, SECRET_TYPES):
        return [Shape("omit", secret_type=True)]
    if _is_mapping(base):
        if arguments and _has_marks(_shapes(arguments[0], known)):
            return [Shape("omit", items=_shapes(arguments[-1], known))]  # its keys are sensitive
        return [Shape(items=_shapes(arguments[-1] if arguments else Any, known), open=True)]
    if base in known or _has_members(base):
        shapes = known[base] if base in known else _named(base, known)
        # A type argument may stand for any member, so its marks apply throughout.
        return shapes + [shape for given in arguments for shape in _anywhere(_shapes(given, known))]
    if arguments:
        return [Shape(items=[shape for item in arguments for shape in _shapes(item, known)])]
    is_open = not isinstance(base, type) or base in (Any, object, list, tuple, set, frozenset)
    return [Shape(open=True)] if is_open and base is not Ellipsis else []


def _is_mapping(base: Any) -> bool:
    if not isinstance(base, type) or hasattr(base, "__total__"):
        return False
    # For a class that is no mapping, `issubclass` goes through every kind of mapping there is.
    is_usual = base in (str, int, float, bool) or BaseModel in base.__mro__
    return (hasattr(base, "keys") or not is_usual) and issubclass(base, Mapping)


def _has_marks(shapes: list[Shape]) -> bool:
    return any(shape.mode not in (None, "show") or shape.names for shape in reachable(shapes))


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
    elif any(mark is Json or type(mark) is Json for mark in marks) and (
        _has_marks(inner) or any(shape.open for shape in reachable(inner))
    ):
        own = [Shape("omit")]  # it is stored as one string, which cannot be hidden in part
    return own + inner


def _field(name: str, info: FieldInfo, known: dict[object, list[Shape]]) -> list[Shape]:
    shapes = _marked(info.annotation, info.metadata, known)
    if any(shape.mode for shape in shapes):
        return shapes
    spellings = (name, info.alias, info.validation_alias, info.serialization_alias)
    names = tuple(str(each) for each in spellings if each and looks_secret(str(each)))
    return [*shapes, Shape(names=names)] if names else shapes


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
    known[base] = [shape]
    if not isinstance(base, type):
        shape.also = _shapes(base.__value__, known)
    else:
        shape.fields = {name: _field(name, info, known) for name, info in fields_of(base).items()}
        config = getattr(base, "model_config", None) or getattr(base, "__pydantic_config__", {})
        shape.open = config.get("extra") == "allow"
        if issubclass(base, RootModel):
            shape.also = shape.fields.pop("root")
        elif issubclass(base, tuple):  # a named tuple is a JSON array
            shape.items = [child for children in shape.fields.values() for child in children]
        for parent in getattr(base, "__orig_bases__", ()):
            given = () if get_origin(parent) is typing.Generic else get_args(parent)
            shape.also += [each for kind in given for each in _anywhere(_shapes(kind, known))]
        decorators = getattr(base, "__pydantic_decorators__", None)
        if decorators and decorators.model_serializers and _has_marks([shape, *shape.also]):
            shape.mode = "omit"  # its own serializer may put a marked field anywhere
    known[base] = [shape, *shape.also]
    return known[base]


def fields_of(base: Any) -> dict[str, FieldInfo]:
    """Return the fields of a model, a dataclass, a `TypedDict` or a named tuple."""
    if base is BaseModel:
        raise DeclarationError(
            "an annotation holds BaseModel itself, which has no fields to store; "
            "name the model, or a union of models"
        )
    if issubclass(base, BaseModel):
        base.model_rebuild(raise_errors=False)
        return dict(base.model_fields)
    if hasattr(base, "__pydantic_fields__"):
        return dict(base.__pydantic_fields__)
    hints = typing.get_type_hints(base, localns={base.__name__: base}, include_extras=True)
    return {name: FieldInfo.from_annotation(hint) for name, hint in hints.items()}
