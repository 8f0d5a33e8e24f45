"""Says in a log record which attempt and trace it belongs to."""

import logging

from duly.engine import traces
from duly.engine.context import current_attempt
from duly.store.port import Claim


def labels(claim: Claim) -> dict[str, object]:
    """The `extra` of a line about an attempt."""
    about = {"operation_id": claim.id, "operation_type": claim.type, "attempt": claim.attempt}
    return about | _trace_id(claim.trace)


def label_log(record: logging.LogRecord) -> bool:
    """A filter for a logging handler, which lets every record pass.

    In a handler it adds `operation_id`, `operation_type` and `attempt`, and within a trace
    `trace_id`. Fields that the record has already are kept.
    """
    attempt = current_attempt.get()
    found = (labels(attempt.claim) if attempt else {}) | _trace_id(traces.current())
    for name, label in found.items():
        vars(record).setdefault(name, label)
    return True


def _trace_id(traceparent: str | None) -> dict[str, object]:
    return {"trace_id": traceparent.split("-")[1]} if traceparent else {}
