"""Hides what operations are found and grouped by: tags, keys, references, lanes and fingerprints.

A store compares these, so they must stay the same across a rotation. They are hashed or encrypted
under one random *label key*, which the store keeps in a document that the app's keys encrypt.

A store that had work before it had keys is *mixed*. Its lanes, idempotency keys and references keep
their hashes, since new work must meet the old under them. Its tags and fingerprints are hidden from
then on, and are sought in both forms.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import msgspec

from duly.model.keyring import Keyring
from duly.model.options import Options
from duly.model.sealed import (
    LABEL_KEY,
    SEALED_FACTS,
    Bound,
    document_subject,
    is_sealed,
    require_clear,
    stand_in,
    why_sealed,
)
from duly.model.tags import Tags
from duly.store.audit_log import AuditEntry
from duly.store.controls import Control
from duly.store.inbox import StoredSignal
from duly.store.port import REPLAY_KEY, Admission, Claim, Document, Key, Store, Stored
from duly.store.sealed_facts import AUDIT, CONTROL
from duly.store.unchecked import UNCHECKED, Placement

Labelled = TypeVar("Labelled", Admission, Placement)

WHAT_IT_IS = "the store's key for tags, lanes, references and idempotency keys"
_NAME = "current"
_SUBJECT = document_subject(LABEL_KEY, _NAME)
_PLAIN, _HIDDEN = "v1:", "v2:"  # how a digest begins
_MARKS = ('"tags"', '"key"', '"asked"', f'"{SEALED_FACTS}"')  # of options that need a look
_ENTRIES_READ = 100


class _Body(str):
    """A control's decrypted body. A write must name the one that is `stored`."""

    stored: str


