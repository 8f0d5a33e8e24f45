"""Stores an attempt's settlement, trying again for as long as its lease is kept."""

import json
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from duly.engine.execution.storms import Likeness, Storms, place_of
from duly.engine.runtime.session import Session
from duly.engine.support.current import labels
from duly.engine.support.moves import cancellation, load_error, marked, with_handler_end
from duly.model.errors import StoreError, StoreUnavailable
from duly.model.options import Options
from duly.model.scrub import printable
from duly.model.states import State
from duly.model.unknown_fields import UnknownFields
from duly.store.port import Claim, Settlement, Store, Stored

if TYPE_CHECKING:
    from duly.engine.execution.attempt import Attempt

log = logging.getLogger("duly.attempt")

_PAUSE = 0.1


class Settler:
    """Receives the batcher's answer directly, so that the attempt's task need not wait for it.

    Thousands of waiting tasks cost a drain a third of its rate, mostly in garbage collection.
    """

    __slots__ = ("_attempt", "_settlement")

    def __init__(self, attempt: "Attempt", settlement: Settlement) -> None:
        self._attempt = attempt
        self._settlement = settlement

    def send(self) -> None:
        """Queue the settlement."""
        settlement = self._settlement
        size = len(settlement.outcome or settlement.cause_data or "")
        self._attempt.session.settlements.push((settlement,), size, self)

    def done(self) -> bool:
        return False

    def set_result(self, answers: list[bool], /) -> None:
        if answers[0]:
            self._end(self._settlement)
        elif self._attempt.claim.lost:  # its own worker has taken it back
            self._end(None)
        else:
            self._attempt.session.spawn(self._pass_mark())

    async def _pass_mark(self) -> None:
        """The fence has moved. If a mark moved it, the attempt is still this worker's to end."""
        session = self._attempt.session
        try:
            applied = await settle_marked(session.store, self._attempt, self._settlement)
        except StoreError as error:
            self.set_exception(error)
        else:
            session.settled([applied] if applied else [])
            self._end(applied)

    def _end(self, applied: Settlement | None) -> None:
        if applied is None or applied.error or log.isEnabledFor(logging.DEBUG):
            attempt = self._attempt
            report(attempt.session, attempt.claim, applied or self._settlement, applied is not None)
        if applied is None:
            self._attempt.spec.meter.stale += 1
        self._attempt.release(applied)

    def set_exception(self, error: BaseException, /) -> None:
        attempt = self._attempt
        if isinstance(error, StoreUnavailable):
            attempt.session.loop.call_later(_PAUSE, self._again, error)
        else:
            self._give_up(error)

    def cancel(self) -> None:
        self._attempt.release(None)

    def _again(self, error: BaseException) -> None:
        if self._attempt.revoked or self._attempt.session.closing.is_set():
            self._give_up(error)
        else:
            self.send()

    def _give_up(self, error: BaseException) -> None:
        claim = self._attempt.claim
        log.error(
            "%s %s could not be settled: %s", claim.type, claim.id, error, extra=labels(claim)
        )
        self._attempt.release(None)


async def find_running(store: Store, claims: Sequence[Claim]) -> dict[str, Stored]:
    """Of claims whose fence has moved, read the operations that are still at the same attempt."""
    found = await store.read([claim.id for claim in claims])
    return {
        claim.id: stored
        for claim in claims
        if (stored := found.get(claim.id))
        and (stored.state, stored.attempt) == (State.RUNNING, claim.attempt)
        and not _resumed_since(claim, stored)
    }


def _resumed_since(claim: Claim, stored: Stored) -> bool:
    """A workflow's resumes share an attempt. A mark is one record, and parking and resuming two."""
    return stored.sequence > claim.sequence + 1 and Options.load(claim.options).workflow


async def settle_marked(store: Store, attempt: "Attempt", ending: Settlement) -> Settlement | None:
    """Apply an ending that a mark stood in the way of. A cancellation takes its place."""
    claim = attempt.claim
    while (stored := (await find_running(store, [claim])).get(claim.id)) and marked(stored):
        final = cancellation(stored) or ending._replace(
            fence=stored.fence, sequence=stored.sequence
        )
        final = with_handler_end(final, attempt.handler_end)
        if (await store.settle([final]))[0]:
            return final
    return None


def report(session: Session, claim: Claim, settlement: Settlement, applied: bool) -> None:
    """Log how an attempt ended. Nothing here holds a value, and errors are already scrubbed."""
    extra = labels(claim)
    head = f"{claim.type} {claim.id} attempt {claim.attempt}"
    if not applied:
        log.warning("%s no longer holds its lease; its result is discarded", head, extra=extra)
        return
    level, text = logging.DEBUG, settlement.state.value
    if error := load_error(settlement.error):
        level = logging.WARNING if error.code == UnknownFields.code else logging.INFO
        text += printable(f": {error.code} {error.message}".rstrip())
    traceback = ""
    if settlement.cause_data:
        level = logging.ERROR if settlement.state.terminal else logging.WARNING
        traceback = json.loads(settlement.cause_data).get("traceback", "")
    if not log.isEnabledFor(level):
        return
    if error and not log.isEnabledFor(logging.DEBUG):
        kind = Likeness(claim.type, settlement.state, error.code, level, place_of(traceback))
        storms = session.cached(Storms, lambda: Storms(session))
        if not storms.shows(kind, error.message, f"{head} {text}"):
            return
    text += "".join(f"\n    {printable(line)}" for line in traceback.splitlines())
    log.log(level, "%s %s", head, text, extra=extra)
