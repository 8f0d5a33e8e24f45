"""The names that `import duly` gives."""

from duly.engine.app import App
from duly.engine.commands.failures import Cause
from duly.engine.commands.rotate import Rotation
from duly.engine.commands.schedules import ScheduleStatus, SkippedTicks
from duly.engine.commands.status import Inspection, Status, Summary
from duly.engine.declare.context import Context, context
from duly.engine.declare.signals import Signal
from duly.engine.execution.inline import Execution
from duly.engine.handle import Handle, Replays
from duly.engine.operation import Handler, Operation
from duly.engine.support.current import label_log
from duly.engine.task import Task, TaskCall
from duly.engine.worker.worker import Worker
from duly.engine.workflow.flow import Flow
from duly.model.caller import Caller, anyone
from duly.model.endings import DeadLetter, Ended
from duly.model.errors import (
    Cancelled,
    DeclarationError,
    DulyError,
    Duplicate,
    Error,
    Failed,
    Forbidden,
    InProgress,
    InvalidValue,
    KeyConflict,
    Misuse,
    NotFound,
    Purged,
    Rejected,
    StoreError,
    StoreUnavailable,
    Violation,
    WrongState,
)
from duly.model.isolation import Interrupted, Isolation
from duly.model.journal import Record, Subject
from duly.model.limit import Breaker, Limit
from duly.model.progress import Progress
from duly.model.retention import Retention
from duly.model.retry import Fail, Reject, Retry, RetryAfter
from duly.model.sealed import MissingKey, Undecryptable
from duly.model.sensitive import Sensitive
from duly.model.states import Event, State
from duly.model.unknown_fields import Retired

__all__ = [
    "App",
    "Breaker",
    "Caller",
    "Cancelled",
    "Cause",
    "Context",
    "DeadLetter",
    "DeclarationError",
    "DulyError",
    "Duplicate",
    "Ended",
    "Error",
    "Event",
    "Execution",
    "Fail",
    "Failed",
    "Flow",
    "Forbidden",
    "Handle",
    "Handler",
    "InProgress",
    "Inspection",
    "Interrupted",
    "InvalidValue",
    "Isolation",
    "KeyConflict",
    "Limit",
    "MissingKey",
    "Misuse",
    "NotFound",
    "Operation",
    "Progress",
    "Purged",
    "Record",
    "Reject",
    "Rejected",
    "Replays",
    "Retention",
    "Retired",
    "Retry",
    "RetryAfter",
    "Rotation",
    "ScheduleStatus",
    "Sensitive",
    "Signal",
    "SkippedTicks",
    "State",
    "Status",
    "StoreError",
    "StoreUnavailable",
    "Subject",
    "Summary",
    "Task",
    "TaskCall",
    "Undecryptable",
    "Violation",
    "Worker",
    "WrongState",
    "anyone",
    "context",
    "label_log",
]
