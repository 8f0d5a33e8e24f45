"""The one seam of encryption: a store that seals what goes in, and opens what comes out.

Each method of the port that carries users' data is here. The rest pass straight to the store.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, TypeVar, cast

from duly.model.journal import Record
from duly.model.keyring import Keyring
from duly.model.sealed import LABEL_KEY, SEALED_FACTS, Bound, why_sealed
from duly.store.audit_log import AuditEntry
from duly.store.capacity import UNLIMITED, Capacity
from duly.store.controls import Control
from duly.store.failures import Failure, FailureKind, in_brief
from duly.store.feed import Fed
from duly.store.inbox import Arrival, SignalFate, StoredSignal
from duly.store.labels import WHAT_IT_IS, Labelled, Labels
from duly.store.port import (
    Admission,
    Claims,
    Demand,
    Document,
    Exchange,
    Payloads,
    Query,
    Refusal,
    ScheduleChange,
    Served,
    Settlement,
    Store,
    Stored,
    Verdict,
)
from duly.store.schedules import ScheduleRow
from duly.store.sealing import Opener, Sealer
from duly.store.sql.base import SqlStore
from duly.store.sql.script import Script
from duly.store.unchecked import Placement

T = TypeVar("T")
Admitting = TypeVar("Admitting", Settlement, ScheduleChange)

_SEARCHED = 200  # operations at a time, where their views must be decrypted to be matched


class EncryptedStore:
    """Stands in for `bare`, which only ever sees ciphertext."""

    def __init__(self, bare: Store, keyring: Keyring, labels: Labels) -> None:
        self.bare, self.keyring, self.labels = bare, keyring, labels
        self.hash_key = labels.hash_key
        self._seal, self._open = Sealer(keyring), Opener(keyring)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.bare, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` says what the store can do, such as SQL."""
        return type(self.bare)

    async def admit(self, admissions: Sequence[Admission]) -> list[Refusal | None]:
        if not self.labels.exists:  # as where a command that creates no store defers by name
            await self.bare.require_encryption()
            self.labels = await Labels.make(self.bare, self.keyring, mixed=True)
        refusals = await self.bare.admit(self._rows(admissions))
        if doubts := self._doubts(refusals):
            again = self._rows([admissions[at] for at in doubts], fingerprints=False)
            _fill(refusals, doubts, await self.bare.admit(again))
        return refusals

    async def refusals(self, admissions: Sequence[Admission]) -> list[Refusal | None]:
        refusals = await self.bare.refusals(self.labels.hidden(admissions))
        if doubts := self._doubts(refusals):
            again = self.labels.hidden([admissions[at] for at in doubts], fingerprints=False)
            _fill(refusals, doubts, await self.bare.refusals(again))
        return refusals

    def _rows(self, rows: Sequence[Labelled], fingerprints: bool = True) -> list[Labelled]:
        return self._seal.values(self.labels.hidden(rows, fingerprints))

    def _doubts(self, answers: Sequence[Refusal | SignalFate | None]) -> list[int]:
        """The places of the conflicts that may be repeats of requests from before the keys came."""
        return (
            [at for at, it in enumerate(answers) if _is_conflict(it)] if self.labels.mixed else []
        )

    def _settlements(self, settlements: Sequence[Settlement]) -> list[Settlement]:
        return self._seal.settlements(self._labelled(settlements))

    def _changes(self, changes: Sequence[ScheduleChange]) -> list[ScheduleChange]:
        return list(map(self._seal.schedule_change, self._labelled(changes)))

    def _labelled(self, rows: Sequence[Admitting]) -> list[Admitting]:
        hidden = self.labels.hidden
        return [
            it._replace(admissions=hidden(it.admissions)) if it.admissions else it for it in rows
        ]

    def _signals(
        self, signals: Sequence[StoredSignal], fingerprints: bool = True
    ) -> list[StoredSignal]:
        return [self._seal.signal(self.labels.signal(it, fingerprints)) for it in signals]

    def _stored(self, it: Stored) -> Stored:
        return self.labels.shown(self._open.stored(it))

    def admit_here(self, admissions: Sequence[Admission]) -> list[Refusal | None] | None:
        refusals = self.bare.admit_here(self._rows(admissions)) if self.labels.exists else None
        return None if refusals and self._doubts(refusals) else refusals

    async def admit_with(
        self, admissions: Sequence[Admission], document: Document
    ) -> list[Refusal | None] | None:
        return await self.bare.admit_with(self._rows(admissions), self._seal.document(document))

    async def place(self, placements: Sequence[Placement]) -> None:
        await self.bare.place(self._rows(placements))

    async def claim(
        self,
        served: Sequence[Served],
        count: int,
        lease: int,
        data: str,
        last_try: bool,
        capacity: Capacity = UNLIMITED,
    ) -> Claims:
        claims = await self.bare.claim(served, count, lease, data, last_try, self._keyed(capacity))
        self._open.claims(claims)
        self.labels.show_claims(claims)
        return claims

    def _keyed(self, capacity: Capacity) -> Capacity:
        return capacity._replace(keys=self.keyring.ids)

    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        return await self.bare.settle(self._settlements(settlements))

    async def exchange(
        self, settlements: Sequence[Settlement], demand: Demand, workflows: Sequence[str]
    ) -> Exchange:
        demand = demand._replace(capacity=self._keyed(demand.capacity))
        answer = await self.bare.exchange(self._settlements(settlements), demand, workflows)
        self._open.claims(answer.claims)
        self.labels.show_claims(answer.claims)
        inboxes = {
            each: (now, self._open.arrivals(page, each))
            for each, (now, page) in answer.inboxes.items()
        }
        return Exchange(answer.applied, answer.claims, inboxes)

    async def read(self, ids: Sequence[str]) -> dict[str, Stored]:
        return self._opened(await self.bare.read(ids))

    def _opened(self, found: dict[str, Stored]) -> dict[str, Stored]:
        return {each: self._stored(it) for each, it in found.items()}

    async def payloads(self, ids: Sequence[str]) -> dict[str, Payloads]:
        found = await self.bare.payloads(ids)
        return {each: self._open.payloads(it, each) for each, it in found.items()}

    async def search(self, query: Query) -> list[Stored]:
        found: dict[str, Stored] = {}
        for terms in self.labels.forms(query.tags):
            asked = replace(query, tags=terms)
            page = await (self._showing(asked) if query.shows else self.bare.search(asked))
            found |= {it.id: it for it in page}
        return [self._stored(found[each]) for each in sorted(found, reverse=True)[: query.limit]]

    async def listed(
        self, by: Literal["tag", "owner", "tenant"], name: str, after: str | None, limit: int
    ) -> Sequence[str]:
        if by != "tag":
            return await self.bare.listed(by, name, after, limit)
        pages = [await self.bare.listed(by, it, after, limit) for [it] in self.labels.forms([name])]
        return sorted(chain(*pages), reverse=True)[:limit]

    async def referenced(self, reference: str) -> str | None:
        return await self.bare.referenced(self.labels.digest(reference))

    async def failures(self, kind: FailureKind, after: str | None, limit: int) -> list[Failure]:
        """The store cuts an error off, and so those that are encrypted are read again whole."""
        page = await self.bare.failures(kind, after, limit)
        ids = [it.id for it in page if f'"{SEALED_FACTS}":' in it.error]
        whole = await self.read(ids) if ids else {}
        return [
            it._replace(error=in_brief(whole[it.id].error or "")) if it.id in whole else it
            for it in page
        ]

    async def controls(self, scopes: Sequence[str]) -> tuple[int, dict[str, Control]]:
        now, found = await self.bare.controls(scopes)
        return now, {scope: self.labels.shown_control(it) for scope, it in found.items()}

    async def list_controls(self, lane_type: str, after: str, limit: int) -> list[Control]:
        page = await self.bare.list_controls(lane_type, after, limit)
        return list(map(self.labels.shown_control, page))

    async def write_controls(self, changes: Sequence[tuple[str | None, Control]]) -> list[bool]:
        return await self.bare.write_controls([self.labels.hidden_change(*it) for it in changes])

    async def audit(self, entries: Sequence[AuditEntry]) -> None:
        await self.bare.audit(list(map(self.labels.hidden_entry, entries)))

    async def audit_log(
        self,
        after: str | None = None,
        limit: int = 100,
        operation_id: str | None = None,
        *,
        backward: bool = False,
    ) -> list[AuditEntry]:
        page = await self.bare.audit_log(after, limit, operation_id, backward=backward)
        return list(map(self.labels.shown_entry, page))

    async def _showing(self, query: Query) -> list[Stored]:
        """The store cannot look into views, so they are matched here."""
        found: list[Stored] = []
        wider = replace(query, shows=(), limit=_SEARCHED)
        while len(found) < query.limit and (page := await self.bare.search(wider)):
            for_page = await self.payloads([it.id for it in page])
            views = {each: it.value_view or "" for each, it in for_page.items()}
            found += (it for it in page if all(t in views.get(it.id, "") for t in query.shows))
            wider = replace(wider, after=page[-1].id)
        return found[: query.limit]

    async def journal(self, operation_id: str, after: int = 0) -> list[Record]:
        return list(map(self._open.record, await self.bare.journal(operation_id, after)))

    async def feed(self, after: str | None, limit: int) -> list[Fed]:
        fed = await self.bare.feed(after, limit)
        return [Fed(cursor, self._open.record(record), size) for cursor, record, size in fed]

    async def views(self, records: Sequence[Record]) -> list[str | None]:
        return list(map(self._open.view, await self.bare.views(records), records))

    async def note_progress(self, notes: Sequence[tuple[str, int, str]]) -> set[str]:
        seal = self.keyring.seal
        return await self.bare.note_progress(
            [(each, attempt, seal(text, Bound.PROGRESS, each)) for each, attempt, text in notes]
        )

    async def save(self, operation_id: str, attempt: int, value: str) -> bool:
        sealed = self.keyring.seal(value, Bound.SAVED, operation_id)
        return await self.bare.save(operation_id, attempt, sealed)

    async def saved(self, operation_id: str) -> str | None:
        return self._open.text(await self.bare.saved(operation_id), Bound.SAVED, operation_id)

    async def arrivals(self, asked: Sequence[tuple[str, str]]) -> tuple[int, list[list[Arrival]]]:
        now, pages = await self.bare.arrivals(asked)
        return now, list(map(self._open.arrivals, pages, (each for each, _ in asked)))

    async def send(self, signals: Sequence[StoredSignal]) -> list[SignalFate]:
        sent = await self.bare.send(self._signals(signals))
        if doubts := self._doubts(sent):
            again = self._signals([signals[at] for at in doubts], fingerprints=False)
            _fill(sent, doubts, await self.bare.send(again))
        return sent

    async def signals(
        self, operation_id: str, ids: Sequence[str] | None = None
    ) -> list[StoredSignal]:
        return list(map(self._open.signal, await self.bare.signals(operation_id, ids)))

    async def schedules(self, ids: Sequence[str]) -> dict[str, ScheduleRow]:
        found = await self.bare.schedules(ids)
        return {each: self._open.schedule(it) for each, it in found.items()}

    async def change_schedules(self, changes: Sequence[ScheduleChange]) -> list[bool]:
        return await self.bare.change_schedules(self._changes(changes))

    async def documents(self, kind: str, name: str | None = None) -> list[Document]:
        return list(map(self._open.document, await self.bare.documents(kind, name)))

    async def named_documents(self, kind: str, names: Sequence[str]) -> list[Document]:
        return list(map(self._open.document, await self.bare.named_documents(kind, names)))

    async def document_range(
        self, kind: str, after: str, before: str, limit: int
    ) -> list[Document]:
        found = await self.bare.document_range(kind, after, before, limit)
        return list(map(self._open.document, found))

    async def write_document(self, document: Document) -> bool:
        return await self.bare.write_document(self._seal.document(document))

    async def delete_document(self, document: Document) -> bool:
        return await self.bare.delete_document(
            Document(document.kind, document.name, "", document.version)
        )

    # The scripts that join users' transactions, which only a SQL store has.

    @property
    def _sql(self) -> SqlStore:
        return cast(SqlStore, self.bare)

    def admitting(self, admissions: Sequence[Admission]) -> Script[list[Refusal | None]]:
        refusals = yield from self._sql.admitting(self._rows(admissions))
        if doubts := self._doubts(refusals):
            again = self._rows([admissions[at] for at in doubts], fingerprints=False)
            _fill(refusals, doubts, (yield from self._sql.admitting(again)))
        return refusals

    def settling(self, settlements: Sequence[Settlement]) -> Script[list[bool]]:
        return self._sql.settling(self._settlements(settlements))

    def sending(self, signals: Sequence[StoredSignal]) -> Script[list[SignalFate]]:
        sent = yield from self._sql.sending(self._signals(signals))
        if doubts := self._doubts(sent):
            again = self._signals([signals[at] for at in doubts], fingerprints=False)
            _fill(sent, doubts, (yield from self._sql.sending(again)))
        return sent

    def changing_schedules(self, changes: Sequence[ScheduleChange]) -> Script[list[bool]]:
        return self._sql.changing_schedules(self._changes(changes))

    def reading(self, ids: Sequence[str]) -> Script[dict[str, Stored]]:
        return self._opened((yield from self._sql.reading(ids)))

    def reading_value(self, operation_id: str) -> Script[str | None]:
        text = yield from self._sql.reading_value(operation_id)
        return self._open.text(text, Bound.VALUE, operation_id)

    def reading_schedule(self, key: str) -> Script[tuple[int, ScheduleRow | None]]:
        now, row = yield from self._sql.reading_schedule(key)
        return now, row and self._open.schedule(row)


