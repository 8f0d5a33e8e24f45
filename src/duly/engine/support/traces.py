"""Carries a trace from a request, through the store, into each attempt and out again.

Only the `traceparent` travels. `tracestate` and baggage are a caller's free text, which is not for
the store or for a stranger's webhook.

Spans follow OpenTelemetry's messaging conventions. A deferred operation is the message, and its type
is the destination: that is what a caller addresses, and a waiting operation may change its queue.
"""

import contextlib
import json
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from opentelemetry import context, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from duly.model.states import State
from duly.store.port import Admission, Claim, Refusal, Settlement

HEADER = "traceparent"

_W3C = TraceContextTextMapPropagator()
_REQUEST = context.create_key("duly.request")
_PROVIDER_IS_NAMED = "OTEL_PYTHON_TRACER_PROVIDER" in os.environ


def current() -> str | None:
    """The `traceparent` of the current span, if there is one."""
    found = context.get_current()
    if not found or trace.get_current_span(found) is trace.INVALID_SPAN:
        return None
    return _traceparent(found)


def outgoing(given: Iterable[str]) -> dict[str, str]:
    """The header that continues the trace, unless one of the `given` names is that header."""
    parent = current()
    return {HEADER: parent} if parent and HEADER not in map(str.lower, given) else {}


@contextlib.contextmanager
def request(name: str, traceparent: str | None, attributes: Mapping[str, str]) -> Iterator[Span]:
    """Serve a request within its caller's trace. No exception is recorded: it may quote a value."""
    # A span that is current already is a host application's, which has read the header. Or it is
    # an earlier request's, since asyncio lets a connection keep the context that resumed it.
    outer = trace.get_current_span()
    hosted = outer is not trace.INVALID_SPAN and outer is not context.get_value(_REQUEST)
    parent = context.get_current() if hosted else _continuing(traceparent)
    span = _start(_tracer(), name, parent, SpanKind.SERVER, attributes)
    inside = context.set_value(_REQUEST, span, trace.set_span_in_context(span, parent))
    token = context.attach(inside)
    try:
        yield span
    finally:
        context.detach(token)
        span.end()


def fail(span: Span, kind: str, message: str | None = None) -> None:
    """Mark a span as failed, in words that are safe to export."""
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, message)


def has_sdk() -> bool:
    """Whether the program has set a provider of spans."""
    # Every defer asks, and while none is set, `get_tracer_provider` searches the environment.
    if getattr(trace, "_TRACER_PROVIDER", True) is None and not _PROVIDER_IS_NAMED:
        return False
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


async def send(
    admissions: Sequence[Admission],
    store: Callable[[Sequence[Admission]], Awaitable[list[Admission | Refusal]]],
) -> list[Admission | Refusal]:
    """Store admissions within a `send` span, which becomes the parent of their attempts."""
    first, single = admissions[0], len(admissions) == 1
    destination = first.type if all(each.type == first.type for each in admissions) else None
    name, attributes = _messaging("send", destination)
    if not single:
        attributes["messaging.batch.message_count"] = len(admissions)
    # A batch from outside any trace is not made into one, which could have millions of spans.
    is_parent = single or first.trace is not None
    kind = SpanKind.PRODUCER if is_parent else SpanKind.CLIENT
    span = _start(_tracer(), name, context.get_current(), kind, attributes)
    if is_parent:
        traceparent = _traceparent(trace.set_span_in_context(span))
        admissions = [each._replace(trace=traceparent) for each in admissions]
    try:
        admitted = await store(admissions)
        if single:  # for a repeat, the ID of the first
            span.set_attribute("messaging.message.id", admitted[0].id)
        return admitted
    except Exception as error:
        fail(span, type(error).__name__)
        raise
    finally:
        span.end()


@contextlib.contextmanager
def producing(system: str, destination: str) -> Iterator[None]:
    """Write to a broker within a `send` span, which its consumers continue."""
    name, attributes = _messaging("send", destination, system)
    span = _start(_tracer(), name, context.get_current(), SpanKind.PRODUCER, attributes)
    with trace.use_span(
        span, end_on_exit=True, record_exception=False, set_status_on_exception=False
    ):
        try:
            yield
        except Exception as error:
            fail(span, getattr(error, "code", type(error).__name__))
            raise


