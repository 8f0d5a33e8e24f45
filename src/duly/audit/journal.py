"""What an auditor reads: an app's observed journal, its observers, and the audit log."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import UUID

from duly.audit.feed import PAGE, POLL, Observed, Reader
from duly.audit.observers import Observer
from duly.engine.app import App, runtime_of
from duly.engine.commands.access import Access
from duly.engine.commands.read import known
from duly.engine.runtime.runtime import Runtime
from duly.engine.support.sync import twin
from duly.engine.worker.purge.observers import (
    KIND,
    OVERTAKEN,
    ObserverPlace,
    declared,
    load,
    overtaken_at,
)
from duly.model.caller import Caller, as_caller
from duly.model.errors import DeclarationError, StoreUnavailable, misnamed
from duly.model.ids import parse_id
from duly.model.names import check_name
from duly.store.audit_log import AuditEntry

log = logging.getLogger("duly.observer")


@dataclass(frozen=True)
class ObserverStatus:
    """How far an observer has got. `failures` counts those since it last took a record."""

    name: str
    cursor: str | None
    running: bool  # a worker holds its lease
    behind: bool  # records wait after its cursor
    failures: int
    error: str | None
    overtaken_at: str | None = None  # when a purge last took records that it had not read


class Journal:
    """The records of all operations as they are safe to show. Each coroutine has a `_sync` twin."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._declared = declared(runtime_of(app))

    async def read(self, after: str | None = None) -> list[Observed]:
        """Return the next records after a cursor, or the first. An empty list is the end, for now."""
        return await Reader((await runtime_of(self._app).store()), after).next()

    async def batches(
        self, after: str | None = None, *, follow: bool = False
    ) -> AsyncIterator[list[Observed]]:
        """Yield all records after a cursor, in lists of a bounded size.

        With `follow` it goes on for ever, through outages too, and a list is empty when none is new.
        """
        reader, down = Reader((await runtime_of(self._app).store()), after), False
        while True:
            try:
                batch, down = await reader.next(), False
            except StoreUnavailable as error:
                if not follow:
                    raise
                if not down:
                    log.warning("the journal waits for the store: %s", error)
                batch, down = [], True
            if batch or follow:
                yield batch
            if down or not reader.behind:
                if not follow:
                    return
                await asyncio.sleep(POLL)

    def observe(
        self, name: str, target: str | os.PathLike[str] | Callable[[Observed], object]
    ) -> None:
        """Have workers pass every record to `target`, in order and at least once.

        `target` is a file to append JSON Lines to, or a function of one record, sync or async.
        The store keeps its cursor under `name`; a new name starts from the beginning.
        """
        check_name(name, "an observer's name")
        if name in self._declared:
            raise DeclarationError(f'the observer "{name}" is declared twice; give one a new name')
        if isinstance(target, str | os.PathLike):
            observer = Observer(name, Path(target).absolute())
        elif callable(target):
            observer = Observer(name, target)
        else:
            raise DeclarationError(
                f"an observer is a file's path or a function, not {type(target).__name__}"
            )
        self._declared.add(name)
        runtime_of(self._app).chores.append(observer)

    async def observers(self) -> list[ObserverStatus]:
        """List by name the observers that this app declares, and those that have run."""
        store = await runtime_of(self._app).store()
        now, found = await store.now(), []
        for name in await self._names():
            it, _ = await load(store, name)
            running = it.holder is not None and it.until > now
            behind = bool(it.failures or await store.feed(it.cursor, 1))
            gap = await overtaken_at(store, name)
            found.append(
                ObserverStatus(name, it.cursor, running, behind, it.failures, it.error, gap)
            )
        return found

    async def replay(
        self, name: str, after: str | None = None, *, caller: Caller | str | None = None
    ) -> None:
        """Have an observer go on from a cursor, earlier or later, or else from the beginning.

        This takes the role `operator`, and is written to the audit log.
        """
        who = as_caller(caller)
        who.require("operator")
        store, names = (await runtime_of(self._app).store()), await self._names()
        if name not in names:
            raise misnamed("observer", name, names, "the observers are")
        await store.feed(after, 1)  # refuses a bad cursor
        data = {"observer": name, "after": after}
        await store.audit([AuditEntry("observer.replayed", who.id, None, data)])
        for notice in await store.documents(OVERTAKEN, name):
            await store.delete_document(notice)
        while True:
            old, version = await load(store, name)
            new = (
                replace(old, cursor=after)
                if old.holder
                else ObserverPlace(after, None, await store.now())
            )
            if await store.write_document(new.document(name, version)):
                return

    async def audit_log(
        self,
        after: str | UUID | None = None,
        *,
        operation_id: str | UUID | None = None,
        caller: Caller | str | None = None,
    ) -> list[AuditEntry]:
        """Return a page of the audit log, oldest first. This takes the role `auditor`.

        For the next page, give the last entry's ID as `after`. One that commits late is not missed.
        """
        as_caller(caller).require("auditor")
        last, subject = (None if it is None else parse_id(it) for it in (after, operation_id))
        return await (await runtime_of(self._app).store()).audit_log(last, PAGE, subject)

    audit_log_sync = twin(audit_log)
    read_sync = twin(read)
    observers_sync = twin(observers)
    replay_sync = twin(replay)

    async def _names(self) -> list[str]:
        documents = await (await runtime_of(self._app).store()).documents(KIND)
        return sorted(self._declared | {document.name for document in documents})


# A tenant's page is sifted from at most this many entries, so that no request reads the whole log.
_SIFTED = 5000


async def read_audit_log(
    runtime: Runtime,
    caller: Caller,
    after: str | None,
    limit: int,
    operation_id: str | None,
    *,
    backward: bool = False,
) -> tuple[list[AuditEntry], str | None]:
    """Return a page of the audit log, and the `after` of the next page if there may be one."""
    caller.require("auditor")
    size = limit + 1 if caller.tenant is None else max(limit + 1, _SIFTED)
    entries = shown = await (await runtime.store()).audit_log(
        after, size, operation_id, backward=backward
    )
    if caller.tenant is not None:
        found = await known(
            await runtime.store(), [e.operation_id for e in entries if e.operation_id]
        )
        own = {key for key, it in found.items() if Access.overseeing(caller).reaches(it)}
        shown = [e for e in entries if e.operation_id in own or _tenant_of(e) == caller.tenant]
    if len(shown) > limit:
        return shown[:limit], shown[limit - 1].id
    return shown, entries[-1].id if len(entries) == size else None


def _tenant_of(entry: AuditEntry) -> str | None:
    names_one = entry.action.startswith(("token.", "work.", "limit.", "bulk."))
    return entry.data.get("tenant") if names_one else None
