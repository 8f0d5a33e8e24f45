"""`Operation`: a declared operation type, the ways to ask for one, and the decorator's types."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import datetime
from itertools import islice
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from pydantic import BaseModel

from duly.engine.commands.admit import Request, admit, prepare_all, store_all
from duly.engine.commands.key_conflicts import reconciled
from duly.engine.commands.read import referenced
from duly.engine.declare.context import Context
from duly.engine.declare.spec import OperationSpec, check_priority
from duly.engine.execution import inline
from duly.engine.execution.inline import Execution
from duly.engine.handle import Handle, handle_for
from duly.engine.runtime.runtime import Runtime
from duly.engine.support.current import acting_caller
from duly.engine.support.garbage import in_bulk
from duly.engine.support.sync import begin_sync, twin
from duly.engine.workflow import calls
from duly.engine.workflow.branches import driving
from duly.model.caller import Caller
from duly.model.errors import Misuse
from duly.model.keys import reference_digest
from duly.model.tags import read_tags
from duly.model.time import Duration, due_time, read_expiry

V = TypeVar("V", bound=BaseModel)
O = TypeVar("O")  # noqa: E741

MAX_MANY = 1_000_000
_NO_OPTIONS = (None,) * 5
_BULK_OBJECTS = 20_000


class Operation(Generic[V, O]):
    """A handler with its name, its value and outcome types, and its options.

    Made by `App.operation`. Each method has a blocking twin, named with `_sync`.
    """

    def __init__(self, runtime: Runtime, spec: OperationSpec) -> None:
        self._runtime = runtime
        self._spec = spec
        self.name = spec.name
        self.__doc__ = spec.description

    async def run(
        self, value: V, *, key: str | None = None, caller: Caller | str | None = None
    ) -> O:
        """Run it inline, once, and return the outcome. Raises `Rejected`, `Failed` or `Cancelled`.

        A repeat under the same `key` gets the first answer, or `InProgress` until there is one.
        A workflow is deferred and waited for instead, and so is any operation inside a workflow.
        """
        return (await self.execute(value, key=key, caller=caller)).outcome

    async def execute(
        self, value: V, *, key: str | None = None, caller: Caller | str | None = None
    ) -> Execution[O]:
        """Run it inline as `run` does, and return its ID with the outcome."""
        if driving():
            request = value, 0, None, key, None, None, None, ()
            taken, outcome = await calls.awaited_step(self._spec, caller, request)
            handle = handle_for(self._runtime, self.name, taken)
            return Execution(handle.id, outcome, handle.replayed)
        return await inline.execute(self._runtime, self._spec, acting_caller(caller), value, key)

    async def defer(
        self,
        value: V,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        key: str | None = None,
        reference: str | None = None,
        caller: Caller | str | None = None,
        connection: object = None,
        priority: int | None = None,
        expires: Duration | datetime | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> Handle[O]:
        """Store it for a worker to run: now, after `delay`, or at `at`. Returns once it is durable.

        A repeat under the same `key` returns the first one's handle, or raises `KeyConflict` if the
        value differs. While an operation with this `reference` is unfinished, raises `Duplicate`.
        With `connection`, it joins that connection's transaction, and exists only if you commit.
        Inside `ctx.transaction()`, it joins that one. `priority` and `expires` replace its type's,
        and `tags` add to them.
        """
        request: Request = value, 0, None, key, reference, None, None, ()
        if (delay, at, priority, expires, tags) != _NO_OPTIONS:
            rest = check_priority(priority), read_expiry(expires), read_tags(tags)
            request = value, *due_time(delay, at), key, reference, *rest
        if driving():
            taken, _ = await calls.step(self._spec, caller, request, connection)
            return handle_for(self._runtime, self.name, taken)
        made = await admit(self._runtime, self._spec, acting_caller(caller), request, connection)
        return handle_for(self._runtime, self.name, made)

    async def defer_many(
        self,
        values: Iterable[V],
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        keys: Iterable[str | None] | None = None,
        caller: Caller | str | None = None,
        connection: object = None,
        priority: int | None = None,
        expires: Duration | datetime | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> list[Handle[O]]:
        """Defer one operation for each value. If any value is invalid or forbidden, none is stored.

        Up to 10,000 values, or 16 MiB, commit together; more commit in order, in such parts.
        With `connection`, all of them join that connection's transaction. `keys` has one
        idempotency key for each value; a `KeyConflict` leaves the other values stored.
        """
        (given, names), due = paired(values, keys), due_time(delay, at)
        rest = None, check_priority(priority), read_expiry(expires), read_tags(tags)
        requests = ((value, *due, key, *rest) for value, key in zip(given, names, strict=True))
        if driving():
            begun = await calls.steps(self._spec, caller, list(requests), connection)
            return [handle_for(self._runtime, self.name, each) for each in begun]
        # The inner call frees all but the handles before the collector runs again.
        with in_bulk(_BULK_OBJECTS):
            return await self._defer_all(list(requests), acting_caller(caller), connection)

    async def _defer_all(
        self, requests: list[Request], asker: Caller, connection: object
    ) -> list[Handle[O]]:
        runtime = self._runtime
        admissions = await prepare_all(runtime, self._spec, asker, requests)
        made = await store_all(session := await runtime.session(), admissions, connection)
        if [each for each in admissions if each.key]:
            made = await reconciled(session, self._spec, admissions, made)
        return [handle_for(runtime, self.name, each) for each in made]

    async def find(self, reference: str, *, caller: Caller | str | None = None) -> Handle[O] | None:
        """Return the caller's unfinished operation of this type that has the reference."""
        digest = reference_digest(self.name, acting_caller(caller), reference)
        found = await referenced(self._runtime, digest)
        return None if found is None else Handle(self._runtime, found)

    run_sync = twin(run)
    execute_sync = twin(execute)
    defer_sync = twin(defer, begin_sync)
    defer_many_sync = twin(defer_many)
    find_sync = twin(find)

    def __repr__(self) -> str:
        return f"<duly.Operation {self.name}>"


