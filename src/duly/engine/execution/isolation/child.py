"""A child process: runs one attempt at a time, until it is interrupted or its pool lets it go.

A `def` handler has the main thread, where a signal can raise in it. The event loop has another
thread, and runs `lifespan`, `async def` handlers and the calls to the store.
"""

import asyncio
import contextlib
import contextvars
import logging
import os
import resource
import signal
import socket
import sys
from concurrent.futures import Future
from typing import Any, NoReturn

from duly.engine.execution import decide, notes
from duly.engine.execution.calling import Calling
from duly.engine.execution.isolation import messages
from duly.engine.execution.isolation.killing import INTERRUPT, kill_family
from duly.engine.execution.isolation.messages import AttemptReply, Ready, Request
from duly.engine.execution.isolation.reporter import Reporter
from duly.engine.execution.isolation.template import flush_output, spare_from_stop_signals
from duly.engine.runtime.patience import patiently
from duly.engine.runtime.runtime import Runtime
from duly.engine.support import traces
from duly.engine.support.current import current_attempt
from duly.engine.support.sync import run_sync
from duly.model.errors import Misuse
from duly.model.failure import whereabouts
from duly.model.isolation import Interrupted
from duly.model.progress import Progress

log = logging.getLogger("duly.worker")

_RSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10


class ChildAttempt(Calling):
    """An attempt, as its handler's context sees it in the child."""

    transaction = None

    def __init__(
        self, runtime: Runtime, request: Request, resources: Any, reporter: Reporter
    ) -> None:
        self.spec = runtime.specs[request.claim.type]
        self.claim = request.claim
        self.times_out_at = request.times_out_at
        self.began_in_format_1 = request.began_in_format_1
        self.resources = resources
        self.saved = request.saved
        self.cancelled = False
        self._runtime = runtime
        self._reporter = reporter
        self._around = runtime.around_attempt
        self._error = None
        self._interruptible = False
        self._task: asyncio.Task[Any] | None = None

    async def begin(self, connection: Any) -> Any:
        """Refuse a transaction."""
        self.begin_sync(connection)

    def begin_sync(self, connection: Any) -> Any:
        """Refuse a transaction."""
        raise Misuse(
            "an isolated handler cannot use ctx.transaction(), since its worker stores the "
            "completion from another process; leave out isolate=True, or defer the writes to an "
            "operation that is not isolated"
        )

    def report(self, progress: Progress) -> None:
        """Tell the worker of progress."""
        self._reporter.tell(progress=progress)

    async def save(self, value: object) -> None:
        """Store a value for later attempts, over this process's own connection."""
        self.saved = await notes.save(self._runtime, self.claim, value)

    def spend(self, actual: float) -> None:
        """Tell the worker of the attempt's cost."""
        self._reporter.tell(cost=self._cost(actual))

    def borrow(self, thread: "Future[Any]") -> None:
        """Its threads end with the process."""

    def interrupt(self) -> None:
        """Tell the handler to stop. Called in a signal's handler, so on the main thread."""
        self.cancelled = True
        if self._task is not None:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        elif self._interruptible:
            raise Interrupted("the attempt timed out, was cancelled, or has to leave its worker")

    def run(self, loop: asyncio.AbstractEventLoop) -> Any:
        """Return the handler's outcome, or raise what it raised."""
        value = self.spec.values.decode(self.claim.value or "null", whole=True)
        if self.spec.handler.is_async:
            outcome = asyncio.run_coroutine_threadsafe(self._call_on_loop(value), loop).result()
        else:
            outcome = self._call_here(value)
        if self._error is not None:
            raise self._error
        return outcome

    def _call_here(self, value: object) -> Any:
        with self._surrounded(self._around):
            try:
                self._interruptible = True
                return None if self.cancelled else self._call(value)
            finally:
                self._interruptible = False

    async def _call_on_loop(self, value: object) -> Any:
        self._task = asyncio.current_task()
        with self._surrounded(self._around):
            return None if self.cancelled else await self._call(value)


class ChildProcess:
    """Serves one pool's requests."""

    def __init__(self, runtime: Runtime, hash_key: bytes) -> None:
        self._runtime = runtime
        self._hash_key = hash_key
        self._attempt: ChildAttempt | None = None
        self._interrupted = False
        self._resources: Any = None
        self._unusable: BaseException | None = None  # what `lifespan` raised

    def serve(self, link: socket.socket) -> NoReturn:
        """Live a child's whole life."""
        self._pid = os.getpid()
        spare_from_stop_signals()
        self._runtime.meters.take_news()  # those counts are the worker's to report
        signal.signal(INTERRUPT, self._interrupt)
        self._loop = run_sync(self._enter())
        settings = self._runtime.isolation
        most_memory = _peak_mib() + settings.max_growth_mib
        link.setblocking(True)
        with contextlib.suppress(ConnectionError), link.makefile("rb") as requests:
            link.sendall(messages.frame(Ready(self._pid)))
            left = settings.max_attempts
            while request := messages.read(requests):
                reporter = Reporter(link)
                reply = contextvars.Context().run(self._answer, request, reporter)
                flush_output()
                if os.getpid() != self._pid:  # the handler forked, and its copy has returned
                    os._exit(0)
                reporter.close()
                if self._interrupted:
                    break
                left -= 1
                if not left or self._unusable or _peak_mib() > most_memory:
                    reply = reply._replace(spent=True)
                link.sendall(messages.frame(reply))
        self._leave()

    async def _enter(self) -> asyncio.AbstractEventLoop:
        """The store is opened only for a `lifespan`, or when a handler uses it."""
        runtime = self._runtime
        try:
            if runtime.has_lifespan:
                self._resources = await runtime.resources(await patiently(runtime.session))
        except BaseException as error:
            self._unusable = error
        return asyncio.get_running_loop()

    def _answer(self, request: Request, reporter: Reporter) -> AttemptReply:
        attempt = self._attempt = ChildAttempt(self._runtime, request, self._resources, reporter)
        spec, claim = attempt.spec, attempt.claim
        attempt.cancelled |= self._interrupted
        current_attempt.set(attempt)
        if request.traceparent:
            traces.resume(request.traceparent)
        try:
            if self._unusable:
                raise self._unusable
            outcome = attempt.run(self._loop)
            settlement = decide.completed(spec, claim, outcome, self._hash_key, request.keyed)
            wanted = claim.inline and outcome is not None
            return AttemptReply(
                settlement, spec.outcomes.encode(outcome) if wanted else None, False
            )
        except BaseException as error:
            return AttemptReply(decide.raised(spec, claim, error, self._hash_key), None, False)
        finally:
            self._attempt = None

    def _interrupt(self, *_: object) -> None:
        if not self._interrupted:
            self._interrupted = True
            if self._attempt is not None:
                self._attempt.interrupt()

    def _leave(self) -> NoReturn:
        """Leave `lifespan` and send what is buffered, unless the template's kill comes first."""
        try:
            run_sync(self._runtime.close())
            traces.flush()
            logging.shutdown()
        except Exception as error:
            log.error("a child process could not close the app: %s", whereabouts(error))
        flush_output()
        kill_family(self._pid)
        os._exit(0)


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _RSS_PER_MIB
