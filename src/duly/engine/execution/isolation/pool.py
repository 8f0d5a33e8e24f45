"""Gives isolated attempts to child processes, which it starts as they are needed and then reuses."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import itertools
import logging
import signal
import socket
import threading
from collections import deque
from typing import Any, Protocol, cast

from duly.engine.declare.spec import OperationSpec
from duly.engine.execution.isolation import messages
from duly.engine.execution.isolation.child import ChildProcess
from duly.engine.execution.isolation.killing import kill_family
from duly.engine.execution.isolation.messages import AttemptReply, News, Ready, Request
from duly.engine.execution.isolation.template import NOT_FORKED, Template, TemplateOrder
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.engine.support import traces
from duly.engine.support.threads import ThreadCall
from duly.model.endings import HandlerEnd
from duly.model.isolation import pool_size
from duly.model.progress import Progress
from duly.model.retry import Setback
from duly.model.states import State
from duly.model.time import to_seconds
from duly.store.port import Claim, Settlement

log = logging.getLogger("duly.worker")

START_SECONDS = 300  # for a child to enter `lifespan`
LEAVE_SECONDS = 4  # for a child to leave it, and the most for cleaning up when the pool closes


class _Owner(Protocol):
    keyed: bool


class _Attempt(Protocol):
    """What a pool needs of an attempt."""

    spec: OperationSpec
    claim: Claim
    cancelled: bool
    began_in_format_1: bool
    outcome: Any
    handler_end: HandlerEnd | None
    saved: Any
    thread: "ThreadCall | Job | None"

    @property
    def owner(self) -> _Owner: ...

    @property
    def times_out_at(self) -> float: ...

    def start_clock(self) -> None: ...

    def report(self, progress: Progress) -> None: ...

    def spend(self, actual: float) -> None: ...


class Job(concurrent.futures.Future[None]):
    """An attempt's stay in a pool. Like a thread's future, it is done when no handler runs for it."""

    def __init__(self, pool: "ChildPool", attempt: _Attempt) -> None:
        super().__init__()
        self.pool = pool
        self.attempt = attempt
        self.traceparent = traces.current()
        self.reply: asyncio.Future[AttemptReply] = pool.loop.create_future()
        self.link: _Link | None = None
        self.stopped = False

    def stop(self) -> None:
        """Interrupt the handler and have its child killed, or leave the queue. From any thread."""
        with self.pool.lock:
            if self.stopped or self.done():
                return
            self.stopped = True
            if self.link is None:
                self.set_result(None)
            else:
                self.link.template.order(
                    TemplateOrder.INTERRUPT, self.link.number, self.pool.cleanup
                )
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.pool.loop.call_soon_threadsafe(self.pool.dispatch)

    def pass_on(self, news: News) -> None:
        """Tell the attempt what its handler has told the child."""
        if news.progress is not None:
            self.attempt.report(news.progress)
        if news.cost is not None:
            self.attempt.spend(news.cost)

    def crashed(self, message: str) -> None:
        """Fail the attempt, which spends a retry as an exception does."""
        retry = None if self.attempt.claim.inline else self.attempt.spec.retry
        self.set_result(None)
        if not self.stopped and not self.reply.done():
            self.reply.set_exception(Setback("attempt.crashed", message, retry, None))


class _Link(asyncio.Protocol):
    """The pool's end of one child."""

    def __init__(self, pool: "ChildPool", template: Template, number: int) -> None:
        self.pool, self.template, self.number = pool, template, number
        self.pid: int | None = None  # once it is ready
        self.job: Job | None = None
        self.leaving = False
        self.transport: asyncio.Transport | None = None
        self._received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        while message := messages.take(self._received):
            if not isinstance(message, News):
                self.pool.hear(self, message)
            elif self.job:
                self.job.pass_on(message)

    def kill_in(self, seconds: float) -> None:
        self.template.order(TemplateOrder.KILL, self.number, seconds)

    def let_go(self) -> None:
        """The end of its requests tells a child to leave."""
        self.leaving = True
        if self.transport and self.pid:
            with contextlib.suppress(OSError, RuntimeError):  # it has died
                self.transport.write_eof()
        self.kill_in(LEAVE_SECONDS if self.pid else 0)


