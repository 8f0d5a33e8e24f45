"""Resumes the unfinished workflows of a store against an app's code, with no effects."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NoReturn

from duly.engine.app import App, runtime_of
from duly.engine.declare.spec import OperationSpec
from duly.engine.execution.decide import other_kind
from duly.engine.runtime.runtime import Runtime
from duly.engine.support.current import current_attempt
from duly.engine.worker.purge.scopes import types_of_strangers
from duly.engine.workflow.catch_up import PAGE, catch_up
from duly.engine.workflow.resume import new_run
from duly.model import history
from duly.model.errors import DulyError, Misuse, StoreError
from duly.model.failure import describe
from duly.model.options import Options
from duly.model.scrub import scrub
from duly.model.states import State
from duly.store.port import Claim, Query, Store, Stored

MOST_NAMED = 20
_AT_ONCE = 10
_STATES = State.ACCEPTED, State.WAITING, State.RETRY_SCHEDULED, State.RUNNING


@dataclass(frozen=True, slots=True)
class UnfitRun:
    """A stored run that the code could not carry on."""

    id: str
    type: str
    what: str

    def __str__(self) -> str:
        return f'UNFIT: "{self.type}" {self.id}: {self.what}'


@dataclass(slots=True)
class Findings:
    """`unfit` counts by type. `named` has the first of each type, and others up to `MOST_NAMED`."""

    checked: int = 0
    unfit: Counter[str] = field(default_factory=Counter)
    named: list[UnfitRun] = field(default_factory=list)

    def add(self, it: Stored, what: str | None) -> None:
        """Count a run, and `what` is wrong with it."""
        self.checked += 1
        if what:
            if len(self.named) < MOST_NAMED or it.type not in self.unfit:
                self.named.append(UnfitRun(it.id, it.type, what))
            self.unfit[it.type] += 1


async def check_runs(app: App, former_types: Collection[str]) -> Findings:
    """Check every run but those of other apps. The `former_types` are known to be of this one."""
    runtime, findings = runtime_of(app), Findings()
    store = await runtime.store()
    strangers = await types_of_strangers(store, runtime) - {*former_types}
    async for page in _unfinished(store):
        runs = [it for it in page if it.type not in strangers and _is_run(runtime, it)]
        for at in range(0, len(runs), _AT_ONCE):
            some = runs[at : at + _AT_ONCE]
            problems = await asyncio.gather(*(_problem(runtime, store, it) for it in some))
            for it, what in zip(some, problems, strict=True):
                findings.add(it, what)
    return findings


async def _unfinished(store: Store) -> AsyncIterator[list[Stored]]:
    for state in _STATES:
        after = None
        while page := await store.search(Query(state=state, after=after, limit=1000)):
            yield page
            after = page[-1].id


def _is_run(runtime: Runtime, it: Stored) -> bool:
    spec = runtime.specs.get(it.type)
    return Options.load(it.options).workflow or bool(spec and spec.options.workflow)


async def _problem(runtime: Runtime, store: Store, it: Stored) -> str | None:
    if (spec := runtime.specs.get(it.type)) is None:
        return "its type is no longer declared; keep that until its runs have ended"
    if change := other_kind(spec, it.options):
        return change.message
    if (payloads := (await store.payloads([it.id])).get(it.id)) is None:
        return None  # it has ended meanwhile, and is purged
    secrets = list(spec.values.secrets(payloads.value, payloads.value_view))
    current_attempt.set(_Rehearsal(it, spec, payloads.value, payloads.value_view))
    try:
        value = spec.values.decode(payloads.value or "null", whole=True)
        run, body = new_run(runtime, spec, it.origin_id or it.id, store.hash_key, value)
        try:
            await catch_up(run, store, it.id, it.sequence, body)
        finally:
            secrets += run.secrets()
            run.close()
        return await _unreadable_signal(store, spec, it.id)
    except StoreError:
        raise
    except Exception as error:
        return _tell(error, secrets)


async def _unreadable_signal(store: Store, spec: OperationSpec, run_id: str) -> str | None:
    """Look at the signals that the run has yet to receive."""
    if not (sent := {it.id for it in await store.signals(run_id) if it.name}):
        return None
    entries = (it for record in await store.journal(run_id) for it in history.entries_of(record))
    waiting = sorted(sent.difference(it.id for it in entries if isinstance(it, history.Received)))
    for at in range(0, len(waiting), PAGE):
        for signal in await store.signals(run_id, waiting[at : at + PAGE]):
            about = f'its waiting signal "{signal.name}" ({signal.id})'
            if (declared := (spec.signals or {}).get(signal.name)) is None:
                return f"{about} is no longer declared; keep it in signals="
            try:
                declared.values.decode(signal.value or "null", whole=True)
            except Exception as error:
                secrets = declared.values.secrets(signal.value, signal.value_view)
                return f"{about} cannot be read: {_tell(error, secrets)}"
    return None


def _tell(error: Exception, secrets: Sequence[str]) -> str:
    if isinstance(error, DulyError):
        return scrub(str(error), secrets)
    return f"the code raises {describe(error, secrets).message}"


class _Rehearsal:
    """Stands for the attempt, so that `duly.context()` answers in a workflow's body."""

    transaction = None

    def __init__(
        self, it: Stored, spec: OperationSpec, value: str | None, view: str | None
    ) -> None:
        self.claim = Claim(
            it.id, it.type, it.priority, it.fence, it.sequence, max(it.attempt, 1), it.failures,
            it.losses, False, False, 0, it.owner, it.roles, it.correlation_id, it.causation_id,
            value, view, None, it.origin_id, options=it.options,
        )  # fmt: skip
        self.cancelled = self.began_in_format_1 = False
        self.resources: Any = None
        self.times_out_at = time.time() + spec.timeout

    async def begin(self, connection: Any) -> NoReturn:
        self.begin_sync(connection)

    def begin_sync(self, connection: Any) -> NoReturn:
        raise Misuse("a workflow has no transaction of its own; open one in a step")

    def borrow(self, thread: "Future[Any]") -> None:
        """Nothing interrupts a rehearsal."""