def begin_attempt(claim: Claim, queue: str, asked_at: float) -> Span | None:
    """Start an attempt's span, unless there is nothing to record or to pass on."""
    tracer = _tracer_at(asked_at)
    if tracer is None and claim.trace is None:
        return None
    in_request = claim.inline and not claim.lost
    parent = context.get_current() if in_request else _continuing(claim.trace)
    attributes: dict[str, str | int] = {
        "duly.operation.id": claim.id,
        "duly.operation.type": claim.type,
        "duly.queue": queue,
        "duly.attempt": claim.attempt,
    }
    if claim.inline:
        return _start(tracer, claim.type, parent, SpanKind.INTERNAL, attributes)
    name, messaging = _messaging("process", claim.type)
    attributes |= messaging
    attributes["messaging.message.id"] = claim.id
    attributes["messaging.message.conversation_id"] = claim.correlation_id or claim.id
    creation = trace.get_current_span(parent).get_span_context()
    links = [Link(creation)] if creation.is_valid else []
    return _start(tracer, name, parent, SpanKind.CONSUMER, attributes, links)


def in_one_trace(claim: Claim, asked_at: float) -> Claim:
    """Give a workflow that was asked for outside any trace one of its own, for all its resumes."""
    if claim.trace is not None or _tracer_at(asked_at) is None:
        return claim
    digits = claim.id.replace("-", "")
    return claim._replace(trace=f"00-{digits}-{digits[16:]}-01")


def enter(span: Span) -> None:
    """Make a span current for the rest of this task, and for the threads that copy its context."""
    context.attach(trace.set_span_in_context(span))


def resume(traceparent: str) -> None:
    """`enter` in a child process, for a span that its worker holds."""
    context.attach(_continuing(traceparent))


def flush() -> None:
    """Export the spans that an SDK still holds, in a process that runs no `atexit` hooks."""
    if force_flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        force_flush()


def end_attempt(span: Span, applied: Settlement | None) -> None:
    """End an attempt's span with what the store holds, whose error is already scrubbed."""
    if span.is_recording():
        span.set_attribute("duly.state", applied.state.value if applied else "interrupted")
        if applied and applied.error and applied.state is not State.WAITING:
            error = json.loads(applied.error)
            if applied.state in (State.REJECTED, State.CANCELLED):
                span.set_attribute("error.type", error["code"])
            else:
                fail(span, error["code"], error["message"])
    span.end()


def _messaging(
    action: str, destination: str | None, system: str = "duly"
) -> tuple[str, dict[str, str | int]]:
    """The name and the attributes that the conventions give every messaging span."""
    attributes: dict[str, str | int] = {
        "messaging.system": system,
        "messaging.operation.name": action,
        "messaging.operation.type": action,
    }
    if destination is None:
        return action, attributes
    return f"{action} {destination}", attributes | {"messaging.destination.name": destination}


def _traceparent(of: context.Context) -> str | None:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, of)
    return carrier.get(HEADER)


def _continuing(traceparent: str | None) -> context.Context:
    return _W3C.extract({HEADER: traceparent}) if traceparent else context.Context()


def _start(
    tracer: Tracer | None,
    name: str,
    parent: context.Context,
    kind: SpanKind,
    attributes: Mapping[str, str | int],
    links: Sequence[Link] = (),
) -> Span:
    """Where no SDK makes a span, a stand-in for the parent keeps the trace going."""
    span = (
        tracer.start_span(name, parent, kind, attributes, links) if tracer else trace.INVALID_SPAN
    )
    if span.get_span_context().is_valid:
        return span
    above = trace.get_current_span(parent).get_span_context()
    return trace.NonRecordingSpan(above) if above.is_valid else trace.INVALID_SPAN


def _tracer() -> Tracer | None:
    return trace.get_tracer("duly") if has_sdk() else None


@lru_cache(maxsize=1)
def _tracer_at(moment: float) -> Tracer | None:
    """Look for an SDK once for a whole batch of claims, which were asked for at one moment."""
    return _tracer()
