"""Carries out each confirmed action once, however often and to whichever nodes its form is sent.

A question's form has a random key. The first request that stores a receipt under that key acts, and
every other one waits for the result in the receipt. A secret is never put in a receipt.
"""

import asyncio
import contextlib
import hashlib
import json
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from duly.model.errors import Misuse, NotFound, StoreError
from duly.model.sealed import RECEIPTS
from duly.model.time import SECOND
from duly.store.port import Document, Store
from duly.web.core.endpoint import Call
from duly.web.core.pages import Done, Form, here, link
from duly.web.core.problems import for_operator

KIND = RECEIPTS
KEY_SECONDS = 12 * 3600  # a receipt is kept for twice as long, so that clocks may differ
SILENCE_SECONDS = 60
SECRET_SECONDS = 10
_REPORT_SECONDS, _POLL_SECONDS = 1, 0.1
_SWEPT = 20
_NAME = re.compile(r"([0-9]{10})-[0-9a-f]{32}")  # of keys too
_LOST = {
    "title": "Interrupted",
    "status": 503,
    "code": "action.interrupted",
    "detail": "the server stopped reporting on this action, and some or all of it may be done; "
    "look before you do it again",
}


@dataclass(slots=True)
class ActionReceipt:
    """How far an action has come. Once it has ended, it has a `notice` or a `problem`."""

    verb: str
    onward: str
    total: int | None = None
    count: int = 0
    reported_at: int = 0
    notice: str | None = None
    had_secret: bool = False
    problem: dict[str, Any] | None = None

    @property
    def ended(self) -> bool:
        """Whether there is a result."""
        return self.notice is not None or self.problem is not None


def new_key() -> str:
    """Return the key for a question. It begins with the time, so old receipts sort first."""
    return f"{int(time.time())}-{secrets.token_hex(16)}"


def name_for(call: Call, key: str, form: Form) -> str:
    """Name a receipt. Someone who goes back and types something else asks for another action."""
    parts = _NAME.fullmatch(key)
    if not parts or abs(time.time() - int(parts[1])) > KEY_SECONDS:
        raise Misuse("this question was asked too long ago; check that it still holds, and confirm")
    return f"{parts[1]}-{_digest(key, here(call.request), sorted(form.items()))}"


class Receipts:
    """Runs actions apart from their requests, so that a closed tab does not stop one halfway."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[None]] = {}
        self._secrets: dict[str, str] = {}

    async def begin(
        self,
        call: Call,
        name: str,
        receipt: ActionReceipt,
        perform: Callable[[Call], Awaitable[Done]],
    ) -> None:
        """Start an action, unless some node has started it already."""
        store, name = await call.runtime.store(), _own(call, name)
        expired = str(int(time.time()) - 2 * KEY_SECONDS)
        for old in await store.document_range(KIND, "0", expired, _SWEPT):
            await store.delete_document(old)
        receipt.reported_at = await store.now()
        if await store.write_document(Document(KIND, name, json.dumps(asdict(receipt)))):
            task = asyncio.create_task(self._run(call, store, name, receipt, perform))
            self._running[name] = task
            task.add_done_callback(lambda _: self._running.pop(name))

    async def wait(self, call: Call, name: str, seconds: float) -> ActionReceipt:
        """Return a receipt when its action has ended, or as it is after so many seconds."""
        store, name = await call.runtime.store(), _own(call, name)
        began = time.monotonic()
        if task := self._running.get(name):
            await asyncio.wait([task], timeout=seconds)
        while found := await store.documents(KIND, name):
            receipt = ActionReceipt(**json.loads(found[0].body))
            if receipt.ended:
                return receipt
            silent = await store.now() - receipt.reported_at > SILENCE_SECONDS * SECOND
            if silent and name not in self._running:
                return replace(receipt, problem=_LOST)
            if time.monotonic() - began >= seconds:
                return receipt
            await asyncio.sleep(_POLL_SECONDS)
        raise NotFound("you have no such action from the last day; the audit log has older ones")

    def secret(self, call: Call, name: str) -> str | None:
        """Return a secret that this process has just made, for either press of a double click."""
        return self._secrets.get(_own(call, name))

    async def _run(
        self,
        call: Call,
        store: Store,
        name: str,
        receipt: ActionReceipt,
        perform: Callable[[Call], Awaitable[Done]],
    ) -> None:
        def count(so_far: int) -> None:
            receipt.count = so_far

        reporting = asyncio.create_task(_report(store, name, receipt))
        try:
            done = await perform(replace(call, on_progress=count))
        except Exception as error:
            receipt.problem = for_operator(error)
        else:
            receipt.notice, receipt.had_secret = done.notice, bool(done.secret)
            if done.to is not None:
                receipt.onward = link(call.request, done.to)
            if done.secret:
                self._secrets[name] = done.secret
        finally:
            reporting.cancel()
        for _ in range(SILENCE_SECONDS):
            if await _save(store, name, receipt):
                break
            await asyncio.sleep(_REPORT_SECONDS)
        if receipt.had_secret:
            asyncio.get_running_loop().call_later(SECRET_SECONDS, self._secrets.pop, name, None)


async def _report(store: Store, name: str, receipt: ActionReceipt) -> None:
    while True:
        await asyncio.sleep(_REPORT_SECONDS)
        await _save(store, name, receipt)


async def _save(store: Store, name: str, receipt: ActionReceipt) -> bool:
    with contextlib.suppress(StoreError):
        receipt.reported_at = await store.now()
        [stored] = await store.documents(KIND, name) or [Document(KIND, name, "")]
        return await store.write_document(replace(stored, body=json.dumps(asdict(receipt))))
    return False


def _own(call: Call, name: str) -> str:
    """The stored name, by which nobody reaches another caller's receipt."""
    asked_at = name[:10] if _NAME.fullmatch(name) else "0"
    return f"{asked_at}-{_digest(name, call.caller.id, call.caller.tenant)}"


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
