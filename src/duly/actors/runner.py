"""Runs one actor: its mailbox, its restarts and its end. An idle one holds no task and no queue."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
import traceback
import types
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias, TypeVar, get_args

from duly.actors.errors import ActorStopped, MailboxFull, log
from duly.actors.replies import Asks, Reply, timed_out
from duly.model.errors import Misuse

M = TypeVar("M")
R = TypeVar("R")
# Each message with its asker's future. Most asks never need a `Reply` around that.
Mailbox: TypeAlias = deque[tuple[M, asyncio.Future[R] | None]]
OnError: TypeAlias = Literal["resume", "restart", "stop"]

MAX_RESTARTS = 10_000
UNWIND_SECONDS = 1  # seconds for a cancelled handler to unwind


class ActorBase(ABC, Generic[M, R]):
    """What a runner needs of an actor. Users subclass `Actor`."""

    _duly_runner: "Runner[M, R] | None" = None

    @abstractmethod
    async def receive(self, message: M) -> R | None:
        """Handle one message. What it returns or raises answers an ask.

        Once it has read `self.reply_to`, returning `None` leaves the ask open.
        """


@dataclass(slots=True)
class Restarts:
    """One actor's policy, and the times of its recent restarts."""

    on_error: OnError
    max_restarts: int
    window: float
    restarts: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.on_error not in get_args(OnError):
            raise Misuse(f'on_error must be "resume", "restart" or "stop", not {self.on_error!r}')
        if type(self.max_restarts) is not int or not 0 <= self.max_restarts <= MAX_RESTARTS:
            raise Misuse(f"max_restarts must be a whole number from 0 to {MAX_RESTARTS:,}")

    def decide(self, now: float) -> OnError:
        """Return what to do about a failure at `now`."""
        if self.on_error != "restart":
            return self.on_error
        self.restarts = (*(at for at in self.restarts if now - at < self.window), now)
        return "restart" if len(self.restarts) <= self.max_restarts else "stop"


@dataclass(slots=True)
class SystemState:
    """What the actors of one system share."""

    asks: Asks
    runners: "set[Runner[Any, Any]]" = field(default_factory=set)
    tasks: set[asyncio.Task[None]] = field(default_factory=set)


@dataclass(slots=True)
class ActorRun(Generic[M, R]):
    """What an actor holds only while it has work."""

    task: asyncio.Task[None]
    mailbox: Mailbox[M, R] = field(default_factory=deque)
    senders: OrderedDict[asyncio.Future[None], M] = field(default_factory=OrderedDict)
    asker: asyncio.Future[R] | None = None
    reply_taken: bool = False


