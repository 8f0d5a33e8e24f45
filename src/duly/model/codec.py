"""Values and outcomes as stored JSON: what goes in comes back as it was made, or is refused."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, RootModel, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, from_json, to_json

from duly.model.differences import deeper_than, differences, is_subclass_of, members
from duly.model.errors import InvalidValue, MalformedValue, ValueTooLarge, Violation
from duly.model.projection import Projection, leaves
from duly.model.schema_traits import Traits
from duly.model.sealed import PREFIX, is_sealed, why_sealed
from duly.model.sensitive import SECRET_TYPES
from duly.model.spared_validators import Spared, without_validators
from duly.model.stored_reader import StoredReader
from duly.model.unset_fields import OuterMarks, mark, read_marked
from duly.model.violations import (
    MAX_DEPTH,
    MAX_VIOLATIONS,
    STRAY,
    not_storable,
    too_deep,
    violations,
)

T = TypeVar("T")

# 1 MiB of data, with room for the field names around it.
MAX_BYTES = 1024 * 1024 + 1024
_NO_FIELD = 'is not a field; check its spelling, or give the model extra="ignore" to drop it'
_NOT_BRACKETS = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^\[\]{}"]+', re.DOTALL)


class Codec(Generic[T]):
    """Checks, writes and reads the value or the outcome of one operation type.

    Stored JSON has tabs at its unset fields, and ends in as many as its level of `Spared`. So JSON
    from anywhere else is parsed and written again before it is stored.
    """

    def __init__(self, annotation: Any, subject: str) -> None:
        self.annotation = annotation
        self.adapter: TypeAdapter[T] = TypeAdapter(annotation)
        self.projection = Projection(annotation)
        self._subject = subject
        self._write = self.adapter.serializer.to_json
        self._readers: dict[int, StoredReader[T] | None] = {}

    @cached_property
    def _reader(self) -> StoredReader[T]:
        self.adapter.rebuild()  # a model may name another that is declared after its operation
        return self._new_reader(self.adapter.validator.validate_json, self.adapter.core_schema)

    @cached_property
    def _outer_marks(self) -> OuterMarks | None:
        """These serve a model whose `vars` are its data, and are written under their names."""
        kind = self.annotation
        is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
        if not is_model or issubclass(kind, RootModel):
            return None
        own_shape = kind.__pydantic_decorators__.model_serializers
        if own_shape or kind.model_config.get("extra") == "allow":
            return None
        return OuterMarks(kind, self._reader.traits)

    @cached_property
    def _read_back(self) -> Callable[[str], T]:
        """Reads as `decode` does. What a plain type has just written has no unknown fields."""
        if self._reader.is_plain and not self._reader.traits.has_serializers:
            return self.adapter.validator.validate_json
        return partial(self._reader.read, whole=False)

    @cached_property
    def _strays(self) -> Literal["forbid"] | None:
        """What becomes of a key that a caller gives and that is no field. `None` asks the model."""
        return "forbid" if self._reader.traits.takes_only_fields else None

    @cached_property
    def allows_none(self) -> bool:
        """Whether `None` is of its type."""
        try:
            return self.decode("null") is None
        except Exception:  # a validator may raise anything
            return False

    @property
    def only_none(self) -> bool:
        """Whether its type is `None` alone."""
        return self.annotation in (None, type(None))

    def parse(self, text: str | bytes, *, only_fields: bool = False) -> T:
        """Read JSON that a user wrote. `only_fields` refuses keys that would be dropped."""
        raw = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        self.check_limits(raw)
        try:
            return self.adapter.validate_json(raw, extra=self._strays if only_fields else None)
        except ValidationError as error:
            found = violations(error, self.projection.quotable(lambda: from_json(raw)))
        found = self._explain_strays(found) if only_fields else found
        malformed = any(v.code == "json_invalid" and not v.field for v in found)
        raise (MalformedValue if malformed else InvalidValue)(self._subject, found)

    def coerce(self, value: object) -> T:
        """Accept an instance of the model, or a mapping of its fields."""
        if type(value) is self.annotation:
            return value  # type: ignore[return-value]
        try:
            return self.adapter.validate_python(value, extra=self._strays)
        except ValidationError as error:
            found = violations(error, self.projection.quotable(lambda: value))
        raise InvalidValue(self._subject, self._explain_strays(found))

    def encode(self, value: T) -> str:
        """Return the JSON to store, having read it back and compared."""
        try:
            if self.projection.has_secret_types:
                raw = self._dump(value)
            else:  # as `_dump` would, without the cost of the call
                raw = self._write(value, by_alias=False, round_trip=True, warnings=False)
        except (ValueError, TypeError, RecursionError):
            raise self._unwritable(value) from None
        if len(raw) > 2 * MAX_DEPTH:
            self.check_limits(raw)
        text = raw.decode()
        try:
            copy: Any = self._read_back(text)
        except Exception:  # a validator may raise anything at input that it did not expect
            pass
        else:
            if (marks := self._outer_marks) and type(value) is self.annotation:
                # Comparing the fields directly is a fifth of the cost of pydantic's own `==`.
                if copy.__dict__ == value.__dict__ or not self._losses(value, copy):
                    return marks.mark(text, value) if marks.needed else text
            elif not self._losses(value, copy):
                return mark(text, value) if self._reader.traits.has_defaults else text
        return self._encode_warily(value, text)

    def encode_plain(self, value: T) -> str:
        """Return JSON with no marks, which its model alone reads back, or refuse the value."""
        text = self.encode(value)
        if text[-1] == "\t" or "\t\t\t" in text:
            message = "its model must accept its own defaults, and what its validators return"
            raise InvalidValue(self._subject, [Violation("", "not_storable", message)])
        return text.replace("\t", "")

    def decode(self, text: str, whole: bool = False) -> T:
        """Read stored JSON, which goes by field names so that changing an alias breaks nothing.

        Raises `UnknownFields` if a stored field goes unread while the model lacks data for one of
        its own, as after a rename. With `whole`, any field that goes unread is enough.
        """
        if "\t" not in text:
            if text.startswith(PREFIX):
                raise why_sealed(text, self._subject)
            return self._reader.read(text, whole)
        if text[-1] != "\t" and (marks := self._outer_marks) and "\t\t\t" not in text:
            value = self._reader.read(text, whole)
            if "\t\t" not in text:
                marks.unset(text, value)
            elif not marks.unset_nested(text, value):
                return read_marked(text, lambda *_: value, whole)
            return value
        levels = range(min(len(text) - len(text.rstrip("\t")), Spared.AFTER_FIELDS), 0, -1)
        reader = next(filter(None, map(self._sparing, levels)), self._reader)
        return read_marked(text, reader.read, whole)

    def answer(self, value: T) -> bytes:
        """Return the JSON that the operation's own caller receives."""
        return self._dump(value, for_caller=True)

    def secrets(self, text: str | None, view: str | None) -> list[str]:
        """Return what the model hides of stored JSON, and what it hid when `view` was made."""
        if text is None or is_sealed(text):
            return []
        data, view = json.loads(text), "null" if is_sealed(view) else view
        hidden_then = set(leaves(data)).difference(leaves(json.loads(view))) if view else ()
        return [*self.projection.secrets(data), *hidden_then]

    def check_limits(self, raw: bytes) -> None:
        """Refuse JSON that is too large or too deep, without parsing it."""
        if len(raw) > MAX_BYTES:
            message = (
                f"its JSON is {len(raw):,} bytes and the limit is 1 MiB; "
                "keep large data elsewhere and pass a pointer to it"
            )
            raise ValueTooLarge(self._subject, [Violation("", "too_large", message)])
        if raw.count(b"{") + raw.count(b"[") > MAX_DEPTH:
            steps = (1 if bracket in b"[{" else -1 for bracket in _NOT_BRACKETS.sub(b"", raw))
            if any(depth > MAX_DEPTH for depth in accumulate(steps)):
                raise InvalidValue(self._subject, [too_deep("")])

    def _explain_strays(self, found: list[Violation]) -> list[Violation]:
        if self._reader.traits.forbids_extras:  # so the refusal may be the model's own
            return found
        return [replace(each, message=_NO_FIELD) if each.code in STRAY else each for each in found]

    def _new_reader(self, validate: Callable[..., T], schema: Any) -> StoredReader[T]:
        return StoredReader(
            validate, Traits(schema), self.adapter, self._dump, self.projection, self._subject
        )

    def _sparing(self, level: int) -> StoredReader[T] | None:
        """The reader for a level, unless the type has no validator of that level."""
        if level not in self._readers:
            self.adapter.rebuild()
            schema = without_validators(self.adapter.core_schema, Spared(level))
            reader = schema and self._new_reader(SchemaValidator(schema).validate_json, schema)
            self._readers[level] = reader
        return self._readers[level]

    def _encode_warily(self, value: T, text: str) -> str:
        """Find a way to store a value that does not read back as it stands, or name its loss."""
        try:
            forms = dict.fromkeys([mark(text, value), mark(text, value, verbatim=True)])
        except ValueError:  # the parser names no field for a number that is too long
            raise self._unwritable(value) from None
        losses: list[list[Violation]] = []
        refusals: list[list[Violation]] = []
        raised = ""
        for level in Spared:
            # What an `after` validator refuses is invalid. Only one that changes data is spared.
            if level and (
                not self._sparing(level) or (level is Spared.AFTER_FIELDS and not losses)
            ):
                continue
            for form in forms:
                try:
                    copy = self.decode(stored := form + "\t" * level)
                except InvalidValue as error:
                    refusals.append(list(error.violations))
                except Exception as error:  # its message may quote the value
                    raised = type(error).__name__
                else:
                    if not (lost := self._losses(value, copy)):
                        return stored
                    losses.append(lost)
        message = f"a validator raised {raised} on reading it back; let it accept its own result"
        broken = [Violation("", "not_storable", message)]
        raise InvalidValue(self._subject, min(losses or refusals or [broken], key=len))

    def _losses(self, value: object, copy: object) -> list[Violation]:
        if is_subclass_of(value, copy):
            message = f"must be exactly {type(copy).__name__}; its subclass would not come back"
            return [Violation("", "not_storable", message)]
        changed = () if copy == value else differences(value, copy)
        return list(map(not_storable, islice(changed, MAX_VIOLATIONS)))

    def _dump(self, value: T, *, for_caller: bool = False) -> bytes:
        if not self.projection.has_secret_types:
            return self._write(
                value, by_alias=for_caller, round_trip=not for_caller, warnings=False
            )
        dump = partial(
            self.adapter.dump_python, by_alias=for_caller, round_trip=not for_caller, warnings=False
        )
        try:
            written = dump(value, mode="json")
        except (ValueError, AttributeError):  # a default that is no secret: `key: SecretStr = ""`
            written = dump(value, mode="json", exclude_defaults=True)
        return to_json(_reveal(dump(value), written), inf_nan_mode="null")

    def _unwritable(self, value: T) -> InvalidValue:
        """Name the fields that cannot be written or parsed again, by trying each alone."""
        found = []
        write = partial(self._write, exclude_defaults=self.projection.has_secret_types)
        for name, item in islice((members(value) or {}).items(), MAX_VIOLATIONS):
            try:
                from_json(write(value, include={name}, warnings=False))
            except (ValueError, TypeError, RecursionError):
                plain = not_storable(str(name))
                found.append(too_deep(plain.field) if deeper_than(item, MAX_DEPTH) else plain)
        return InvalidValue(self._subject, found or [not_storable("")])


def _reveal(data: object, written: Any) -> object:
    """Put what pydantic's secret types hold in `data` where `written` has their asterisks."""
    if isinstance(data, SECRET_TYPES):
        return data.get_secret_value()
    if isinstance(data, dict) and isinstance(written, dict) and len(data) == len(written):
        return dict(zip(written, map(_reveal, data.values(), written.values()), strict=True))
    if isinstance(data, dict) and isinstance(written, dict) and written.keys() < data.keys():
        return {key: _reveal(item, written.get(key, item)) for key, item in data.items()}
    if isinstance(data, list | tuple | set | frozenset) and isinstance(written, list):
        return list(map(_reveal, data, written)) if len(data) == len(written) else written
    return written
