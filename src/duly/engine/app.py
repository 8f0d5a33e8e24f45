"""`App`: where a user declares operations, and reaches their store and their workers."""

import logging
import sys
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Self, Unpack, cast, overload
from uuid import UUID

from duly.engine.commands import schedules, steer
from duly.engine.commands.access import Access
from duly.engine.commands.bulk import Bulk, Filters, filter_of
from duly.engine.commands.failures import Cause, Selection, dismiss_all, survey
from duly.engine.commands.replay import name_left_out
from duly.engine.commands.rotate import Rotation, rotate
from duly.engine.commands.schedules import ScheduleStatus
from duly.engine.commands.search import Filter, search
from duly.engine.commands.status import Summary, summarize
from duly.engine.commands.targets import Target
from duly.engine.commands.ticks import declare_schedule
from duly.engine.commands.undo_encryption import undo_encryption
from duly.engine.declare.discovery import importing, name_of
from duly.engine.declare.handler import HandlerSpec, read_handler, read_task, read_workflow
from duly.engine.declare.spec import OperationSpec, make_spec
from duly.engine.handle import Handle, Replays
from duly.engine.named import ByName
from duly.engine.operation import Declare, Handler, Operation, V, spec_of
from duly.engine.options import Declared, DeclareWorkflow, OperationOptions, WorkflowOptions
from duly.engine.runtime.encryption import EncryptionKeys, KeySource
from duly.engine.runtime.hooks import AroundHook, Lifespan, LifespanHook, factory
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.settings import StoreChoice, read_connections, read_lease
from duly.engine.support.current import acting_caller
from duly.engine.support.sync import twin
from duly.engine.task import DeclareTask, O, P, Task
from duly.engine.worker.purge.sweep import Purger
from duly.engine.worker.schedules import Schedules
from duly.engine.worker.tending import Tender
from duly.engine.worker.worker import GRACE, SLOTS, Worker
from duly.model.caller import Caller, as_operator
from duly.model.errors import DeclarationError, Misuse, StoreUnavailable
from duly.model.ids import parse_id
from duly.model.isolation import Isolation
from duly.model.names import check_name
from duly.model.retention import Retention
from duly.model.states import State
from duly.model.time import Duration, due_time
from duly.timing.schedule import Plan

log = logging.getLogger("duly")