def paired(
    values: Iterable[Any], keys: Iterable[str | None] | None
) -> tuple[list[Any], list[str | None]]:
    """For Duly's own packages: check the arguments of a `defer_many`, and return both as lists."""
    if isinstance(values, BaseModel | dict | str):
        raise Misuse("defer_many takes a list of values; use defer for one")
    if len(given := list(islice(values, MAX_MANY + 1))) > MAX_MANY:
        raise Misuse(f"defer_many takes at most {MAX_MANY:,} values; call it for each part")
    names: list[str | None]
    names = [None] * len(given) if keys is None else list(islice(keys, len(given) + 1))
    if len(names) != len(given) or isinstance(keys, str):
        raise Misuse(f"keys must be a list with one key for each of the {len(given):,} values")
    return given, names


def spec_of(operation: Operation[Any, Any]) -> OperationSpec:
    """For Duly's own packages: what the engine knows of an operation type."""
    return operation._spec


_Asker: TypeAlias = Caller | str | None


class _RunOptions(TypedDict, total=False):
    key: str | None
    caller: _Asker


class CommonOptions(TypedDict, total=False):
    """What both `defer` and `defer_many` take."""

    delay: Duration | None
    at: datetime | None
    caller: _Asker
    connection: object
    priority: int | None
    expires: Duration | datetime | None
    tags: Mapping[str, object] | None


class DeferOptions(CommonOptions, total=False):
    """What `Operation.defer` takes beside the value."""

    key: str | None
    reference: str | None


class Handler(Generic[V, O]):
    """An optional base for a class handler, as `class Issue(duly.Handler[Order, Invoice])`.

    mypy ignores what a class decorator returns. This tells it of the `Operation`'s methods.
    """

    if TYPE_CHECKING:
        name: ClassVar[str]

        @classmethod
        async def run(cls, value: V, **options: Unpack[_RunOptions]) -> O: ...
        @classmethod
        def run_sync(cls, value: V, **options: Unpack[_RunOptions]) -> O: ...
        @classmethod
        async def execute(cls, value: V, **options: Unpack[_RunOptions]) -> Execution[O]: ...
        @classmethod
        def execute_sync(cls, value: V, **options: Unpack[_RunOptions]) -> Execution[O]: ...
        @classmethod
        async def defer(cls, value: V, **options: Unpack[DeferOptions]) -> Handle[O]: ...
        @classmethod
        def defer_sync(cls, value: V, **options: Unpack[DeferOptions]) -> Handle[O]: ...
        @classmethod
        async def defer_many(cls, values: Iterable[V], **options: Any) -> list[Handle[O]]: ...
        @classmethod
        def defer_many_sync(cls, values: Iterable[V], **options: Any) -> list[Handle[O]]: ...
        @classmethod
        async def find(cls, reference: str, *, caller: _Asker = None) -> Handle[O] | None: ...
        @classmethod
        def find_sync(cls, reference: str, *, caller: _Asker = None) -> Handle[O] | None: ...


R = TypeVar("R")
V_contra = TypeVar("V_contra", contravariant=True)


R_co = TypeVar("R_co", covariant=True)


class _Handles(Protocol[V_contra, R_co]):
    def handle(self, value: V_contra, /) -> R_co: ...


class _HandlesInContext(Protocol[V_contra, R_co]):
    def handle(self, value: V_contra, ctx: Context, /) -> R_co: ...


class Declare(Protocol):
    """The decorator of `App.operation`, typed so that an editor learns the value and the outcome.

    It takes a function or a class, with or without a context, `async` or not.
    """

    @overload
    def __call__(self, handler: Callable[[V], Coroutine[Any, Any, R]], /) -> Operation[V, R]: ...
    @overload
    def __call__(
        self, handler: Callable[[V, Context], Coroutine[Any, Any, R]], /
    ) -> Operation[V, R]: ...
    @overload
    def __call__(self, handler: Callable[[V], R], /) -> Operation[V, R]: ...
    @overload
    def __call__(self, handler: Callable[[V, Context], R], /) -> Operation[V, R]: ...
    @overload
    def __call__(
        self, handler: type[_Handles[V, Coroutine[Any, Any, R]]], /
    ) -> Operation[V, R]: ...
    @overload
    def __call__(
        self, handler: type[_HandlesInContext[V, Coroutine[Any, Any, R]]], /
    ) -> Operation[V, R]: ...
    @overload
    def __call__(self, handler: type[_Handles[V, R]], /) -> Operation[V, R]: ...
    @overload
    def __call__(self, handler: type[_HandlesInContext[V, R]], /) -> Operation[V, R]: ...
