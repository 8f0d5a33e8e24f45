"""What schedules in code and stored ones share: their IDs and rows, and the admission of a tick."""

import hmac
import json
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from msgspec.structs import replace
from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from duly.engine.commands.admit import new_admission
from duly.engine.commands.by_name import UNSHOWN
from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.runtime import Runtime
from duly.model.caller import LOCAL, Caller, load_caller
from duly.model.declared import DeclaredType
from duly.model.errors import Misuse
from duly.model.ids import new_id
from duly.model.names import check_name
from duly.model.options import Asked, Options
from duly.model.sensitive import SECRET_TYPES
from duly.model.time import NEVER, SECOND
from duly.store.port import Admission
from duly.store.schedules import ScheduleRow
from duly.store.unchecked import unchecked_lane
from duly.timing.schedule import Plan, ScheduleState

MAX_SCHEDULES = 10_000
_NO_TENANT = '""'
_read_tenant = json.JSONDecoder().raw_decode


@dataclass(frozen=True, eq=False)
class Schedule:
    """A schedule in code. `given` is what the user set in the value, the same in every process."""

    label: str  # what tells it from the others, in every process and across deploys
    spec: OperationSpec
    text: str
    given: Any
    plan: Plan

    def beginning(self, now: int) -> ScheduleState:
        """Return how it stands when it is new."""
        return ScheduleState(self.plan, LOCAL.owner, None, now, now)


def declared_schedules(runtime: Runtime) -> dict[str, Schedule]:
    """Return the schedules in an app's code by ID, with those of the modules that it includes."""
    _ = runtime.specs
    return _declared(runtime)


def declare_schedule(
    runtime: Runtime, spec: OperationSpec, value: object, plan: Plan, name: str | None
) -> None:
    """Add a schedule to an app's code, or raise a `ValueError` that gives the fix."""
    model, text = encode_value(spec, value, LOCAL)
    label = f"{spec.name} {plan.timing}" if name is None else check_name(name, "name")
    declared, key = _declared(runtime), schedule_id(None, label)
    if len(declared) >= MAX_SCHEDULES:
        raise Misuse(
            f"an app declares at most {MAX_SCHEDULES:,} schedules; store more with put_schedule"
        )
    if key in declared:
        raise Misuse(
            f'the name "{name}" is used twice; give this one another'
            if name
            else "it is declared twice for these ticks; to run both, give each a name="
        )
    declared[key] = Schedule(label, spec, text, _given(model), plan)


def encode_value(spec: OperationSpec, value: object, caller: Caller) -> tuple[Any, str]:
    """Return a schedule's value and its text, having refused now what each tick would."""
    model = spec.values.coerce(value)
    text = spec.values.encode(model)
    _admission(spec, text, caller, b"", None)
    return model, text


def schedule_id(tenant: str | None, name: str) -> str:
    """Return the stored ID: the tenant as JSON, so that it is ASCII and ends plainly, and the name."""
    return json.dumps(tenant or "") + name


def place_of(key: str) -> tuple[str | None, str]:
    """Return the tenant and the name in a schedule's ID."""
    tenant, end = _read_tenant(key)
    return tenant or None, key[end:]


def to_row(key: str, type: str, standing: ScheduleState, value: str | None) -> ScheduleRow:
    """Describe a schedule for the store. One in code has no `value`, and its workers keep its time."""
    due = NEVER if standing.paused or value is None else standing.next * SECOND
    return ScheduleRow(key, type, due, new_id(), standing.dump(), value)


def new_tick(
    spec: OperationSpec, text: str, key: str, standing: ScheduleState, tick: int, hash_key: bytes
) -> Admission:
    """Describe the operation of a tick."""
    caller = load_caller(standing.owner, standing.roles)
    admission = _admission(spec, text, caller, hash_key, tick * SECOND)
    options = replace(Options.load(admission.options), tick=tick).dump()
    lane, reference = _shared_by_ticks(key, standing.plan, hash_key)
    return admission._replace(options=options, lane=admission.lane or lane, reference=reference)


def unchecked_tick(
    row: ScheduleRow, declared: DeclaredType, tick: int, hash_key: bytes
) -> Admission:
    """Describe a stored schedule's operation without its type's code, which a worker applies."""
    standing = ScheduleState.load(row.body)
    lane, reference = _shared_by_ticks(row.id, standing.plan, hash_key)
    options = replace(declared.options, tick=tick, asked=Asked(lane=lane)).expiring((None, None))
    return Admission(
        new_id(), row.type, declared.queue, 0, standing.owner, standing.roles, row.value, UNSHOWN,
        lane=unchecked_lane(row.type), reference=reference, options=options.dump(),
    )  # fmt: skip


def _shared_by_ticks(key: str, plan: Plan, hash_key: bytes) -> tuple[str | None, str | None]:
    """Return the lane and the reference of a schedule's ticks.

    Ticks that may not overlap share a reference, which refuses the later one. With `catch_up` they
    share a lane instead, where it waits.
    """
    if plan.overlap:
        return None, None
    # Format 1's unfinished ticks have this same reference.
    mark = hmac.digest(hash_key, f"schedule {key.removeprefix(_NO_TENANT)}".encode(), "sha256")
    return (mark[:16].hex(), None) if plan.catch_up else (None, mark.hex())


def _admission(
    spec: OperationSpec, text: str, caller: Caller, hash_key: bytes, at: int | None
) -> Admission:
    if spec.ephemeral:
        raise Misuse("an ephemeral operation only runs inline; remove ephemeral=True")
    return new_admission(spec, text, caller, hash_key, at=at)


def _declared(runtime: Runtime) -> dict[str, Schedule]:
    found: dict[str, Schedule] = runtime.features.setdefault(Schedule, {})
    return found


def _given(data: object) -> Any:
    """Return it as JSON data, without what varies between processes: defaults, a set's order."""
    if isinstance(data, RootModel):
        return _given(data.root)
    if isinstance(data, BaseModel):
        return {name: _given(item) for name, item in data if name in data.model_fields_set}
    if is_dataclass(data):
        return {field.name: _given(getattr(data, field.name)) for field in fields(data)}
    if isinstance(data, SECRET_TYPES):
        return _given(data.get_secret_value())
    if isinstance(data, dict):
        return {str(_given(key)): _given(item) for key, item in data.items()}
    if isinstance(data, set | frozenset):
        return sorted(map(_given, data), key=repr)
    if isinstance(data, list | tuple):
        return list(map(_given, data))
    return to_jsonable_python(data, bytes_mode="base64", fallback=lambda item: type(item).__name__)