class Labels:
    """Without the label key, whatever needs it raises `Undecryptable`, and the rest goes on."""

    def __init__(self, text: str, hash_key: bytes) -> None:
        """`text` is the label key's document, as far as it decrypts. `hash_key` is the store's.

        A command that only reports makes no such document. With none, labels pass as they are.
        """
        self._text, self.hash_key = text, hash_key
        self.exists, self.mixed = bool(text), not text
        self._keyring: Keyring | None = None
        if text and not is_sealed(text):
            body = json.loads(text)
            self._key, self.mixed = bytes.fromhex(body["key"]), body["mixed"]
            self._keyring = Keyring([self._key])
            if not self.mixed:
                self.hash_key = bytes.fromhex(self._hash("hash key", "", 32))

    @classmethod
    async def read(cls, store: Store, keyring: Keyring) -> Self:
        """Read the label key from a bare store."""
        text = "".join(it.body for it in await store.documents(LABEL_KEY, _NAME))
        return cls(keyring.try_open(text, Bound.DOCUMENT, _SUBJECT), store.hash_key)

    @classmethod
    async def make(cls, store: Store, keyring: Keyring, mixed: bool = False) -> Self:
        """Store a label key, unless another process has just done so, and return the stored one."""
        body = json.dumps({"key": os.urandom(32).hex(), "mixed": mixed or await was_used(store)})
        sealed = keyring.seal(body, Bound.DOCUMENT, _SUBJECT)
        await store.write_document(Document(LABEL_KEY, _NAME, sealed))
        return await cls.read(store, keyring)

    def require(self) -> Keyring:
        """Return the label key's own keyring, or raise."""
        if self._keyring is None:
            raise why_sealed(self._text, WHAT_IT_IS)
        return self._keyring

    def _hash(self, purpose: str, text: str, size: int) -> str:
        self.require()
        person = purpose.encode()
        return hashlib.blake2b(
            text.encode(), key=self._key, person=person, digest_size=size
        ).hexdigest()

    def _terms(self, terms: Sequence[str]) -> Tags:
        return tuple(self._hash("term", term, 10) for term in terms)

    def forms(self, terms: Sequence[str]) -> list[Sequence[str]]:
        """Return each form in which the index may have an operation's terms."""
        if not (terms and self.exists):
            return [terms]
        return [self._terms(terms), terms] if self.mixed else [self._terms(terms)]

    def digest(self, digest: str) -> str:
        """Return what is stored for the digest of an idempotency key or of a reference."""
        if self.mixed or not digest.startswith(_PLAIN):
            return digest
        return _HIDDEN + self._hash("digest", digest, 32)

    def _fingerprint(self, fingerprint: str, digest: str) -> str:
        """Bound to its key, so that nobody sees which requests had the same value."""
        if fingerprint.startswith(_HIDDEN):  # that of a signal which is copied
            return fingerprint
        return _HIDDEN + self._hash("fingerprint", f"{digest} {fingerprint}", 16)

    def hidden(self, rows: Sequence[Labelled], fingerprints: bool = True) -> list[Labelled]:
        """Return admissions or placements as they are stored."""
        if not self.exists:
            return list(rows)
        return [self._row(it, fingerprints) if _is_labelled(it) else it for it in rows]

    def _row(self, it: Labelled, fingerprints: bool) -> Labelled:
        if it.fair_lane or (it.lane and not it.lane.startswith(UNCHECKED)):
            self.require()  # or else the lane was named with the wrong hash key
        terms = self._terms((it.tags or "").split())
        changes: dict[str, Any] = {
            "options": self._sealed_options(it.options, terms, it.id),
            "tags": " ".join(terms) or None,
        }
        if isinstance(it, Admission) and it.reference:
            self.require()
            changes["reference"] = self.digest(it.reference)
        if isinstance(it, Admission) and (key := it.key) and not key.digest.startswith(REPLAY_KEY):
            mark = self._fingerprint(key.fingerprint, key.digest)
            mark = mark if fingerprints else key.fingerprint
            changes["key"] = Key(self.digest(key.digest), mark, key.ttl)
        return it._replace(**changes)

    def _sealed_options(self, text: str | None, terms: Tags, operation_id: str) -> str | None:
        options = Options.load(text)
        require_clear(options.encrypted, f"the source of {Bound.LABELS.describe(operation_id)}")
        asked = options.asked
        if not any(private := (options.tags, options.key, asked.tags if asked else ())):
            return text
        sealed = self.require().seal(json.dumps(private), Bound.LABELS, operation_id)
        asked = asked and msgspec.structs.replace(asked, tags=())
        return msgspec.structs.replace(
            options, tags=(), key=None, asked=asked, encrypted=sealed, listed=terms
        ).dump()

    def _opened_options(self, stored: str, operation_id: str) -> str | None:
        options = Options.load(stored)
        if self._keyring is None or options.encrypted is None:
            return stored
        text = self._keyring.try_open(options.encrypted, Bound.LABELS, operation_id)
        if is_sealed(text):
            return msgspec.structs.replace(options, tags=(f"tags={stand_in(text)}",)).dump()
        tags, key, asked_tags = json.loads(text)
        asked = options.asked and msgspec.structs.replace(options.asked, tags=tuple(asked_tags))
        return msgspec.structs.replace(
            options, tags=tuple(tags), key=key, asked=asked, encrypted=None, listed=()
        ).dump()

    def show_claims(self, claims: list[Claim]) -> None:
        """In place, since the list carries more than its items."""
        for at, it in enumerate(claims):
            if it.options and SEALED_FACTS in it.options:
                claims[at] = it._replace(options=self._opened_options(it.options, it.id))

    def shown(self, it: Stored) -> Stored:
        """Return an operation with its tags and its lane's key."""
        if not it.options or SEALED_FACTS not in it.options:
            return it
        return replace(it, options=self._opened_options(it.options, it.id))

    def signal(self, it: StoredSignal, fingerprints: bool = True) -> StoredSignal:
        """Return a signal as it is stored. One without a key has its own ID in place of that."""
        if not self.exists:
            return it
        if it.key == it.id:
            return it._replace(fingerprint="")
        mark = self._fingerprint(it.fingerprint, it.key) if fingerprints else it.fingerprint
        return it._replace(key=self.digest(it.key), fingerprint=mark)

    def hidden_entry(self, it: AuditEntry) -> AuditEntry:
        """Return an audit entry as it is stored."""
        if not (self.exists and AUDIT.private(it.data)):
            return it
        return replace(it, data=AUDIT.sealed(self.require(), it.data, it.id))

    def shown_entry(self, it: AuditEntry) -> AuditEntry:
        """Undo `hidden_entry`."""
        return (
            replace(it, data=AUDIT.opened(self._keyring, it.data, it.id)) if self._keyring else it
        )

    def hidden_change(self, before: str | None, it: Control) -> tuple[str | None, Control]:
        """Return a change to a control as it is written."""
        if it.lane_type and self.exists:
            it = it._replace(body=CONTROL.seal(self.require(), it.body, it.scope))
        return before.stored if isinstance(before, _Body) else before, it

    def shown_control(self, it: Control) -> Control:
        """Return a control with its lane's key."""
        if self._keyring is None or it.body is None:
            return it
        body = _Body(CONTROL.open(self._keyring, it.body, it.scope))
        body.stored = it.body
        return it._replace(body=body)


def _is_labelled(it: Admission | Placement) -> bool:
    if it.lane or it.fair_lane or (isinstance(it, Admission) and (it.key or it.reference)):
        return True
    return it.options is not None and any(mark in it.options for mark in _MARKS)


async def was_used(store: Store) -> bool:
    """Whether a store has had work. Keys and pauses outlast operations, so the audit log counts."""
    if await store.newest(None, None, 1):
        return True
    entries = await store.audit_log(limit=_ENTRIES_READ)
    return len(entries) == _ENTRIES_READ or any(not e.action.startswith("token.") for e in entries)