class ChildPool:
    """Runs up to `size` attempts at once. A child that is being stopped holds no place."""

    @classmethod
    def for_inline(cls, runtime: Runtime, session: Session) -> "ChildPool":
        """Return a session's pool. A type that is declared later needs a later fork."""

        async def close_with_session(pool: ChildPool) -> None:
            try:
                await session.closing.wait()
            finally:
                await pool.close()

        def make() -> ChildPool:
            session.spawn(close_with_session(pool := cls(runtime, session)))
            return pool

        return session.cached((cls, len(runtime.specs)), make)

    def __init__(self, runtime: Runtime, session: Session) -> None:
        self.size = pool_size(runtime.isolation)
        self.cleanup = to_seconds(runtime.isolation.cleanup, "cleanup")
        self.loop = session.loop
        # Settles whether a job's child is stopped, from any thread, or is given the next job.
        self.lock = threading.RLock()
        self._session = session
        self._child = ChildProcess(runtime, session.store.hash_key)
        self._template: Template | None = None
        self._numbers = itertools.count()
        self._links: dict[int, _Link] = {}
        self._idle: list[_Link] = []
        self._waiting: deque[Job] = deque()
        self._closing = False
        self._changed = asyncio.Event()

    def open(self) -> Template:
        """Fork the template, unless it runs. The fewer threads are at work then, the better."""
        if self._template is None:
            self._template = Template(self._child.serve, self._ended, self._template_gone)
        return self._template

    async def run(self, attempt: _Attempt) -> Settlement:
        """Run an attempt's handler. Its clock starts when a child has it."""
        job = attempt.thread = Job(self, attempt)
        try:
            self._waiting.append(job)
            if attempt.cancelled:
                job.stop()
            self.dispatch()
            reply = await job.reply
        finally:
            job.stop()
            job.reply.cancel()
        if reply.outcome is not None:
            attempt.outcome = attempt.spec.outcomes.decode(reply.outcome)
        return reply.settlement

    async def close(self) -> None:
        """Return when every process has ended, or should have."""
        self._closing = True
        self._idle.clear()
        for job in [*self._waiting, *(link.job for link in self._links.values() if link.job)]:
            job.stop()
        for link in self._links.values():
            link.let_go()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LEAVE_SECONDS + 1):
                    while self._template:
                        if not self._links:
                            self._template.close()
                        self._changed.clear()
                        await self._changed.wait()
        finally:
            if self._template:
                self._template.close()

    def dispatch(self) -> None:
        """Give waiting jobs to idle children, and start children for the rest."""
        with self.lock:
            while self._waiting and (self._idle or self._waiting[0].stopped):
                if not (job := self._waiting.popleft()).stopped:
                    self._send(job, self._idle.pop())
        if self._waiting and not self._closing:
            serving = [
                link
                for link in self._links.values()
                if not link.leaving and not (link.job and link.job.stopped)
            ]
            if room := self.size - len(serving):
                starting = sum(link.pid is None for link in serving)
                for _ in range(min(room, len(self._waiting) - starting)):
                    self._start_child()

    def hear(self, link: _Link, message: Ready | AttemptReply) -> None:
        """Take what a child says."""
        if isinstance(message, Ready):
            link.pid = message.pid
        elif job := link.job:
            returned = message.settlement.state is State.COMPLETED
            job.attempt.handler_end = HandlerEnd.RETURNED if returned else HandlerEnd.RAISED
            with self.lock:
                if job.stopped:  # it is done when the child is dead
                    return link.let_go()
                link.job = None
                job.set_result(None)
            if not job.reply.done():
                job.reply.set_result(message)
            if message.spent:
                link.let_go()
        if not link.leaving and link.number in self._links:
            self._idle.append(link)
        return self.dispatch()

    def _send(self, job: Job, link: _Link) -> None:
        attempt, link.job, job.link = job.attempt, job, link
        attempt.start_clock()
        request = Request(
            attempt.claim,
            attempt.times_out_at,
            job.traceparent,
            attempt.owner.keyed,
            attempt.began_in_format_1,
            attempt.saved,
        )
        assert link.transport is not None
        if not link.transport.is_closing():  # or else the news of its death is on its way
            link.transport.write(messages.frame(request))

    def _start_child(self) -> None:
        try:
            link = _Link(self, self.open(), next(self._numbers))
            ours, theirs = socket.socketpair()
            with theirs:
                link.template.start(link.number, theirs)
        except OSError as error:
            return self._fail_next(f"no child process could be started ({error.strerror})")
        self._links[link.number] = link
        self._session.spawn(self._connect(link, ours))
        return None

    async def _connect(self, link: _Link, ours: socket.socket) -> None:
        await self.loop.connect_accepted_socket(lambda: link, ours)

        def give_up() -> None:
            if link.pid is None and link.number in self._links:
                log.error("a child process did not enter lifespan within %d s", START_SECONDS)
                link.kill_in(0)

        self.loop.call_later(START_SECONDS, give_up, context=contextvars.Context())

    def _ended(self, number: int, code: int) -> None:
        self._remove(self._links[number], _ending(code))
        self.dispatch()

    def _template_gone(self) -> None:
        self._template = None
        for link in list(self._links.values()):
            if link.pid:
                kill_family(link.pid)
            self._remove(link, "was killed, since the process that forked it had died")
        self._changed.set()
        self.dispatch()

    def _remove(self, link: _Link, ending: str) -> None:
        del self._links[link.number]
        self._changed.set()
        if link.transport:
            link.transport.abort()
        if link in self._idle:
            self._idle.remove(link)
            log.warning("an idle child process %s", ending)
        elif job := link.job:
            job.attempt.handler_end = job.attempt.handler_end or HandlerEnd.KILLED
            with self.lock:
                link.job = None
                job.crashed(f"its child process {ending}")
        elif link.pid is None and not link.leaving:
            self._fail_next(f"its child process {ending} before it was ready")

    def _fail_next(self, message: str) -> None:
        """Each failed start costs an attempt, so that starts are not tried in an endless loop."""
        with self.lock:
            while self._waiting:
                if not (job := self._waiting.popleft()).stopped:
                    job.crashed(message)
                    self.loop.call_soon(self.dispatch)
                    return


def _ending(code: int) -> str:
    if code >= 0:
        return "could not be forked" if code == NOT_FORKED else f"exited with code {code}"
    names: dict[Any, str] = {number: number.name for number in signal.Signals}
    hint = ", which is how the system ends a process when memory runs out"
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint * (-code == signal.SIGKILL)}"
