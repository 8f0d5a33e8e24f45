"""Sees an attempt's settlement into the store, trying again for as long as its lease is kept."""

import logging
from typing import TYPE_CHECKING

from duly.engine.labels import labels
from duly.engine.settle import report
from duly.model.errors import StoreUnavailable
from duly.store.port import Settlement

if TYPE_CHECKING:
    from duly.engine.attempt import Attempt

log = logging.getLogger("duly.attempt")

_PAUSE = 0.1


class Conclusion:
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
        self._attempt.owner.session.settlements.push((settlement,), size, self)

    def done(self) -> bool:
        return False

    def set_result(self, answers: list[bool], /) -> None:
        settlement, [applied] = self._settlement, answers
        if settlement.error or not applied or log.isEnabledFor(logging.DEBUG):
            report(self._attempt.claim, settlement, applied)
        if not applied:
            self._attempt.operation.meter.stale += 1
        self._attempt.release(settlement if applied else None)

    def set_exception(self, error: BaseException, /) -> None:
        attempt = self._attempt
        if isinstance(error, StoreUnavailable):
            attempt.owner.session.loop.call_later(_PAUSE, self._again, error)
        else:
            self._give_up(error)

    def cancel(self) -> None:
        self._attempt.release(None)

    def _again(self, error: BaseException) -> None:
        if self._attempt.revoked or self._attempt.owner.session.closing.is_set():
            self._give_up(error)
        else:
            self.send()

    def _give_up(self, error: BaseException) -> None:
        claim = self._attempt.claim
        log.error(
            "%s %s could not be settled: %s", claim.type, claim.id, error, extra=labels(claim)
        )
        self._attempt.release(None)
