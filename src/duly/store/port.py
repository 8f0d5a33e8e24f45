"""The store port: what the engine asks of a store, and the data that crosses it.

A store holds no policy. The engine decides, and the store applies the decision if the fence still
stands. Each method is atomic, may be repeated after a lost reply, and raises `StoreUnavailable`
in bounded time when the store cannot be used. Times are microseconds on the store's clock.

What is made once per operation is a named tuple, which costs a third of a frozen dataclass.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, StrEnum, auto
from typing import Literal, NamedTuple, Protocol

from duly.model.credentials import mask_view
from duly.model.errors import StoreError
from duly.model.journal import Record
from duly.model.sealed import is_sealed
from duly.model.states import Event, State
from duly.model.time import NEVER
from duly.store.audit_log import AuditEntry, AuditLog
from duly.store.capacity import UNLIMITED, Capacity, Lack
from duly.store.controls import Controls, Gate
from duly.store.depths import Depth, SerialLane
from duly.store.failures import Failures
from duly.store.feed import Feed
from duly.store.inbox import Arrival, Inboxes
from duly.store.notes import Notes
from duly.store.parts import PartStore
from duly.store.retention import RetentionStore
from duly.store.schedules import ScheduleRow, ScheduleStore
from duly.store.unchecked import Placing

# The types share this many rows of counting, and each gets at least the second number.
COUNTED = 50_000
_LEAST_COUNTED = 100
REPLAY_KEY = "replay:"  # and a dead letter's ID: the key that its replay is admitted under


def share(types: int) -> int:
    """How far each of so many types is counted."""
    return max(COUNTED // max(types, 1), _LEAST_COUNTED)


class Stats(Protocol):
    """What an operator's overview reads. `after` is the last ID of the page before."""

    async def depths(self) -> list[Depth]:
        """Return the depth of each type that has unfinished operations, by name."""

    async def lines(self, lanes: Sequence[str]) -> dict[str, SerialLane]:
        """Return those of the `serial_by` lanes that have an unfinished operation."""

    async def newest(self, by: State | str | None, after: str | None, limit: int) -> Sequence[str]:
        """Walk the index of a state, a type or everything. It may have IDs in other states too."""


# Ranks 0 to 3 are priorities. An operation that one more loss would end waits at this rank.
LAST_TRY = 4


class Contended(StoreError):
    """Part of a call met someone else's lock, so send its items again, apart."""

    code = "store.contended"
    repeat = False  # whether what it met is a row that is there already


class Key(NamedTuple):
    """Lets only the first admission under `digest` through, until `ttl` after that one ends."""

    digest: str
    fingerprint: str
    ttl: int | None  # None keeps the key for as long as its operation


class Admission(NamedTuple):
    """A new operation. It is due at `at`, or after `delay`, and never before now.

    An inline operation starts in `running`, at fence 1, and `delay` is its lease. One that expires,
    after `expires_in` or at `expires_at`, is never due later than that.
    """

    id: str
    type: str
    queue: str
    priority: int
    owner: str
    roles: str | None
    value: str | None
    value_view: str | None = None
    delay: int = 0
    at: int | None = None
    correlation_id: str | None = None  # None for the root of a chain
    causation_id: str | None = None
    inline: bool = False
    lane: str | None = None
    reference: str | None = None
    key: Key | None = None
    trace: str | None = None  # the `traceparent` of whoever asked
    origin_id: str | None = None  # for a replay, the first operation in its line
    options: str | None = None  # the JSON of its `Options`
    expires_in: int | None = None
    expires_at: int | None = None
    fair_lane: str | None = None  # belongs to one type
    cost: int | None = None  # of each attempt, to the budget of its type
    tags: str | None = None  # the terms to list it under, between spaces

    @property
    def verdict(self) -> None:
        """As an answer, an admission stands for its own storing, so there is no `Verdict`."""


class Verdict(StrEnum):
    """Why an admission was not stored."""

    REPLAYED = "replayed"  # its key is taken, with the same fingerprint
    CONFLICT = "conflict"  # its key is taken, with another
    DUPLICATE = "duplicate"  # an unfinished operation has its reference


class Refusal(NamedTuple):
    """An admission gave way to the operation `id`."""

    verdict: Verdict
    id: str


