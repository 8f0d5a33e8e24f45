"""Makes, changes, pauses, runs, deletes and lists schedules.

A name belongs to a tenant: that of the `Access`, or else the `tenant` that is given.
"""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from duly.engine.commands import joining
from duly.engine.commands.access import Access
from duly.engine.commands.admit import authorize
from duly.engine.commands.by_name import known_type
from duly.engine.commands.ticks import (
    declared_schedules,
    encode_value,
    new_tick,
    place_of,
    schedule_id,
    to_row,
    unchecked_tick,
)
from duly.engine.declare.spec import OperationSpec
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.engine.support.sync import calling_thread
from duly.model.caller import MAX_NAME, dump_roles
from duly.model.errors import DeclarationError, Forbidden, Misuse, NotFound, WrongState
from duly.model.names import check_name
from duly.model.sealed import Bound, require_clear
from duly.model.states import State
from duly.model.time import SECOND, rfc3339, to_datetime
from duly.store.audit_log import AuditEntry
from duly.store.drivers import Host, Link, link_to
from duly.store.port import Admission, Hint, ScheduleChange
from duly.store.schedules import ScheduleRow
from duly.timing.schedule import Plan, ScheduleState

MAX_VALUE = 64 * 1024
MAX_PAGE = 1000
_MAX_LABEL = 2000
_REASONS = {
    "overlap": "the last tick's operation had not ended",
    "missed": "no worker ran, so only the latest tick was deferred",
    "paused": "the schedule was paused",
    "changed": "its cron or interval changed before a worker got to it",
    "invalid": "its type no longer takes its value",
}


@dataclass(frozen=True, slots=True)
class SkippedTicks:
    """The ticks from `first_at` to `last_at` did not run. `operation_id` is what they overlapped.

    `reason` is `overlap`, `missed`, `paused`, `changed` or `invalid`, and `message` says it in words.
    """

    reason: str
    message: str
    first_at: datetime
    last_at: datetime
    operation_id: str | None

    def to_dict(self) -> dict[str, Any]:
        """Return it in its JSON form."""
        return {name: _plain(getattr(self, name)) for name in self.__match_args__}


@dataclass(frozen=True, slots=True)
class ScheduleStatus:
    """A schedule, without its value. `source` is `code` or `stored`, and `every` is in seconds.

    `next_at` is `None` while it is paused, and in the past while no worker serves it. `skipped` has
    the newest first. `cursor`, given as `after`, lists the schedules that follow this one.
    """

    name: str
    tenant: str | None
    type: str
    source: str
    cron: str | None
    zone: str | None
    every: int | None
    overlap: bool
    catch_up: bool
    paused: bool
    next_at: datetime | None
    last_at: datetime | None
    last_id: str | None
    last_state: State | None
    skipped: tuple[SkippedTicks, ...]
    cursor: str

    def to_dict(self) -> dict[str, Any]:
        """Return it in its JSON form."""
        return {name: _plain(getattr(self, name)) for name in self.__match_args__}


async def put(
    runtime: Runtime,
    name: str,
    spec: OperationSpec,
    value: object,
    plan: Plan,
    access: Access,
    connection: object = None,
) -> ScheduleStatus:
    """Store a schedule whose operations are the caller's, in place of any of that name.

    Its pause and its history stay.
    """
    try:
        key, caller = schedule_id(access.tenant, check_name(name, "name")), access.caller
    except DeclarationError as error:
        raise Misuse(str(error)) from None
    model, text = encode_value(spec, value, caller)
    if len(text.encode()) > MAX_VALUE:
        raise Misuse(
            f"a stored schedule's value is at most {MAX_VALUE // 1024} KiB of JSON; "
            "keep the data elsewhere, and give its ID"
        )
    if spec.authorizer:
        await authorize(spec, caller, [model], [text])
    roles = dump_roles(frozenset(caller.roles))

    def decide(row: ScheduleRow | None, now: int) -> ScheduleChange:
        standing = ScheduleState(plan, caller.owner, roles, now, now)
        if row and not _reaches(access, row):
            raise Forbidden(f'another caller has the schedule "{name}"; choose another name')
        if row and row.value is None:
            raise Misuse(
                f'the schedule "{name}" is declared in code; choose another name, '
                "or remove it from the code and then delete it"
            )
        if row:
            standing = ScheduleState.load(row.body).following(plan, now)
            standing = replace(standing, owner=caller.owner, roles=roles)
        entry = _entry("put", key, access, type=spec.name, when=plan.timing)
        return ScheduleChange(key, row, to_row(key, spec.name, standing, text), (), [entry])

    change = await _change(runtime, key, decide, connection)
    assert change is not None
    assert change.after is not None
    return _status(change.after, ScheduleState.load(change.after.body), None)


