"""Stores operations of a type whose code is elsewhere. `worker/intake.py` applies that code."""

import dataclasses
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from duly.engine.commands import joining
from duly.engine.commands.admit import EPHEMERAL, Admitted, Request, key_for, store_all
from duly.engine.commands.key_conflicts import reconciled
from duly.engine.runtime.catalog import catalog, describe
from duly.engine.runtime.runtime import Runtime
from duly.engine.support import traces
from duly.engine.support.current import current_attempt
from duly.model.caller import Caller, dump_roles
from duly.model.codec import Codec
from duly.model.declared import DeclaredType
from duly.model.errors import InvalidValue, Misuse, NotFound, Violation, misnamed
from duly.model.ids import new_id
from duly.model.keys import json_fingerprint, reference_digest
from duly.model.options import Asked
from duly.model.sensitive import SECRET_TYPES
from duly.model.states import OWN_TYPES
from duly.store.port import Admission, Hint
from duly.store.unchecked import unchecked_lane

# Only the type's code knows what is sensitive in a value, so all of it is.
UNSHOWN = '"(hidden until a worker has checked it)"'
_FRESH = 10  # seconds for which what workers have published is not read again
_JSON = Codec[Any](Any, "the value")


async def known_type(runtime: Runtime, name: str, remote: Caller | None = None) -> DeclaredType:
    """Return a type that may be asked for by name, or refuse the name with the nearest such.

    A `remote` caller reaches the types that have a deferred route, unless it is an operator with
    no tenant. Duly's own types are out of everybody's reach, since their features check more.
    """
    whole = remote is None or ("operator" in remote.roles and remote.tenant is None)

    def reaches(name: str, it: DeclaredType) -> bool:
        return name not in OWN_TYPES and (whole or it.routed)

    found = await _find(runtime, name)
    if found is None or not reaches(name, found):
        others = [each for each, it in (await catalog(runtime)).items() if reaches(each, it)]
        raise _unknown(name, others, whole)
    if found.ephemeral:
        raise Misuse(EPHEMERAL.format(name))
    return found


async def _find(runtime: Runtime, name: str) -> DeclaredType | None:
    if spec := runtime.specs.get(name):
        return describe(spec)
    seen = (await runtime.session()).cached(_find, dict[str, tuple[float, DeclaredType]])
    if name not in seen or time.monotonic() - seen[name][0] > _FRESH:
        seen.clear()
        seen |= {each: (time.monotonic(), it) for each, it in (await catalog(runtime)).items()}
    return seen[name][1] if name in seen else None


def _unknown(name: str, others: list[str], whole: bool) -> NotFound:
    if not whole:
        error = misnamed("operation", name[:200], others, "you may ask for")
        return NotFound(f"{error} (a type with no deferred route is for operators with no tenant)")
    if name in OWN_TYPES:
        return NotFound(f'"{name}" is Duly\'s own type; use {OWN_TYPES[name]}')
    if not others:
        return NotFound(
            f'no operation named "{name[:200]}", as no worker has published a type to this store; '
            "check the store's URL, and start a worker once"
        )
    return misnamed("operation", name[:200], others, "workers declare")


def as_json(value: object) -> str:
    """Write a value as JSON, with no model to go by."""
    try:
        text = json.dumps(
            value, default=_plain, allow_nan=False, ensure_ascii=False, separators=(",", ":")
        )
        raw = text.encode()
    except (TypeError, ValueError, RecursionError):
        message = "must be data that JSON can hold, such as a dict of text, numbers and times"
        raise InvalidValue("the value", [Violation("", "not_storable", message)]) from None
    _JSON.check_limits(raw)
    return text


def _plain(item: Any) -> object:
    """Pydantic alone would write asterisks for a secret."""
    if isinstance(item, SECRET_TYPES):
        return item.get_secret_value()
    if isinstance(item, BaseModel):
        return item.model_dump(by_alias=True, round_trip=True)
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return list(item) if isinstance(item, set | frozenset) else to_jsonable_python(item)


def read_all(values: Sequence[object], read: Callable[[object], Any], name: str) -> list[Any]:
    """Read each value of a list, or say which one is the first that is wrong."""
    done = []
    for index, value in enumerate(values):
        try:
            done.append(read(value))
        except InvalidValue as error:
            found = [
                Violation(f"{index}.{each.field}".rstrip("."), each.code, each.message)
                for each in error.violations
            ]
            raise type(error)(f'the list of values for "{name}"', found) from None
    return done


async def admit_unchecked(
    runtime: Runtime,
    name: str,
    declared: DeclaredType,
    caller: Caller,
    requests: Sequence[Request],
    connection: object,
) -> list[Admitted]:
    """Store requests whose values are JSON, where no claim takes them until they are checked."""
    session = await runtime.session()
    correlation_id = causation_id = None
    if parent := current_attempt.get():
        causation_id = parent.claim.id
        correlation_id = parent.claim.correlation_id or causation_id
    roles, hash_key = dump_roles(frozenset(caller.roles)), session.store.hash_key
    admissions = []
    for text, delay, at, key, reference, priority, expiry, tags in requests:
        options = replace(declared.options, asked=Asked(priority, tags))
        if key is not None:
            key = key_for(runtime, name, caller, key, json_fingerprint(text, hash_key))
        admissions.append(
            Admission(
                new_id(),
                name,
                declared.queue,
                priority or 0,
                caller.owner,
                roles,
                text,
                UNSHOWN,
                delay,
                at,
                correlation_id,
                causation_id,
                lane=unchecked_lane(name),
                reference=None if reference is None else reference_digest(name, caller, reference),
                key=key,
                trace=traces.current(),
                options=options.expiring(expiry or (None, None)).dump(),
            )
        )
    answers = await store_all(session, admissions, connection)
    joined = connection is not None or session.framework or joining.current_transaction()
    (session.hint_later if joined else session.hint)(Hint.UNCHECKED)
    return await reconciled(session, None, admissions, answers)
