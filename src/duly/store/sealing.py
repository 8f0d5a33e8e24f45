"""Which fields of the port's data are encrypted, and what each is bound to.

What does not decrypt stays in its field as `Unopened`, so it harms nothing else in its batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from duly.model.journal import Record
from duly.model.keyring import Keyring
from duly.model.sealed import (
    SEALED_FACTS,
    Bound,
    document_subject,
    is_private,
    is_sealed,
    signal_subject,
)
from duly.model.states import Event
from duly.store.inbox import Arrival, StoredSignal
from duly.store.port import (
    Admission,
    Claim,
    Document,
    OpenedDocument,
    Payloads,
    ScheduleChange,
    Settlement,
    Stored,
    stamp,
)
from duly.store.schedules import ScheduleRow
from duly.store.sealed_facts import ERROR, RECORD
from duly.store.unchecked import Placement

Row = TypeVar("Row", Admission, Placement, Claim, Settlement)
Valued = TypeVar("Valued", Admission, Placement)

_VALUE, _VALUE_VIEW = Bound.VALUE, Bound.VALUE_VIEW
_OUTCOME, _OUTCOME_VIEW = Bound.OUTCOME, Bound.OUTCOME_VIEW
_VALUE_AT = {kind: kind._fields.index("value") for kind in (Admission, Placement, Claim)}
_OUTCOME_AT = Settlement._fields.index("outcome")


@dataclass(frozen=True, slots=True)
class Sealer:
    """Encrypts what goes to a store."""

    keyring: Keyring

    def text(self, text: str | None, part: Bound, subject: str) -> str | None:
        return None if text is None else self.keyring.seal(text, part, subject)

    def values(self, rows: Sequence[Valued]) -> list[Valued]:
        """Admissions or placements."""
        texts = [(it.value, it.id) for it in rows if it.value is not None]
        values, text = iter(self.keyring.seal_all(texts, _VALUE)), self.text
        return [
            _with_pair(
                it,
                _VALUE_AT[type(it)],
                None if it.value is None else next(values),
                it.value_view and text(it.value_view, _VALUE_VIEW, it.id),
            )
            for it in rows
        ]

    def settlements(self, settlements: Sequence[Settlement]) -> list[Settlement]:
        return list(map(self._settlement, settlements))

    def _settlement(self, it: Settlement) -> Settlement:
        if it.outcome is not None or it.outcome_view is not None:
            outcome = self.text(it.outcome, _OUTCOME, it.id)
            view = it.outcome_view and self.text(it.outcome_view, _OUTCOME_VIEW, it.id)
            it = _with_pair(it, _OUTCOME_AT, outcome, view)
        if it.data or it.cause_data or it.error or it.admissions or it.answer is not None:
            return it._replace(
                data=RECORD.seal(self.keyring, it.data, it.id),
                cause_data=RECORD.seal(self.keyring, it.cause_data, it.id),
                error=ERROR.seal(self.keyring, it.error, it.id),
                answer=self.text(it.answer, Bound.ANSWER, it.id),
                admissions=self.values(it.admissions) or (),
            )
        return it

    def signal(self, it: StoredSignal) -> StoredSignal:
        subject = signal_subject(it.operation_id, it.id)
        return it._replace(
            value=self.text(it.value, Bound.SIGNAL, subject),
            value_view=self.text(it.value_view, Bound.SIGNAL_VIEW, subject),
        )

    def schedule_change(self, it: ScheduleChange) -> ScheduleChange:
        """The value from before is dropped, so that `written` sends only one that has changed."""
        row = it.written
        return it._replace(
            before=it.before and it.before._replace(value=None),
            after=row and row._replace(value=self.text(row.value, Bound.SCHEDULE, it.id)),
            admissions=self.values(it.admissions),
        )

    def document(self, it: Document) -> Document:
        if not is_private(it.kind):
            return it
        body = self.keyring.seal(it.body, Bound.DOCUMENT, document_subject(it.kind, it.name))
        return Document(it.kind, it.name, body, it.version)


@dataclass(frozen=True, slots=True)
class Opener:
    """Decrypts what comes from a store."""

    keyring: Keyring

    def text(self, text: str | None, part: Bound, subject: str) -> str | None:
        return None if text is None else self.keyring.try_open(text, part, subject)

    def claims(self, claims: list[Claim]) -> None:
        """In place, since the list carries more than its items."""
        text, at = self.text, _VALUE_AT[Claim]
        for place, it in enumerate(claims):
            value, view = text(it.value, _VALUE, it.id), it.value_view
            if view and is_sealed(view := text(view, _VALUE_VIEW, it.id)):
                value = view  # without it, nothing says what of the value is sensitive
            if it.error:
                it = it._replace(error=self.error(it.error, it.id))
            claims[place] = _with_pair(it, at, value, view)

    def stored(self, it: Stored) -> Stored:
        if it.progress is None and it.error is None:
            return it
        progress = self.text(it.progress, Bound.PROGRESS, it.id)
        return replace(it, progress=progress, error=self.error(it.error, it.id))

    def error(self, text: str | None, operation_id: str) -> str | None:
        return ERROR.open(self.keyring, text, operation_id)

    def payloads(self, it: Payloads, operation_id: str) -> Payloads:
        return Payloads(
            self.text(it.value, _VALUE, operation_id),
            self.text(it.value_view, _VALUE_VIEW, operation_id),
            self.text(it.outcome, _OUTCOME, operation_id),
            self.text(it.outcome_view, _OUTCOME_VIEW, operation_id),
            self.text(it.answer, Bound.ANSWER, operation_id),
            it.outcome_lost,
        )

    def view(self, text: str | None, record: Record) -> str | None:
        """A record's view is the projection or, where that would be the same, the whole."""
        accepted = record.event is Event.ACCEPTED
        whole, projected = (_VALUE, _VALUE_VIEW) if accepted else (_OUTCOME, _OUTCOME_VIEW)
        opened = self.text(text, whole, record.operation.id)
        return self.text(text, projected, record.operation.id) if is_sealed(opened) else opened

    def record(self, it: Record) -> Record:
        if SEALED_FACTS not in it.data:
            return it
        return replace(it, data=RECORD.opened(self.keyring, it.data, it.operation.id))

    def arrivals(self, page: Sequence[Arrival], operation_id: str) -> list[Arrival]:
        return [
            it._replace(
                body=self.text(it.body, Bound.SIGNAL, signal_subject(operation_id, it.id))
                if it.name
                else self.text(it.body, _OUTCOME, it.id),
                error=self.error(it.error, it.id),
            )
            for it in page
        ]

    def signal(self, it: StoredSignal) -> StoredSignal:
        subject = signal_subject(it.operation_id, it.id)
        return it._replace(
            value=self.text(it.value, Bound.SIGNAL, subject),
            value_view=self.text(it.value_view, Bound.SIGNAL_VIEW, subject),
        )

    def schedule(self, it: ScheduleRow) -> ScheduleRow:
        return it._replace(value=self.text(it.value, Bound.SCHEDULE, it.id))

    def document(self, it: Document) -> Document:
        if not is_private(it.kind):
            return it
        body = self.keyring.try_open(it.body, Bound.DOCUMENT, document_subject(it.kind, it.name))
        return OpenedDocument(it.kind, it.name, body, it.version, stored_stamp=stamp(it))


def _with_pair(row: Row, at: int, text: str | None, view: str | None) -> Row:
    """Replace a field and the next one, its view. This takes a third of the time of `_replace`."""
    return tuple.__new__(type(row), row[:at] + (text, view) + row[at + 2 :])  # noqa: RUF005