async def delete(
    runtime: Runtime,
    name: str,
    access: Access,
    tenant: str | None = None,
    connection: object = None,
) -> bool:
    """Delete a stored schedule, or what is left of one in code. Return whether there was one."""
    key = _key(name, access, tenant)

    def decide(row: ScheduleRow | None, now: int) -> ScheduleChange | None:
        if row is None or not _reaches(access, row):
            return None
        if row.value is None and key in declared_schedules(runtime):
            raise Misuse(f'the schedule "{name}" is declared in code; pause it, or remove it there')
        return ScheduleChange(key, row, None, (), [_entry("deleted", key, access, type=row.type)])

    return await _change(runtime, key, decide, connection) is not None


async def pause(
    runtime: Runtime,
    name: str,
    access: Access,
    tenant: str | None = None,
    connection: object = None,
) -> bool:
    """Skip a schedule's ticks until `resume`. Return whether that changed anything."""
    return await _set_paused(runtime, _key(name, access, tenant), access, connection, True)


async def resume(
    runtime: Runtime,
    name: str,
    access: Access,
    tenant: str | None = None,
    connection: object = None,
) -> bool:
    """Go on with the next tick. Return whether it was paused."""
    return await _set_paused(runtime, _key(name, access, tenant), access, connection, False)


async def run_now(runtime: Runtime, name: str, access: Access, tenant: str | None = None) -> str:
    """Defer one operation besides the ticks, even while paused, and return its ID."""
    key, session = _key(name, access, tenant), await runtime.session()
    await joining.refuse_other_writer(session, "run a schedule")
    store = session.store
    while True:
        now, stored = await store.now() // SECOND, (await store.schedules([key])).get(key)
        row = _found(key, access, stored or _unseen(runtime, key, now))
        standing = ScheduleState.load(row.body)
        admission = await _extra_tick(runtime, row, now, store.hash_key)
        if refusal := (await store.refusals([admission]))[0]:
            raise WrongState(
                f'the schedule "{name}" does not overlap, and its operation {refusal.id} has not '
                "ended; wait for that one, or cancel it",
                (await store.read([refusal.id]))[refusal.id].state,
            )
        after = to_row(
            key, row.type, replace(standing, last_at=now, last_id=admission.id), row.value
        )
        entry = _entry("run", key, access, admission.id, type=row.type)
        if (
            await store.change_schedules([ScheduleChange(key, stored, after, [admission], [entry])])
        )[0]:
            session.admitted([admission], [None])
            session.hint(Hint.DUE if row.type in runtime.specs else Hint.UNCHECKED)
            return admission.id


async def get(
    runtime: Runtime, name: str, access: Access, tenant: str | None = None
) -> ScheduleStatus:
    """Return one schedule, or raise `NotFound`."""
    key = _key(name, access, tenant)
    found = await _statuses(runtime, [key], access)
    if not found:
        raise _missing(key)
    return found[0]


async def list_all(
    runtime: Runtime,
    access: Access,
    tenant: str | None = None,
    after: str | None = None,
    limit: int = 100,
) -> list[ScheduleStatus]:
    """List schedules of both kinds, by tenant and name. `after` is the last `cursor` of a page."""
    if type(limit) is not int or not 1 <= limit <= MAX_PAGE:
        raise Misuse(f"limit must be from 1 to {MAX_PAGE:,}; for more, ask for the next page")
    if after is not None and not _is_printable(after, 4 * _MAX_LABEL):
        raise Misuse("after must be the cursor of a schedule that was listed")
    tenant = _tenant(access, tenant)
    prefix = "" if tenant is None else schedule_id(tenant, "")
    after, before = max(after or "", prefix), f"{prefix}~"
    store = await runtime.store()
    found: list[ScheduleStatus] = []
    while wanted := limit - len(found):
        declared = (key for key in declared_schedules(runtime) if after < key < before)
        keys = sorted({*await store.schedule_ids(after, before, wanted), *declared})[:wanted]
        found += await _statuses(runtime, keys, access)
        if len(keys) < wanted:
            break
        after = keys[-1]
    return found


async def _set_paused(
    runtime: Runtime, key: str, access: Access, connection: object, paused: bool
) -> bool:
    def decide(row: ScheduleRow | None, now: int) -> ScheduleChange | None:
        row = _found(key, access, row)
        standing = ScheduleState.load(row.body)
        if standing.paused == paused:
            return None
        standing = replace(standing, paused=True) if paused else standing.resumed(now)
        entry = _entry("paused" if paused else "resumed", key, access, type=row.type)
        return ScheduleChange(key, row, to_row(key, row.type, standing, row.value), (), [entry])

    return await _change(runtime, key, decide, connection) is not None