def _is_conflict(answer: Refusal | SignalFate | None) -> bool:
    return (
        answer.verdict is Verdict.CONFLICT
        if isinstance(answer, Refusal)
        else answer is SignalFate.CONFLICT
    )


def _fill(answers: list[T], places: Sequence[int], others: Sequence[T]) -> None:
    for at, other in zip(places, others, strict=True):
        answers[at] = other


async def encrypted(store: Store, keyring: Keyring | None, *, create: bool = False) -> Store:
    """Put the seam before a store. With no keys there is none, and so it costs nothing."""
    if keyring is None:
        return store
    try:
        labels = await Labels.read(store, keyring)
        if create and not labels.exists:
            labels = await Labels.make(store, keyring)
        return cast(Store, EncryptedStore(store, keyring, labels))
    except BaseException:
        await store.close()
        raise


def identity_of(store: Store) -> bytes:
    """The store's own hash key, which is the same for processes with keys and without."""
    return store.bare.hash_key if isinstance(store, EncryptedStore) else store.hash_key


async def require_label_key(store: Store) -> None:
    """Raise where a process lacks the keys, since a label would then quietly match nothing."""
    if isinstance(store, EncryptedStore):
        if store.labels.exists:
            store.labels.require()
    elif found := await store.documents(LABEL_KEY):
        raise why_sealed(found[0].body, WHAT_IT_IS)


def keyring_of(store: Store) -> Keyring | None:
    """The keys that a store was opened with."""
    return store.keyring if isinstance(store, EncryptedStore) else None