def refusal_of(
    admission: Admission, keys: Mapping[str, Sequence[str]], references: Mapping[str, str]
) -> Refusal | None:
    """Judge by the live keys, each with its fingerprint and operation, and the taken references."""
    if admission.key and admission.key.digest in keys:
        fingerprint, first = keys[admission.key.digest]
        same = fingerprint == admission.key.fingerprint
        return Refusal(Verdict.REPLAYED if same else Verdict.CONFLICT, first)
    if admission.reference and admission.reference in references:
        return Refusal(Verdict.DUPLICATE, references[admission.reference])
    return None


class Served(NamedTuple):
    """A type that a worker serves, with the limits of its own `Gate`, and of each of its lanes'."""

    type: str
    running: int | None = None
    burst: int | None = None
    spacing: int = 0
    queue: str = "default"
    key_running: int | None = None
    key_burst: int | None = None
    key_spacing: int = 0
    shared: Sequence[Gate] = ()  # of which one at most is `costed`


class Claim(NamedTuple):
    """The right to run one attempt or, if `lost`, to judge one whose lease ran out.

    If `expired`, it is the right to end an operation that keeps its state, with no attempt begun.
    """

    id: str
    type: str
    priority: int
    fence: int
    sequence: int  # of the operation's last journal record
    attempt: int
    failures: int
    losses: int
    inline: bool
    lost: bool
    late: int  # how long it had been due; 0 if `lost`
    owner: str
    roles: str | None
    correlation_id: str | None
    causation_id: str | None
    value: str | None
    value_view: str | None
    trace: str | None
    origin_id: str | None = None
    error: str | None = None  # the operation's latest, only if `lost`
    options: str | None = None
    expired: bool = False
    saved: bool = False  # whether an earlier attempt has saved a value


class Claims(list[Claim]):
    """What a claim took. If a gate or a lane held something back, that may pass in `held_for`."""

    held_for: int | None = None
    cut: bool = False  # whether it left something for want of bytes
    lack: Lack | None = None


class Settlement(NamedTuple):
    """A move to `state`, applied only at `fence`, which it advances.

    It appends `cause` (if any) and then `event` to the journal, after `sequence`. A repeat is
    recognised by finding those records already there.
    """

    id: str
    fence: int
    sequence: int
    attempt: int | None  # None where the records belong to no attempt
    state: State
    event: Event
    outcome: str | None = None
    outcome_view: str | None = None
    data: str | None = None
    error: str | None = None
    cause: Event | None = None
    cause_data: str | None = None
    delay: int = 0  # this field and the next four count where `state` is not terminal
    at: int | None = None
    rank: int = 0
    failures: int = 0
    losses: int = 0
    answer: str | None = None  # an inline operation's outcome, kept with its key
    admissions: Sequence[Admission] = ()  # stored in the same commit, or refused in silence
    parent: str | None = None  # the workflow whose inbox is told of this ending
    ends: int = 0  # the last three count where `state` is `waiting`: so many unread ends wake it,
    listens: str | None = None  # and so does a signal with one of these names, between spaces
    read: Sequence[tuple[str, int, str]] = ()  # the entries that leave its inbox


class Demand(NamedTuple):
    """The arguments of `claim`."""

    served: Sequence[Served]
    room: int
    lease: int
    data: str
    last_try: bool
    capacity: Capacity = UNLIMITED


class Exchange(NamedTuple):
    """The answers of `settle` and `claim`.

    Where that saves a round trip, `inboxes` has what `arrivals` would say of each workflow's ends.
    """

    applied: list[bool]
    claims: Claims
    inboxes: Mapping[str, tuple[int, list[Arrival]]] = {}


@dataclass(frozen=True, slots=True)
class Stored:
    """An operation as it stood at `now`, without its value and outcome."""

    id: str
    type: str
    queue: str
    priority: int
    owner: str
    roles: str | None
    correlation_id: str | None
    causation_id: str | None
    inline: bool
    lane: str | None
    created_at: int
    state: State
    attempt: int
    error: str | None
    ended_at: int | None
    due: int | None  # this field and the next four mean nothing once it has ended
    fence: int
    sequence: int
    failures: int
    losses: int
    now: int
    purged: int  # a mask of `Part`
    origin_id: str | None = None
    options: str | None = None
    progress: str | None = None
    resolution: str | None = None  # of a failure: its replay's ID, or `DISMISSED`

    @property
    def due_at(self) -> int | None:
        """When it is next to run, if it waits for a time."""
        timed = self.state is not State.RUNNING and not self.state.terminal
        return self.due if timed and self.due != NEVER else None