async def _change(
    runtime: Runtime,
    key: str,
    decide: Callable[[ScheduleRow | None, int], ScheduleChange | None],
    connection: object,
) -> ScheduleChange | None:
    """Read a schedule, decide, and write. If someone else wrote in between, do it again."""
    session = await runtime.session()
    async with _way_in(session, connection) as way:
        while True:
            if way:
                now, row = await way[0].schedule(way[1], key)
            else:
                now, row = (
                    await session.store.now(),
                    (await session.store.schedules([key])).get(key),
                )
            change = decide(row or _unseen(runtime, key, now // SECOND), now // SECOND)
            if change is None:
                return None
            change = change._replace(before=row)
            if way:
                applied = await way[0].change_schedule(way[1], change)
            else:
                [applied] = await session.store.change_schedules([change])
            if applied:
                return change


@contextlib.asynccontextmanager
async def _way_in(session: Session, connection: object) -> AsyncIterator[tuple[Host, Link] | None]:
    if connection is not None:
        yield session.host("connection="), await link_to(connection, calling_thread())
    else:
        async with joining.joined(session) as way:
            yield way


async def _statuses(runtime: Runtime, keys: list[str], access: Access) -> list[ScheduleStatus]:
    store = await runtime.store()
    now, stored = await store.now() // SECOND, await store.schedules(keys)
    rows = (stored.get(key) or _unseen(runtime, key, now) for key in keys)
    found = [(row, ScheduleState.load(row.body)) for row in rows if row and _reaches(access, row)]
    last = await store.read([standing.last_id for _, standing in found if standing.last_id])
    states: dict[str | None, State] = {each.id: each.state for each in last.values()}
    return [_status(row, standing, states.get(standing.last_id)) for row, standing in found]


def _status(row: ScheduleRow, it: ScheduleState, last_state: State | None) -> ScheduleStatus:
    (tenant, name), plan = place_of(row.id), it.plan
    return ScheduleStatus(
        name=name,
        tenant=tenant,
        type=row.type,
        source="code" if row.value is None else "stored",
        cron=plan.cron,
        zone=plan.zone if plan.cron else None,
        every=plan.every,
        overlap=plan.overlap,
        catch_up=plan.catch_up,
        paused=it.paused,
        next_at=None if it.paused else _time(it.next),
        last_at=None if it.last_at is None else _time(it.last_at),
        last_id=it.last_id,
        last_state=last_state,
        skipped=tuple(
            SkippedTicks(s.reason, _REASONS[s.reason], _time(s.first), _time(s.last), s.blocker)
            for s in it.skips
        ),
        cursor=row.id,
    )


def _unseen(runtime: Runtime, key: str, now: int) -> ScheduleRow | None:
    """The row of a schedule in code that no worker has stored yet."""
    declared = declared_schedules(runtime).get(key)
    return to_row(key, declared.spec.name, declared.beginning(now), None) if declared else None


async def _extra_tick(runtime: Runtime, row: ScheduleRow, now: int, hash_key: bytes) -> Admission:
    if row.value is not None:
        require_clear(row.value, Bound.SCHEDULE.describe(row.id))
        if row.type not in runtime.specs:
            return unchecked_tick(row, await known_type(runtime, row.type), now, hash_key)
        spec, text = runtime.specs[row.type], row.value
    elif declared := declared_schedules(runtime).get(row.id):
        spec, text = declared.spec, declared.text
    else:
        raise Misuse(
            f'the schedule "{place_of(row.id)[1]}" has its value in code, so running it needs the '
            "app that declares it; on the command line, give --app"
        )
    return new_tick(spec, text, row.id, ScheduleState.load(row.body), now, hash_key)


def _key(name: str, access: Access, tenant: str | None) -> str:
    if not _is_printable(name, _MAX_LABEL):
        raise Misuse("name must be that of a schedule, as it is listed")
    return schedule_id(_tenant(access, tenant), name)


def _tenant(access: Access, tenant: str | None) -> str | None:
    if tenant is not None and not (isinstance(tenant, str) and 0 < len(tenant) <= MAX_NAME):
        raise Misuse(f"tenant must be text of 1 to {MAX_NAME} characters")
    if access.tenant is not None and tenant not in (None, access.tenant):
        raise Forbidden("a caller with a tenant reaches only that tenant's schedules")
    return access.tenant or tenant


def _is_printable(text: object, longest: int) -> bool:
    return isinstance(text, str) and len(text) <= longest and text.isascii() and text.isprintable()


def _reaches(access: Access, row: ScheduleRow) -> bool:
    return access.type in (None, row.type) and access.owner in (
        None,
        ScheduleState.load(row.body).owner,
    )


def _found(key: str, access: Access, row: ScheduleRow | None) -> ScheduleRow:
    if row is None or not _reaches(access, row):
        raise _missing(key)
    return row


def _missing(key: str) -> NotFound:
    return NotFound(
        f'there is no schedule "{place_of(key)[1][:200]}"; '
        "check its name and tenant in `duly schedule list`"
    )


def _entry(
    action: str, key: str, access: Access, operation_id: str | None = None, **data: str
) -> AuditEntry:
    tenant, name = place_of(key)
    about = {"name": name} | ({"tenant": tenant} if tenant else {})
    return AuditEntry(f"schedule.{action}", access.caller.id, operation_id, about | data)


def _time(second: int) -> datetime:
    return to_datetime(second * SECOND)


def _plain(field: object) -> object:
    if isinstance(field, tuple):
        return [each.to_dict() for each in field]
    return rfc3339(field) if isinstance(field, datetime) else field
