"""Reading journals: a record from its stored fields, all of them as one feed, and its cursors."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from duly.model.errors import Misuse
from duly.model.journal import Record, Subject
from duly.model.scrub import screened
from duly.model.states import Event
from duly.model.time import NEVER, rfc3339, to_datetime

_SEAL = 6
_CURSOR = re.compile(r"c(?:[\w-]{4}){3,50}", re.ASCII)
# Nearly every journal has these three, so they are stored under short names, which the SQL and Lua
# of the hot paths spell out too. Format 1 stored the full names, and both are read.
SHORT_NAMES = {Event.ACCEPTED: "new", Event.ATTEMPT_STARTED: "run", Event.COMPLETED: "ok"}
_EVENTS = {short: event for event, short in SHORT_NAMES.items()}


class Fed(NamedTuple):
    """A record, and the cursor that resumes after it."""

    cursor: str
    record: Record
    size: int  # of its view, or 0 if it has none


class Feed(Protocol):
    """All records, in an order that never changes and that keeps each operation's own."""

    async def feed(self, after: str | None, limit: int) -> list[Fed]:
        """Return the records that follow a cursor, as far as none can still commit before them.

        Raises `Misuse` for a cursor that this store did not make.
        """

    async def unread(self, after: str | None, ids: Sequence[str]) -> set[str]:
        """Return those of the operations that have a record after a cursor."""

    async def views(self, records: Sequence[Record]) -> list[str | None]:
        """Return as JSON each acceptance's projected value and each completion's projected outcome."""


def seal(place: bytes, hash_key: bytes) -> str:
    """Make a cursor from a store's own spelling of a place, whose length is a multiple of three."""
    check = hashlib.blake2b(place, digest_size=_SEAL, key=hash_key, person=b"cursor").digest()
    return f"c{base64.urlsafe_b64encode(check + place).decode()}"


def unseal(cursor: str, hash_key: bytes) -> bytes:
    """Undo `seal`."""
    remedy = 'give the "cursor" of a record of this store, or none to start from the beginning'
    if not isinstance(cursor, str) or not _CURSOR.fullmatch(cursor):
        raise Misuse(f"that is not a cursor; {remedy}")
    place = base64.urlsafe_b64decode(cursor[1:])[_SEAL:]
    if seal(place, hash_key) != cursor:
        raise Misuse(f"that cursor is from another store, or is mistyped; {remedy}")
    return place


def stored_name(event: Event) -> str:
    """Return what a journal stores for an event."""
    return SHORT_NAMES.get(event, event)


def read_event(name: str) -> Event:
    """Undo `stored_name`."""
    return _EVENTS.get(name) or Event.read(name)


def to_record(row: Sequence[Any]) -> Record:
    """Read a record's own fields, followed by those of its operation."""
    event, sequence, at, attempt, due, text, operation_id, name, correlation_id, causation_id = row
    data = json.loads(text) if text else {}
    if "error" in data:
        data = screened(data)
    if due not in (None, NEVER) and event != Event.ATTEMPT_STOPPING:  # where it ends a lease
        data["due_at"] = rfc3339(to_datetime(due))
    subject = Subject(operation_id, name, correlation_id or operation_id, causation_id)
    return Record(read_event(event), sequence, to_datetime(at), subject, attempt, data)