class App(ByName):
    """Declares operations and opens their store, on first use or with `async with`.

    `store` is a URL, else `DULY_STORE`, else `duly.db` in the project's folder. `include` names
    modules or packages to import on opening. `lease` is how long a dead worker's attempt stays
    claimed, else `DULY_LEASE`, else 10 seconds. `lifespan` is an async context manager, entered once
    in each process that runs handlers; what it yields is `ctx.resources`. `around_attempt` is a context
    manager entered where each handler runs. `authenticate` turns an HTTP request into its `Caller`,
    or `None`. `retention` says how long finished operations are kept. `connections` bounds those to
    PostgreSQL, besides handlers' transactions: else `DULY_CONNECTIONS`, else 1, or 4 with a worker.
    `isolation` sets up the child processes of the types with `isolate=True`. `encryption_keys`, else
    `DULY_ENCRYPTION_KEYS`, encrypt users' data in the store: a list with the newest first, or a
    function that returns one.
    """

    def __init__(
        self,
        store: str | None = None,
        *,
        include: Iterable[str] = (),
        lease: Duration | None = None,
        connections: int | None = None,
        authenticate: Callable[..., Any] | None = None,
        retention: Retention | None = None,
        lifespan: LifespanHook | None = None,
        around_attempt: AroundHook | None = None,
        isolation: Isolation | None = None,
        encryption_keys: EncryptionKeys | None = None,
    ) -> None:
        if not isinstance(store, str | None):
            raise Misuse('store must be a URL, such as "sqlite:///duly.db"')
        self._runtime = Runtime(StoreChoice(store, sys._getframe(1).f_globals))
        self._configure(
            include,
            lease,
            connections,
            authenticate,
            retention,
            lifespan,
            around_attempt,
            isolation,
            encryption_keys,
        )
        self._runtime.chores += Purger(self._runtime), Tender(self._runtime)
        self._runtime.chores.append(Schedules.of(self._runtime).step)
        self._operations: dict[str, Operation[Any, Any]] = {}

    def _configure(
        self,
        include: Iterable[str] = (),
        lease: Duration | None = None,
        connections: int | None = None,
        authenticate: Callable[..., Any] | None = None,
        retention: Retention | None = None,
        lifespan: LifespanHook | None = None,
        around_attempt: AroundHook | None = None,
        isolation: Isolation | None = None,
        encryption_keys: EncryptionKeys | None = None,
    ) -> None:
        """Apart from `__init__`, since Django's app exists before its settings can be read."""
        if not isinstance(retention, Retention | None):
            raise Misuse("retention must be duly.Retention(payloads=..., journals=...)")
        if not isinstance(isolation, Isolation | None):
            raise Misuse("isolation must be duly.Isolation(children=..., cleanup=...)")
        if authenticate is not None and not callable(authenticate):
            raise Misuse("authenticate must be a function from a request to a duly.Caller or None")
        self.authenticate = authenticate
        runtime = self._runtime
        if around_attempt is not None:
            around = factory(around_attempt, "around_attempt", "__enter__", "contextmanager")
            runtime.around_attempt = around
        if lifespan is not None:
            make = factory(lifespan, "lifespan", "__aenter__", "asynccontextmanager")
            runtime.lifespan = Lifespan(partial(make, self))
        runtime.keys = KeySource(encryption_keys)
        runtime.include = [include] if isinstance(include, str) else list(include)
        runtime.lease, runtime.connections = read_lease(lease), read_connections(connections)
        runtime.retention, runtime.isolation = retention or Retention(), isolation or Isolation()

    @property
    def store(self) -> str | None:
        """The store's URL, if one was given. It may be set until the store is opened."""
        return self._runtime.url

    @store.setter
    def store(self, url: str | None) -> None:
        self._runtime.url = url

    @property
    def lease(self) -> float:
        """How many seconds a dead worker's attempt stays claimed."""
        return self._runtime.lease

    @property
    def retention(self) -> Retention:
        """How long finished operations are kept."""
        return self._runtime.retention

    @retention.setter
    def retention(self, periods: Retention) -> None:
        self._runtime.retention = periods

    def operation(self, name: str, **options: Unpack[OperationOptions]) -> Declare:
        """Declare the decorated function, or class with `handle()`, as the operation type `name`.

        `deferred` says how its `route` ("POST /invoices") runs it. `retry` is a `Retry`, or `None`
        for one attempt; `timeout` bounds each attempt, at an hour by default. Workers serve it by
        `queue`, and higher `priority` (0 to 3) first. `on_dead_letter` is an operation to defer
        when its attempts run out. Operations for which `serial_by(value)` gives one key run one at
        a time, in the order admitted. `fair_by(value)` gives keys, or "tenant" the callers' tenants,
        that take turns. `limit` is a `Limit` or a list of them, and `breaker` a `Breaker`.
        `authorize(caller, value)` must return `True`, on admission and before each attempt. An
        `ephemeral` operation runs only inline, and its value and outcome are never stored.
        With `isolate`, each attempt runs in a child process, which is killed if it must stop.
        `on_end` is an operation to defer with an `Ended` when this one ends in any way. No attempt
        starts after `expires`, a time or a duration from its admission. `tags(value)` gives a mapping
        of labels to search by.
        """
        check_name(name, 'the name in @app.operation("...")')

        return cast(Declare, lambda target: self._declare(name, target, read_handler, options))

    @overload
    def task(
        self, name: Callable[P, Coroutine[Any, Any, O]], /, **options: Unpack[OperationOptions]
    ) -> Task[P, Coroutine[Any, Any, O], O]: ...
    @overload
    def task(
        self, name: Callable[P, O], /, **options: Unpack[OperationOptions]
    ) -> Task[P, O, O]: ...
    @overload
    def task(self, name: str | None = None, **options: Unpack[OperationOptions]) -> DeclareTask: ...
    def task(self, name: Any = None, **options: Unpack[OperationOptions]) -> Any:
        """Declare the decorated function as an operation type whose value is its arguments.

        It takes the options of `operation`. With no `name`, as in a bare `@app.task`, it is named
        `module.function`. A parameter or a result with no annotation is any JSON.
        """
        if callable(name):
            return self.task(**options)(name)

        def declare(function: Callable[..., Any]) -> Task[..., Any, Any]:
            chosen = name_of(function) if name is None else name
            check_name(chosen, 'the name in @app.task("...")')
            return Task(self._declare(chosen, function, read_task, options), function)

        return declare

    def workflow(self, name: str, **options: Unpack[WorkflowOptions]) -> DeclareWorkflow:
        """Declare the decorated `async def` as an operation type whose calls are remembered.

        Inside it, `run`, `defer`, `defer_many` and a handle's `result` are steps, each of which
        happens once however often it resumes. It takes the options of a deferred `operation`, and
        `signals` maps names to the models that `Flow.receive` may wait for.
        """
        check_name(name, 'the name in @app.workflow("...")')
        return cast(DeclareWorkflow, lambda body: self._declare(name, body, read_workflow, options))

    def _declare(
        self,
        name: str,
        target: Any,
        read: Callable[[str, Any], HandlerSpec],
        options: OperationOptions,
    ) -> Operation[Any, Any]:
        given: dict[str, Any] = {**options}
        for option in ("on_dead_letter", "on_end"):
            if follower := operation_in(given.get(option)):
                given[option] = spec_of(follower)
        spec = make_spec(name, target, read(name, target), given, self._runtime.meters)
        self._runtime.declare(spec)
        self._operations[name] = Operation(self._runtime, spec)
        return self._operations[name]

    @overload
    def schedule(
        self, operation: Operation[V, Any] | type[Handler[V, Any]], value: V, *,
        cron: str | None = None, every: Duration | None = None, zone: str = "UTC",
        overlap: bool = False, catch_up: bool = False, name: str | None = None,
    ) -> None: ...  # fmt: skip
    @overload
    def schedule(
        self, operation: Task[..., Any, Any], value: object = (), *,
        cron: str | None = None, every: Duration | None = None, zone: str = "UTC",
        overlap: bool = False, catch_up: bool = False, name: str | None = None,
    ) -> None: ...  # fmt: skip
    def schedule(
        self,
        operation: Declared,
        value: object = (),
        *,
        cron: str | None = None,
        every: Duration | None = None,
        zone: str = "UTC",
        overlap: bool = False,
        catch_up: bool = False,
        name: str | None = None,
    ) -> None:
        """Defer `operation` with `value` once at each tick of `cron`, or `every` so often.

        `zone` is an IANA name. A tick is skipped while the last one's operation is unfinished,
        unless `overlap`, and after an outage only the latest runs. With `catch_up`, every tick runs.
        A `name` keeps it the same schedule when its ticks or value change. A task's value is a dict
        or a tuple of its arguments.
        """
        spec = self._scheduled(operation, DeclarationError)
        try:
            plan = Plan.read(cron, every, zone, overlap, catch_up)
            declare_schedule(self._runtime, spec, _bound(spec, value), plan, name)
        except ValueError as error:
            raise DeclarationError(f'the schedule of "{spec.name}": {error}') from None
        self._runtime.modules.add(importing())

    async def put_schedule(
        self,
        name: str,
        operation: Declared | str,
        value: object = (),
        *,
        cron: str | None = None,
        every: Duration | None = None,
        zone: str = "UTC",
        overlap: bool = False,
        catch_up: bool = False,
        caller: Caller | str | None = None,
        connection: object = None,
    ) -> ScheduleStatus:
        """Keep a schedule in the store, or change the one of that name. See `schedule`.

        Its operations are `caller`'s, and each tenant has names of its own. With `connection`, it
        commits with your transaction.
        """
        found = self.named(operation) if isinstance(operation, str) else operation
        spec, plan = self._scheduled(found, Misuse), Plan.read(cron, every, zone, overlap, catch_up)
        value, access = _bound(spec, value), _tenant_of(caller)
        return await schedules.put(self._runtime, name, spec, value, plan, access, connection)

    async def delete_schedule(
        self, name: str, *, caller: Caller | str | None = None, connection: object = None
    ) -> bool:
        """Delete a stored schedule, and return whether there was one. What it has deferred stays."""
        return await schedules.delete(self._runtime, name, _tenant_of(caller), None, connection)

    async def pause_schedule(
        self, name: str, *, caller: Caller | str | None = None, connection: object = None
    ) -> bool:
        """Skip the ticks of a schedule of either kind. Return whether that changed anything."""
        return await schedules.pause(self._runtime, name, _tenant_of(caller), None, connection)

    async def resume_schedule(
        self, name: str, *, caller: Caller | str | None = None, connection: object = None
    ) -> bool:
        """Let a schedule go on with its next tick. Return whether it was paused."""
        return await schedules.resume(self._runtime, name, _tenant_of(caller), None, connection)

    async def run_schedule(self, name: str, *, caller: Caller | str | None = None) -> Handle[Any]:
        """Defer a schedule's operation now, besides its ticks.

        If a tick would be skipped for an overlap, it raises `WrongState`.
        """
        return self.handle(await schedules.run_now(self._runtime, name, _tenant_of(caller)))

    async def get_schedule(
        self, name: str, *, caller: Caller | str | None = None
    ) -> ScheduleStatus:
        """Return a schedule of either kind, or raise `NotFound`."""
        return await schedules.get(self._runtime, name, _tenant_of(caller))

    async def list_schedules(
        self, *, caller: Caller | str | None = None, after: str | None = None, limit: int = 100
    ) -> list[ScheduleStatus]:
        """List schedules of both kinds: those of `caller`'s tenant, or all if it has none.

        For the next page, give the last one's `cursor` as `after`.
        """
        return await schedules.list_all(self._runtime, _tenant_of(caller), None, after, limit)

    put_schedule_sync = twin(put_schedule)
    delete_schedule_sync = twin(delete_schedule)
    pause_schedule_sync = twin(pause_schedule)
    resume_schedule_sync = twin(resume_schedule)
    run_schedule_sync = twin(run_schedule)
    get_schedule_sync = twin(get_schedule)
    list_schedules_sync = twin(list_schedules)

    def _scheduled(self, operation: object, refusal: Callable[[str], Exception]) -> OperationSpec:
        found = operation_in(operation)
        if found is None or found not in self._operations.values():
            raise refusal(
                "a schedule takes a function that this app's @app.operation or @app.task declares, "
                'and then its value: app.schedule(report, Report(), cron="0 9 * * *")'
            )
        return spec_of(found)

    @property
    def operations(self) -> Mapping[str, Operation[Any, Any]]:
        """The declared operation types by name, with those that `include` names."""
        return {name: self._operations[name] for name in self._runtime.specs}

    def named(self, name: str) -> Operation[Any, Any]:
        """Return the operation type of that name."""
        return self._operations[self._runtime.named(name).name]

    def handle(self, operation_id: str | UUID) -> Handle[Any]:
        """Return the handle for an ID. Its methods raise `NotFound` if there is no such operation."""
        return Handle(self._runtime, parse_id(operation_id))

    def worker(
        self,
        slots: int = SLOTS,
        *,
        queues: Collection[str] | None = None,
        grace: Duration = GRACE,
        on_stuck: Callable[[str], None] | None = None,
    ) -> Worker:
        """Return a worker to run with `async with`, for every queue unless some are named.

        It runs up to `slots` attempts at once. On leaving the block they get `grace` to end, and
        the rest are handed back. `on_stuck` is called, on any thread, if only a restart can help.
        Entering the block waits for a store that is down.
        """
        return Worker(self._runtime, slots, queues, grace, on_stuck)

    async def search(
        self,
        *,
        state: State | str | None = None,
        type: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        correlation_id: str | UUID | None = None,
        tenant: str | None = None,
        queue: str | None = None,
        tags: Mapping[str, object] | None = None,
        tagged: str | Sequence[str] | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[Summary]:
        """List operations, newest first. For the next page, give the last ID as `after`.

        Each has all of `tags`. `tagged` takes tags as people type them: `name=value`, or a value alone.
        """
        wanted = Filter(
            state=state,
            type=type,
            since=since,
            until=until,
            correlation_id=correlation_id,
            tenant=tenant,
            queue=queue,
            tags=tags,
            tagged=tagged,
            after=after,
            limit=limit,
        )
        return [summarize(stored) for stored in await search(self._runtime, wanted)]

    async def cancel_all(
        self,
        type: str | None = None,
        *,
        force: bool = False,
        caller: Caller | str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Cancel all that match the filters of `search`, and return how many this call cancelled.

        It does not wait for running handlers. `force` ends workflows without their undos.
        """
        return await self._bulk(type, filters, caller).cancel(force)

    async def reschedule_all(
        self,
        type: str | None = None,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        caller: Caller | str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Make all that match and wait due after `delay`, at `at`, or now, and return how many."""
        return await self._bulk(type, filters, caller).reschedule(*due_time(delay, at))

    def _bulk(self, type: str | None, filters: Filters, caller: Caller | str | None) -> Bulk:
        return Bulk(self._runtime, filter_of(type, filters), Access(acting_caller(caller)))

    async def replay_all(
        self,
        type: str | None = None,
        *,
        force: bool = False,
        caller: Caller | str | None = None,
        **filters: Unpack[Filters],
    ) -> Replays:
        """Replay each dead letter that matches and needs attention, and return the new operations.

        One that a later operation with its `serial_by` key has overtaken could undo that. Unless
        `force`, it is left out, logged, and named in the result's `left_out`.
        """
        done = await self._bulk(type, filters, caller).replay(force)
        if done.left_out:
            why = name_left_out(list(done.left_out), 20)
            log.warning("replay_all %s; force=True replays them too", why)
        return Replays([Handle(self._runtime, each) for each in done.made.values()], done.left_out)

    async def failures(self, type: str | None = None) -> list[Cause]:
        """Count by cause the dead letters and failed operations that nobody has replayed or dismissed."""
        return (await survey(self._runtime, Access(), type)).causes

    async def dismiss_all(
        self,
        type: str,
        *,
        reason: str,
        cause: str | None = None,
        caller: Caller | str | None = None,
    ) -> int:
        """Dismiss the `failures` of a type, or of one `cause` of it, and return how many."""
        wanted, access = Selection(type, cause), Access(acting_caller(caller))
        return await dismiss_all(self._runtime, wanted, access, reason)

    failures_sync = twin(failures)
    dismiss_all_sync = twin(dismiss_all)
    search_sync = twin(search)
    cancel_all_sync = twin(cancel_all)
    reschedule_all_sync = twin(reschedule_all)
    replay_all_sync = twin(replay_all)

    async def pause(
        self,
        type: str | None = None,
        *,
        queue: str | None = None,
        key: object = None,
        until: Duration | datetime | None = None,
        reason: str = "",
        caller: Caller | str | None = None,
    ) -> None:
        """Start nothing more of a type, of one `key` of it, or of a queue, on any worker.

        What runs goes on, and what a worker has claimed ahead may begin within half a second. New
        work is admitted. The pause lasts until `resume`, or `until` a time or a duration from now.
        The audit log gets `caller` and `reason`.
        """
        target = Target(type, queue, key)
        await steer.pause(self._runtime, target, _operator(caller), reason, until)

    async def resume(
        self,
        type: str | None = None,
        *,
        queue: str | None = None,
        key: object = None,
        reason: str = "",
        caller: Caller | str | None = None,
    ) -> bool:
        """End a pause or a hold, and close an open breaker. Return whether that changed anything."""
        target = Target(type, queue, key)
        return (await steer.resume(self._runtime, target, _operator(caller), reason)).changed

    async def set_limit(
        self,
        type: str | None = None,
        *,
        running: int | None = None,
        per_second: float | None = None,
        per_minute: int | None = None,
        key: object = None,
        name: str | None = None,
        reason: str = "",
        caller: Caller | str | None = None,
    ) -> None:
        """Override the limit of a type, of one `key` of it, or of the `Limit` with that `name`.

        It holds on every worker, through deploys, until `reset_limit`. A number that is not given
        stays as it is.
        """
        target, numbers = Target(type, None, key, name), (running, per_second, per_minute)
        await steer.set_limit(self._runtime, target, _operator(caller), reason, *numbers)

    async def reset_limit(
        self,
        type: str | None = None,
        *,
        key: object = None,
        name: str | None = None,
        reason: str = "",
        caller: Caller | str | None = None,
    ) -> bool:
        """Undo `set_limit`, so that the code's limit holds. Return whether it was overridden."""
        target = Target(type, None, key, name)
        return (await steer.reset_limit(self._runtime, target, _operator(caller), reason)).changed

    pause_sync = twin(pause)
    resume_sync = twin(resume)
    set_limit_sync = twin(set_limit)
    reset_limit_sync = twin(reset_limit)

    async def rotate_keys(
        self,
        *,
        caller: Caller | str | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Rotation:
        """Encrypt all that is stored with the first of `encryption_keys`, beside live work.

        It is safe to stop, and to call again. Remove an old key only once it is in the result's
        `retired`. `progress` is called with the counts of rows checked and of rows encrypted.
        """
        return await rotate(self._runtime, acting_caller(caller).id, progress)

    rotate_keys_sync = twin(rotate_keys)

    async def undo_encryption(self, *, caller: Caller | str | None = None) -> None:
        """Let a store take clear text again, after it was opened with a key by mistake.

        Call it without keys. It changes nothing, and raises, if any data is encrypted.
        """
        await undo_encryption(self._runtime, acting_caller(caller).id)

    undo_encryption_sync = twin(undo_encryption)

    async def close(self) -> None:
        """Close the store on the running loop, as the end of `async with` or of the loop does."""
        await self._runtime.close()

    async def __aenter__(self) -> Self:
        try:
            await self._runtime.session()
        except StoreUnavailable as error:  # a worker in the block waits, and a call raises
            log.warning("the store will be opened on first use: %s", error)
        self._runtime.count_user(+1)
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._runtime.count_user(-1):
            await self.close()


def _operator(caller: Caller | str | None) -> Caller:
    """Code that can open the store needs no role. Only a `Caller` that is given is held to its own."""
    return caller if isinstance(caller, Caller) else as_operator(acting_caller(caller).id)


def _tenant_of(caller: Caller | str | None) -> Access:
    return Access.overseeing(acting_caller(caller))


def _bound(spec: OperationSpec, value: object) -> object:
    """A task's value is given as its arguments."""
    parameters = spec.handler.parameters
    if parameters and not isinstance(value, parameters.model):
        return parameters.bind_one(value)
    return value


def operation_in(declared: object) -> Operation[Any, Any] | None:
    """For Duly's own packages: the operation that an operation or a task is, if it is either."""
    found = declared.operation if isinstance(declared, Task) else declared
    return found if isinstance(found, Operation) else None


def runtime_of(app: App) -> Runtime:
    """For Duly's own packages: an app's state."""
    return app._runtime