@dataclass(frozen=True, slots=True)
class Payloads:
    """An operation's value and outcome as JSON. A view is `None` where it would be the same."""

    value: str | None
    value_view: str | None
    outcome: str | None
    outcome_view: str | None
    answer: str | None = None  # never projected, so only for a repeat of the request
    outcome_lost: bool = False  # it was stored, and something other than a purge took it

    def __post_init__(self) -> None:
        if not is_sealed(self.value_view):
            object.__setattr__(self, "value_view", mask_view(self.value_view))


@dataclass(frozen=True, slots=True)
class Query:
    """Selects operations, newest first. `after` is the last ID of the page before."""

    state: State | None = None
    type: str | None = None
    since: int | None = None
    until: int | None = None
    correlation_id: str | None = None
    owner: str | None = None
    tenant: str | None = None
    shows: Sequence[str] = ()  # texts that the projected value must hold
    after: str | None = None
    limit: int = 100
    among: Sequence[str] | None = None  # looks at these IDs alone
    lanes: Collection[str] | None = None
    queue: str | None = None
    tags: Sequence[str] = ()  # terms, under all of which it is listed

    @property
    def owner_suffix(self) -> str | None:
        """How `tenant`'s owners end. An owner is the JSON [ID, tenant], with inner quotes escaped."""
        return None if self.tenant is None else f",{json.dumps(self.tenant)}]"


@dataclass(frozen=True, slots=True)
class Upcoming:
    """The ID, due time and type of waiting operations that fall due after `now`, earliest first."""

    now: int
    timers: Sequence[tuple[str, int, str]]


@dataclass(frozen=True, slots=True)
class Document:
    """A small shared fact. It is written over `version` only; version 0 means that it is new."""

    kind: str
    name: str
    body: str
    version: int = 0


@dataclass(frozen=True, slots=True)
class OpenedDocument(Document):
    """A document that was decrypted. Its `stamp` is still that of what the store has."""

    stored_stamp: str = ""


def stamp(document: Document) -> str:
    """Tell bodies apart, as a version cannot: that restarts when a name is deleted and added."""
    if isinstance(document, OpenedDocument):
        return document.stored_stamp
    return hashlib.sha1(document.body.encode(), usedforsecurity=False).hexdigest()  # Redis has it


class ScheduleChange(NamedTuple):
    """Puts `after` in place of `before`, if that is still there. `None` is no row.

    The admissions, which are refused in silence, and the audit entries go in the same commit.
    """

    id: str
    before: ScheduleRow | None
    after: ScheduleRow | None
    admissions: Sequence[Admission] = ()
    entries: Sequence[AuditEntry] = ()

    @property
    def written(self) -> ScheduleRow | None:
        """The row to send, without a value that the store has already."""
        if self.before and self.after and self.before.value == self.after.value:
            return ScheduleRow(*self.after[:-1], None)
        return self.after


class Hint(Flag):
    """A reason to look at the store before the next poll. It may be lost, late or doubled."""

    DUE = auto()  # something may be claimable now
    SOON = auto()  # something may fall due shortly
    UNCHECKED = auto()  # something has been asked for by name
    BUSY = auto()  # a node is filling up, so the others should not wait for their turns