class Runner(Generic[M, R]):
    """Feeds one actor its messages, and outlives the actor's restarts."""

    def __init__(
        self,
        system: SystemState,
        factory: Callable[[], ActorBase[M, R]],
        name: str | None,
        capacity: int,
        supervisor: Restarts,
    ) -> None:
        self._system = system
        self._asks = system.asks
        self._factory = factory
        self._capacity = capacity
        self._supervisor = supervisor
        self._run: ActorRun[M, R] | None = None
        self._actor = self._create()
        self.name = name or type(self._actor).__name__
        self.stopped = False
        system.runners.add(self)

    def tell(self, message: M) -> None:
        self._asks.check_loop()
        if self.stopped:
            self._asks.losses.count_dead_letter(self.name)
        else:
            self._room().append((message, None))

    def ask(self, message: M, timeout: float) -> asyncio.Future[R]:
        self._asks.check_loop()
        if self.stopped:
            future = self._asks.loop.create_future()
            future.set_exception(self._dead_letter())
            return future
        mailbox = self._room()
        future = self._asks.open(self.name, timeout)
        mailbox.append((message, future))
        return future

    def ask_from_thread(self, message: M, timeout: float) -> R:
        loop = self._asks.loop
        if asyncio._get_running_loop() is loop:
            raise Misuse(
                "ask_sync would block the actor's own event loop; use `await ref.ask(...)`"
            )
        answer: concurrent.futures.Future[R] = concurrent.futures.Future()

        def pass_on(asked: asyncio.Future[R]) -> None:
            if error := asked.exception():
                answer.set_exception(error)
            else:
                answer.set_result(asked.result())

        def ask() -> None:
            try:
                self.ask(message, timeout).add_done_callback(pass_on)
            except MailboxFull as full:
                answer.set_exception(full)

        try:
            loop.call_soon_threadsafe(ask)
        except RuntimeError:  # the loop has closed
            raise self._stopped_error() from None
        # The thread keeps its own time, since the loop may be blocked, or may stop.
        if not concurrent.futures.wait([answer], min(timeout, threading.TIMEOUT_MAX)).done:
            raise timed_out(self.name, timeout)
        return answer.result()

    async def send(self, message: M) -> None:
        self._asks.check_loop()
        if self.stopped:
            raise self._dead_letter()
        run = self._run
        # An actor that waited for room in its own mailbox would wait for ever.
        if run is None or len(run.mailbox) < self._capacity or run.task is asyncio.current_task():
            self.tell(message)
            return
        taken = self._asks.loop.create_future()
        run.senders[taken] = message
        try:
            await taken
        finally:
            run.senders.pop(taken, None)

    def take_reply(self) -> Reply[R]:
        run = self._run
        if run is None or run.task is not asyncio.current_task():
            raise Misuse(
                "reply_to belongs to the message being handled; "
                "read it in receive itself, and hand it to the task or callback"
            )
        run.reply_taken = True
        return Reply(self._asks, self.name, run.asker)

    async def stop(self, grace: float) -> None:
        self._asks.check_loop()
        self.stopped = True
        others = {self._run.task} - {asyncio.current_task()} if self._run else set()
        try:
            await wait_for_all(others, grace)
        finally:
            self.halt()
        await wait_for_all(others, UNWIND_SECONDS)

    def halt(self) -> None:
        """Stop now: drop the mailbox, and cancel the handler unless it is the caller."""
        self.stopped = True
        self._system.runners.discard(self)
        run = self._run
        if run is None:
            return
        if run.task is not asyncio.current_task():
            self._run = None
            run.task.cancel()
            self._fail(run.asker, self._stopped_error())
        while run.mailbox:
            self._fail(run.mailbox.popleft()[1], self._dead_letter())
        for taken in run.senders:
            if not taken.done():
                taken.set_exception(self._dead_letter())

    def _room(self) -> Mailbox[M, R]:
        """Wake the actor, and return its mailbox if one more message fits."""
        if self._run is None:
            # An empty context, or the first sender's variables would apply to everyone's messages.
            # Not `create_task`: an eager task factory would run it before it has a mailbox.
            task = asyncio.Task(self._work(), loop=self._asks.loop, context=contextvars.Context())
            self._system.tasks.add(task)
            task.add_done_callback(self._ended)
            self._run = ActorRun(task)
        elif len(self._run.mailbox) >= self._capacity:
            raise MailboxFull(
                f"actor {self.name!r} has {self._capacity:,} messages waiting; try again later, "
                "wait for room with `await ref.send(...)`, or spawn it with a larger mailbox"
            )
        return self._run.mailbox

    async def _work(self) -> None:
        while (run := self._run) and run.mailbox:
            message, asker = run.mailbox.popleft()
            run.asker, run.reply_taken = asker, False
            while run.senders and len(run.mailbox) < self._capacity:
                taken, waiting = run.senders.popitem(last=False)
                if not taken.done():
                    run.mailbox.append((waiting, None))
                    taken.set_result(None)
            try:
                answer: Any = await self._actor.receive(message)
            except asyncio.CancelledError as cancel:
                if run.task.cancelling():
                    raise
                # Passed on as it is, it would look to the asker like its own cancellation.
                error = RuntimeError(f"actor {self.name!r} awaited something that was cancelled")
                self._supervise(error.with_traceback(cancel.__traceback__), asker)
            except Exception as error:
                self._supervise(error, asker)
            else:
                answered = answer is not None or not run.reply_taken
                if asker is not None and answered and self._asks.claim(self.name, asker):
                    asker.set_result(answer)
            run.asker = None
            # Other tasks run between messages, so an asker may ask again before this one ends.
            await _yield_to_loop()
        self._run = None

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._system.tasks.discard(task)
        if self._run is not None and self._run.task is task:  # ended from outside, in mid-run
            self.halt()

    def _supervise(self, error: Exception, asker: asyncio.Future[R] | None) -> None:
        decision = "stop" if self._run is None else self._supervisor.decide(self._asks.loop.time())
        if decision != "resume" or asker is None or asker.done():
            self._log(error, decision)
        Reply(self._asks, self.name, asker).fail(error)
        if decision == "restart":
            try:
                self._actor = self._create()
            except Exception as failure:
                decision = "stop"
                self._log(failure, decision)
        if decision == "stop":
            self.halt()

    def _fail(self, asker: asyncio.Future[R] | None, error: ActorStopped) -> None:
        if (reply := Reply(self._asks, self.name, asker)).waiting:
            reply.fail(error)

    def _create(self) -> ActorBase[M, R]:
        actor = self._factory()
        if not isinstance(actor, ActorBase) or actor._duly_runner is not None:
            raise Misuse("spawn takes a subclass of Actor, or a function that makes a new actor")
        if not _is_async(actor.receive):
            raise Misuse(
                f"{type(actor).__name__}.receive must be `async def`; "
                "inside it, run blocking code with `await asyncio.to_thread(...)`"
            )
        actor._duly_runner = self
        return actor

    def _log(self, error: Exception, decision: str) -> None:
        # An exception's text often quotes the message, so only its type and place are logged.
        place = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        kind = type(error).__name__
        log.error("actor %r raised %s, and will %s\n%s", self.name, kind, decision, place)

    def _dead_letter(self) -> ActorStopped:
        self._asks.losses.count_dead_letter(self.name)
        return self._stopped_error()

    def _stopped_error(self) -> ActorStopped:
        return ActorStopped(f"actor {self.name!r} has stopped; spawn a new one")


def _is_async(method: Callable[..., object]) -> bool:
    """Whether a method is `async def`, perhaps under a decorator that is not."""
    return inspect.iscoroutinefunction(method) or inspect.iscoroutinefunction(
        inspect.unwrap(method)
    )


async def wait_for_all(tasks: Collection[asyncio.Task[None]], timeout: float) -> None:
    """Wait until the tasks, if any, have ended or the time is up."""
    if tasks:
        await asyncio.wait(tasks, timeout=timeout)


@types.coroutine
def _yield_to_loop() -> Generator[None, None, None]:
    """`asyncio.sleep(0)`, less the cost of a coroutine around it for every message."""
    yield
