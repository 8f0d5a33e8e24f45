"""Keeps, in stored JSON, which fields of a model its caller left unset: writes and reads `marks`."""

import dataclasses
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from types import UnionType
from typing import (
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import BaseModel, RootModel, Secret, TypeAdapter
from pydantic_core import from_json, to_json, to_jsonable_python

from duly.model.errors import InvalidValue
from duly.model.marks import INNER, OUTER, VERBATIM
from duly.model.schema_traits import Traits

T = TypeVar("T")
_Pair: TypeAlias = tuple[object, dict[str, Any]]

# While JSON is parsed, a mark is an ending of its key that no data can have.
_UNSET, _DEFAULT = (secrets.token_hex(16) for _ in range(2))
_ENDINGS = (_UNSET, _DEFAULT)
_CONTAINERS = (dict, list)
_SCALARS = frozenset((str, int, float, bool, type(None), datetime))
_FEW = 16
_EMPTY = (list, dict, set, tuple, frozenset)


class OuterMarks:
    """Marks the JSON of a model without parsing it, wherever a field's name says which is meant."""

    def __init__(self, model: type[BaseModel], traits: Traits) -> None:
        fields = model.model_fields if traits.has_inner_defaults else {}
        self._holders = [name for name, it in fields.items() if not _is_scalar(it.annotation)]
        self._keys_are_names = traits.can_forbid and not (
            traits.has_aliases or traits.has_serializers
        )
        optional = (
            name for name, it in model.model_fields.items() if not (it.is_required() or it.exclude)
        )
        self._keys = [(name, f'"{name}":', f'"{name}{OUTER}') for name in optional]
        self.needed = bool(self._holders or self._keys)

    def mark(self, text: str, value: Any) -> str:
        """Return `text`, which is the JSON of `value`, with its marks."""
        for name in self._holders:
            if _kind_of(type(value.__dict__.get(name))):  # type: ignore[arg-type]
                return self._mark_nested(text, value) or mark(text, value)
        given, marked, length = value.__pydantic_fields_set__, text, len(text)
        for name, key, marked_key in self._keys:
            if name not in given:
                marked = marked.replace(key, marked_key)
                length += 1
        # A dict in it may have a key of the same name.
        return marked if len(marked) == length else mark(text, value)

    def unset(self, text: str, value: Any) -> None:
        """Leave unset in `value`, which was read from `text`, what the caller did."""
        given = value.__pydantic_fields_set__
        for name, _, marked_key in self._keys:
            if marked_key in text:
                given.discard(name)

    def unset_nested(self, text: str, value: Any) -> bool:
        """As `unset`, for marks at any depth. `False` if only parsing can tell whose they are."""
        models: list[tuple[set[str], _Shape]] = []
        if not (self._keys_are_names and _nested_models(value, models)):
            return False
        marked = {part[part.rfind('"') + 1 :] for part in text.split(INNER)[:-1]}
        for name in marked:
            if f'"{name}":' in text:
                return False
        for given, _ in models:
            given -= marked
        return True

    def _mark_nested(self, text: str, value: Any) -> str | None:
        """`None` unless each name that is unset in one place is so wherever it is a key."""
        models: list[tuple[set[str], _Shape]] = []
        if not (self._keys_are_names and _nested_models(value, models)):
            return None
        length = len(text)
        for given, shape in models:
            for name in shape.optional - given:
                text = text.replace(f'"{name}":', f'"{name}{INNER}')
                length += 2
        return text if len(text) == length else None


class _Shape(NamedTuple):
    """The names of a model's fields that have defaults, and of those that may hold models."""

    optional: frozenset[str]
    holders: tuple[str, ...]


def _nested_models(value: Any, found: list[tuple[set[str], _Shape]]) -> bool:
    """Collect the set fields of each model in a value, and say whether all are of the usual kind."""
    if shape := _shape_of(type(value)):  # type: ignore[arg-type]
        found.append((value.__pydantic_fields_set__, shape))
        if not shape.holders:
            return True
        items: Iterable[object] = map(value.__dict__.get, shape.holders)
    elif (kind := _kind_of(type(value))) is Sequence or kind is Mapping:  # type: ignore[arg-type]
        items = value if kind is Sequence else value.values()
    else:
        return kind is None
    for item in items:
        # Each name costs a pass over the text, so parsing is cheaper for many models.
        if type(item) not in _SCALARS and (len(found) > _FEW or not _nested_models(item, found)):
            return False
    return True


@lru_cache(maxsize=1024)
def _shape_of(kind: type) -> _Shape | None:
    """`None` for anything but a model that writes each of its fields."""
    if not issubclass(kind, BaseModel) or issubclass(kind, RootModel):
        return None
    fields = kind.model_fields
    if any(it.exclude or it.exclude_if for it in fields.values()):
        return None
    optional = frozenset(name for name, it in fields.items() if not it.is_required())
    return _Shape(optional, tuple(n for n, it in fields.items() if not _is_scalar(it.annotation)))


def _is_scalar(annotation: Any) -> bool:
    if get_origin(annotation) in (Union, UnionType):
        return all(map(_is_scalar, get_args(annotation)))
    return isinstance(annotation, type) and annotation in _SCALARS


def mark(text: str, value: object, verbatim: bool = False) -> str:
    """Mark the JSON of any value. With `verbatim`, fixed defaults are to be read unvalidated."""
    data, changed = from_json(text), False
    for record, stored in _records(value, data, []):
        endings = dict.fromkeys(_unset(record), _UNSET)
        if verbatim:
            endings.update(dict.fromkeys(_at_default(record), _DEFAULT))
        if endings:
            _rename(stored, {name: name + ending for name, ending in endings.items()})
            changed = True
    if not changed:
        return text
    return _write(data).replace(f'{_UNSET}":', INNER).replace(f'{_DEFAULT}":', VERBATIM)


def read_marked(text: str, read: Callable[[str, bool], T], whole: bool) -> T:
    """Read JSON with any marks by `read`, and leave unset what the caller did."""
    tagged = text.replace(OUTER, INNER).replace(INNER, f'{_UNSET}":')
    data = from_json(tagged.replace(VERBATIM, f'{_DEFAULT}":'))
    value = _read_defaults(data, read, whole) if VERBATIM in text else None
    value = read(text, whole) if value is None else value
    for record, stored in _records(value, data, []):
        if given := getattr(record, "__pydantic_fields_set__", None):
            for key in stored:
                if key.endswith(_ENDINGS):
                    given.discard(key[: -len(_UNSET)])
    return value


def _read_defaults(data: object, read: Callable[[str, bool], T], whole: bool) -> T | None:
    """Read it without its verbatim defaults, then put those in. `None` if one is now required."""
    try:
        value = read(_write(_plain(data, defaults=False)), whole)
    except InvalidValue as error:
        if any(violation.code == "missing" for violation in error.violations):
            return None
        raise
    found = [
        (record, stored, key)
        for record, stored in _records(value, data, [])
        for key in stored
        if key.endswith(_DEFAULT)
    ]
    # One that is no longer a field is read with the rest: through an alias, or as unknown.
    if gone := [(it, key) for record, it, key in found if _name(key) not in _fields(record)]:
        for stored, key in gone:
            _rename(stored, {key: _name(key) + _UNSET})
        return _read_defaults(data, read, whole)
    for record, stored, key in found:
        _put_default(record, _name(key), _plain(stored[key], defaults=True))
    return value


def _put_default(record: object, name: str, stored: object) -> None:
    """Give a field the default that the caller had, if a deploy has changed it since."""
    field = _fields(record)[name]
    today = to_jsonable_python(getattr(record, name), by_alias=False, serialize_unknown=True)
    if today == stored or getattr(field, "exclude", False):
        return
    try:
        is_model = isinstance(record, BaseModel)
        kind = field.annotation if is_model else get_type_hints(type(record))[name]
        stored = TypeAdapter(kind).validate_json(to_json(stored), by_alias=False, by_name=True)
    except (ValueError, TypeError, NameError):
        pass  # it was never of its field's type, like the `None` of `n: int = None`
    object.__setattr__(record, name, stored)


def _records(value: Any, data: Any, found: list[_Pair]) -> list[_Pair]:
    """Pair each model and dataclass in a value with its object in the parsed JSON."""
    kind = _kind_of(type(value))  # type: ignore[arg-type]
    pairs: Iterable[tuple[object, object]] = ()
    if kind is RootModel or kind is Secret:
        return _records(value.root if kind is RootModel else value.get_secret_value(), data, found)
    if kind is BaseModel and type(data) is dict:
        found.append((value, data))
        for key, item in data.items():
            if type(item) in _CONTAINERS:
                _records(getattr(value, _name(key), None), item, found)
    elif kind is Sequence and type(data) is list:
        pairs = zip(value, data, strict=False)
    elif kind is Mapping and type(data) is dict and len(value) == len(data):
        # JSON spells keys that are not text in their order.
        held = map(value.get, data) if value.keys() == data.keys() else value.values()
        pairs = zip(held, data.values(), strict=True)
    for member, item in pairs:
        if type(item) in _CONTAINERS:
            _records(member, item, found)
    return found


@lru_cache(maxsize=1024)  # `isinstance` is slow for each of these
def _kind_of(kind: type) -> type | None:
    """A dataclass counts as a model. A set has no order by which to pair its members."""
    if dataclasses.is_dataclass(kind):
        return BaseModel
    if issubclass(kind, str | bytes):
        return None
    kinds = (RootModel, Secret, BaseModel, Sequence, Mapping)
    return next((each for each in kinds if issubclass(kind, each)), None)


def _fields(record: Any) -> Mapping[str, Any]:
    if isinstance(record, BaseModel):
        return type(record).model_fields
    return {field.name: field for field in dataclasses.fields(record)}


def _unset(record: object) -> Iterable[str]:
    given = getattr(record, "__pydantic_fields_set__", None)
    return () if given is None else record.__dict__.keys() - given


def _at_default(record: object) -> Iterator[str]:
    """Yield the unset fields that hold a fixed default. A dataclass cannot tell what was set."""
    fields = _fields(record)
    for name in fields.keys() - getattr(record, "model_fields_set", ()):
        factory = fields[name].default_factory
        kind = getattr(fields[name], "annotation", None) or getattr(fields[name], "type", None)
        if get_origin(kind) is Literal and fields[name].default in get_args(kind):
            continue  # it is valid, and may be the tag of a union
        if getattr(record, name) == (factory() if factory in _EMPTY else fields[name].default):
            yield name


def _name(key: str) -> str:
    return key.removesuffix(_UNSET).removesuffix(_DEFAULT)


def _rename(stored: dict[str, Any], names: Mapping[str, str]) -> None:
    items = [(names.get(key, key), item) for key, item in stored.items()]
    stored.clear()
    stored.update(items)


def _plain(data: object, defaults: bool) -> object:
    if isinstance(data, dict):
        kept = (key for key in data if defaults or not key.endswith(_DEFAULT))
        return {_name(key): _plain(data[key], defaults) for key in kept}
    return [_plain(item, defaults) for item in data] if isinstance(data, list) else data


def _write(data: object) -> str:
    return to_json(data).decode()


def agrees(given: object, text: str) -> bool:
    """Whether plain data says what stored JSON does, leaving out only fields that were unset."""
    for marked in (OUTER, INNER, VERBATIM):
        text = text.replace(marked, f'{_UNSET}":')
    return _agree(given, from_json(text))


def _agree(given: object, stored: object) -> bool:
    if isinstance(given, dict) and isinstance(stored, dict):
        fields = {key.removesuffix(_UNSET): item for key, item in stored.items()}
        return all(key in given or key.endswith(_UNSET) for key in stored) and all(
            key in fields and _agree(item, fields[key]) for key, item in given.items()
        )
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) == len(stored) and all(map(_agree, given, stored))
    return given == stored and isinstance(given, bool) == isinstance(stored, bool)
