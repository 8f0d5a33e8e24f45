"""The handler of a message's operation: finds its sink and sends. Each receiver has a lane."""

import asyncio
import base64
import contextlib
import random
from collections.abc import Iterator, Mapping

from duly.delivery.health import Health
from duly.delivery.lookup import FoundDestination, Lookup
from duly.delivery.messages import Envelope, Sent
from duly.delivery.replies import fit_to_keep, payload_values
from duly.delivery.saved import DestinationName
from duly.delivery.sinks import Parcel, Reply, Shared, Sink, StoredSinks, Undelivered
from duly.engine.declare.context import Context
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.engine.support.current import current_attempt
from duly.model.caller import Caller
from duly.model.errors import Misuse, StoreUnavailable
from duly.model.retry import Postponed, Retry, Setback
from duly.model.scrub import scrub
from duly.model.sealed import MissingKey, Undecryptable
from duly.model.time import MAX_SECONDS

SEND_SECONDS = 60  # for a sink that sets itself no limit
AT_ONCE = 32  # deliveries under way to one receiver, on all workers together


class Sender:
    """Sends for one `Delivery`, on any number of event loops."""

    def __init__(
        self, runtime: Runtime, kinds: Mapping[str, type[Sink]], lookup: Lookup, health: Health
    ) -> None:
        self._runtime, self._kinds, self._lookup, self._health = runtime, kinds, lookup, health
        self._read = StoredSinks(kinds, kept=256).read

    def receiver(self, value: Envelope) -> str | tuple[str, ...]:
        """The key of a message's lane: its destination, or else where its own sink leads.

        The three forms differ, so that no sink can pass for a destination, nor one tenant's for another's.
        """
        if value.sink is not None:
            return (self._read(value.sink_type or "", value.sink).receiver(),)
        return _address(value).key

    async def send(self, value: Envelope, ctx: Context) -> Sent:
        """Deliver a message."""
        try:
            return await self._deliver(value, ctx)
        except Undelivered as error:
            retry = value.policy() if error.retry else None
            wait = error.wait and max(error.wait, _backoff(value.policy()))
            raise Setback(error.code, scrub(error.message, ()), retry, wait, error.reply) from None
        except MissingKey:  # it is for another worker
            raise
        except Undecryptable as error:  # its destination, which can be put again
            raise Setback(error.code, str(error), value.policy(), None) from None
        except StoreUnavailable:
            raise Postponed(1) from None

    async def _deliver(self, value: Envelope, ctx: Context) -> Sent:
        if value.sink is not None:
            with _only_undelivered():
                sink = self._read(value.sink_type or "", value.sink)
            return await self._send(sink, value, ctx)
        found = await self._destination(value, ctx.caller)
        with _only_undelivered():
            sink = self._lookup.sink(found)
        try:
            sent = await self._send(sink, value, ctx)
        except Undelivered as error:
            await self._health.note(found, error)
            raise
        await self._health.note(found, None)
        return sent

    async def _destination(self, value: Envelope, caller: Caller) -> FoundDestination:
        if (found := await self._lookup.serving(_address(value), caller)) is None:
            message = (
                "its destination is deleted or not shared; restore it, and redeliver the message"
            )
            raise Undelivered("destination.unknown", message, retry=False)
        if found.entry.saved.disabled_at is not None:
            message = "its destination is disabled; enable it, and ask for what it has missed"
            raise Undelivered("destination.disabled", message, retry=False)
        return found

    async def warm_up(self, session: Session) -> float:
        """Let each kind of sink prepare, once, when a worker starts."""
        for kind in list(self._kinds.values()):
            await kind.warm_up(self._shared(session))
        return MAX_SECONDS

    def _shared(self, session: Session) -> Shared:
        return session.cached(self, lambda: Shared(session))

    async def _send(self, sink: Sink, value: Envelope, ctx: Context) -> Sent:
        shared = self._shared(await self._runtime.session())
        body = value.body.encode() if value.is_json else base64.b64decode(value.body)
        parcel = Parcel(ctx.origin_id, ctx.attempt, body, value.is_json)
        with _only_undelivered():
            if type(sink).__module__.startswith("duly."):
                answer = await sink.send(parcel, shared)
            else:
                answer = await _send_by_custom_sink(sink, parcel, shared)
        if isinstance(answer, Reply):
            return Sent(status=answer.status, reply=answer.text or None)
        return Sent(status=answer, reply=None)


def _address(value: Envelope) -> DestinationName:
    return DestinationName(value.destination_tenant, value.destination or "")


@contextlib.contextmanager
def _only_undelivered() -> Iterator[None]:
    """Keep only the type of any other exception, whose message may quote the payload or a secret."""
    try:
        yield
    except (Undelivered, StoreUnavailable):
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        message = f"the sink raised {type(error).__name__}"
        message += f": {error}" if isinstance(error, Misuse) else ""  # a setting of Duly's
        raise Undelivered("sink.exception", message, retry=True) from None


def _backoff(policy: Retry) -> float:
    """The policy's own wait after the attempt that is failing now."""
    attempt = current_attempt.get()
    return policy.wait(1 + (attempt.claim.failures if attempt else 0), random.random())


async def _send_by_custom_sink(sink: Sink, parcel: Parcel, shared: Shared) -> Reply | int | None:
    """A user's sink may hang, quote a secret, or return what its provider answered."""
    try:
        async with asyncio.timeout(SEND_SECONDS):
            answer = await sink.send(parcel, shared)
    except Undelivered as error:
        error.message = scrub(error.message, [*sink.secrets(), *payload_values(parcel)])
        error.reply = fit_to_keep(error.reply, sink, parcel)
        raise
    if isinstance(answer, Reply):
        status = answer.status if isinstance(answer.status, int) else None
        return Reply(status, fit_to_keep(str(answer.text), sink, parcel))
    return answer if isinstance(answer, int) else None