class Store(
    Stats,
    Failures,
    Feed,
    Inboxes,
    Controls,
    Notes,
    PartStore,
    Placing,
    AuditLog,
    RetentionStore,
    ScheduleStore,
    Protocol,
):
    """An open store, for use on one event loop."""

    hash_key: bytes
    remote: bool  # whether another process does the work, so that this one can go on meanwhile
    url: str  # opens this same store again, wherever the working directory is

    async def admit(self, admissions: Sequence[Admission]) -> list[Refusal | None]:
        """Store new operations, in order. `None` means stored, now or by an earlier call."""

    def admit_here(self, admissions: Sequence[Admission]) -> list[Refusal | None] | None:
        """`admit` on the calling thread, which has no loop and is blocked meanwhile.

        `None` leaves them to `admit`. They may have been stored all the same.
        """

    async def refusals(self, admissions: Sequence[Admission]) -> list[Refusal | None]:
        """Return what stands in the way of each new operation now. Nothing is written."""

    async def admit_with(
        self, admissions: Sequence[Admission], document: Document
    ) -> list[Refusal | None] | None:
        """Write `document` and admit in one commit, or return `None` if its version has moved."""

    async def change_schedules(self, changes: Sequence[ScheduleChange]) -> list[bool]:
        """Apply changes to different schedules, and say of each whether this call applied it.

        Those without audit entries are a worker's. They give way to a user's open transaction.
        """

    async def claim(
        self,
        served: Sequence[Served],
        count: int,
        lease: int,
        data: str,
        last_try: bool,
        capacity: Capacity = UNLIMITED,
    ) -> Claims:
        """Take up to `count`: lapsed leases, one last try if allowed, then by priority and age.

        Types with fair lanes take turns with one another, at the place of the oldest among them.
        `data` goes into each `attempt.started` record. A `waiting` workflow gets `operation.resumed`
        instead, and goes on with the same attempt.
        """

    async def renew(self, leases: Sequence[tuple[str, int]], lease: int) -> list[bool]:
        """Extend each (ID, fence) to `lease` from now, and say whether its fence still stands."""

    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        """Apply each settlement, and say whether it is applied, now or by an earlier call."""

    async def exchange(
        self, settlements: Sequence[Settlement], demand: Demand, workflows: Sequence[str]
    ) -> Exchange:
        """Settle attempts and then claim, at the cost of one call. `workflows` names those types."""

    async def upcoming(self, types: Sequence[str], horizon: int, limit: int) -> Upcoming:
        """Return the first `limit` timers that fall due within `horizon`."""

    async def read(self, ids: Sequence[str]) -> dict[str, Stored]:
        """Return those of the operations that exist."""

    async def payloads(self, ids: Sequence[str]) -> dict[str, Payloads]:
        """Return the values and outcomes of those of the operations that exist."""

    async def journal(self, operation_id: str, after: int = 0) -> list[Record]:
        """Return an operation's records in order, from the sequence that follows `after`."""

    async def search(self, query: Query) -> list[Stored]:
        """Return a page of operations."""

    async def listed(
        self, by: Literal["tag", "owner", "tenant"], name: str, after: str | None, limit: int
    ) -> Sequence[str]:
        """As `newest`, for a tag's term, an `owner_suffix`, or any owner but `local`."""

    async def referenced(self, reference: str) -> str | None:
        """Return the ID of the unfinished operation that has this reference."""

    async def documents(self, kind: str, name: str | None = None) -> list[Document]:
        """Return the documents of a kind, by name, or just the named one."""

    async def named_documents(self, kind: str, names: Sequence[str]) -> list[Document]:
        """Return those of the named documents that exist, in any order."""

    async def document_range(
        self, kind: str, after: str, before: str, limit: int
    ) -> list[Document]:
        """Return the first documents whose names lie between two ASCII ones, by name."""

    async def document_stamps(self, kind: str) -> dict[str, str]:
        """Return the `stamp` of each document of a kind, by name, without reading any body."""

    async def write_document(self, document: Document) -> bool:
        """Store a document as the next version, unless its version has moved."""

    async def delete_document(self, document: Document) -> bool:
        """Delete a document, unless its version has moved."""

    async def require_encryption(self) -> None:
        """From now on refuse users' data in clear text, and give no claims to a worker without keys."""

    async def check_writable(self) -> None:
        """Raise unless the store takes writes. Nothing is written."""

    async def now(self) -> int:
        """Read the store's clock."""

    def watch(self, listener: Callable[[Hint], None] | None) -> None:
        """Pass hints from other connections to `listener`, on this loop. `None` stops that."""

    def announce(self, hint: Hint) -> None:
        """Pass a hint to other connections, without waiting."""

    async def close(self) -> None:
        """Release connections and threads."""
