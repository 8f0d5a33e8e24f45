"""A declared operation type, and the ways to ask for one."""

import inspect
from collections.abc import Iterable
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import BaseModel

from duly.engine import inline
from duly.engine.admit import admit, admit_over, prepare
from duly.engine.handle import Handle
from duly.engine.handler import read_handler
from duly.engine.inline import Execution
from duly.engine.options import Options, check_name, check_options, read_route
from duly.engine.twins import twin
from duly.model.caller import Caller, as_caller
from duly.model.codec import MAX_VIOLATIONS, Codec
from duly.model.errors import DeclarationError, InvalidValue, Misuse, Violation
from duly.model.retry import ONCE, Retry
from duly.model.time import Duration, due_time, to_seconds

if TYPE_CHECKING:
    from duly.engine.app import App

V = TypeVar("V", bound=BaseModel)
O = TypeVar("O")  # noqa: E741

MAX_MANY = 1_000_000


class Operation(Generic[V, O]):
    """A handler with its name, its value and outcome types, and its options.

    Made by `App.operation`. Each method has a blocking twin, named with `_sync`.
    """

    def __init__(self, app: "App", name: str, target: Any, options: Options) -> None:
        self.app = app
        self.name = name
        self.handler = handler = read_handler(name, target)
        self.module: str = target.__module__
        self.qualname: str = target.__qualname__
        self.__doc__ = inspect.cleandoc(target.__doc__ or "")
        try:
            check_options(options, handler)
            route = options.get("route")
            self.route = None if route is None else read_route(route, handler)
            self.timeout = to_seconds(options.get("timeout", 3600), "timeout", positive=True)
            self.queue = check_name(options.get("queue", "default"), "queue")
        except Misuse as error:
            raise DeclarationError(f'operation "{name}": {error}') from None
        self.deferred = options.get("deferred", False)
        self.retry = options.get("retry", Retry()) or ONCE
        self.priority = options.get("priority", 0)
        self.serial_by = options.get("serial_by")
        self.limit = options.get("limit")
        self.takes_turns = self.serial_by is not None or self.limit is not None
        self.on_dead_letter = options.get("on_dead_letter")
        self.values: Codec[V] = Codec(handler.value_type, f'the value of "{name}"')
        self.outcomes: Codec[O] = Codec(handler.outcome_type, f'the outcome of "{name}"')

    async def run(self, value: V, *, caller: Caller | str | None = None) -> O:
        """Run it inline, once, and return the outcome. Raises `Rejected`, `Failed` or `Cancelled`."""
        return (await self.execute(value, caller=caller)).outcome

    async def execute(self, value: V, *, caller: Caller | str | None = None) -> Execution[O]:
        """Run it inline as `run` does, and return its ID with the outcome."""
        return await inline.execute(self, self._encode(value), as_caller(caller))

    async def defer(
        self,
        value: V,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        caller: Caller | str | None = None,
        connection: object = None,
    ) -> Handle[O]:
        """Store it for a worker to run: now, after `delay`, or at `at`. Returns once it is durable.

        With `connection`, it joins that connection's transaction, and exists only if you commit.
        """
        text, due = self._encode(value), due_time(delay, at)
        session = await self.app.session()
        key, joined = session.store.hash_key, connection is not None
        admission = prepare(self, text, as_caller(caller), key, *due, joined=joined)
        if joined:
            await admit_over(session, (admission,), connection)
        else:
            await session.admissions.submit((admission,), len(text))
        return Handle(self.app, admission.id)

    async def defer_many(
        self,
        values: Iterable[V],
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        caller: Caller | str | None = None,
        connection: object = None,
    ) -> list[Handle[O]]:
        """Defer one operation for each value. If any value is invalid, none is stored.

        Up to 10,000 values, or 16 MiB, commit together; more commit in order, in such parts.
        With `connection`, all of them join that connection's transaction.
        """
        texts, due, asker = self._encode_many(values), due_time(delay, at), as_caller(caller)
        session = await self.app.session()
        key, joined = session.store.hash_key, connection is not None
        admissions = [prepare(self, text, asker, key, *due, joined=joined) for text in texts]
        if joined:
            await admit_over(session, admissions, connection)
        else:
            await admit(session, admissions)
        return [Handle(self.app, admission.id) for admission in admissions]

    run_sync = twin(run)
    execute_sync = twin(execute)
    defer_sync = twin(defer)
    defer_many_sync = twin(defer_many)

    def _encode(self, value: V) -> str:
        return self.values.encode(self.values.coerce(value))

    def _encode_many(self, values: Iterable[V]) -> list[str]:
        if isinstance(values, BaseModel | dict | str):
            raise Misuse("defer_many takes a list of values; use defer for one")
        given = list(islice(values, MAX_MANY + 1))
        if len(given) > MAX_MANY:
            raise Misuse(f"defer_many takes at most {MAX_MANY:,} values; call it for each part")
        texts: list[str] = []
        found: list[Violation] = []
        for index, value in enumerate(given):
            try:
                texts.append(self._encode(value))
            except InvalidValue as error:
                found += (
                    Violation(f"{index}.{v.field}".rstrip("."), v.code, v.message)
                    for v in error.violations
                )
                if len(found) >= MAX_VIOLATIONS:
                    break
        if found:
            raise InvalidValue(f'the list of values for "{self.name}"', found)
        return texts

    def __repr__(self) -> str:
        return f"<duly.Operation {self.name}>"
