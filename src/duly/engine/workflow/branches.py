"""Drives a workflow's coroutines by hand, each until it asks for something. There is no I/O here.

A *branch* is the workflow's body, or one awaitable of an `all`, a `first` or a `map`. It yields a
`BranchWait`, and goes on when that is answered. The same answers in the same order give the same calls.
"""

import asyncio
import contextlib
import contextvars
import inspect
import random
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from duly.engine.support.sync import home_loop
from duly.model.errors import Misuse

T = TypeVar("T")

_DULY = f"{Path(__file__).parents[2]}/"
_MOST_EXITS = 100  # past which a loop around a bare `except` is left suspended


class NotRepeatable(Misuse):
    """A workflow's code did what would not be the same on resuming."""

    code = "workflow.not_repeatable"


class BranchWait:
    """What a branch waits for. Its `path` is set when it is awaited."""

    __slots__ = ("branch", "path")
    branch: "Branch"
    path: str

    def __await__(self) -> Generator["BranchWait", Any, Any]:
        driver = driving()
        if driver is None:
            raise Misuse("a workflow's `flow` works only in its own code, and not in a step")
        if driver.branch.exits and driver.branch.exits < _MOST_EXITS:
            driver.branch.exits += 1
            raise GeneratorExit
        return (yield self)

    @property
    def open(self) -> bool:
        """Whether its branch still waits for it."""
        return self.branch.call is self


class Join(BranchWait):
    """Runs `start(item)` for each item, `room` at a time. A `race` ends with its first branch."""

    __slots__ = ("active", "errors", "items", "keeps_errors", "race", "results", "room", "start")

    def __init__(
        self,
        start: Callable[[Any], Awaitable[Any]],
        items: Sequence[Any],
        room: int | None = None,
        *,
        race: bool = False,
        keeps_errors: bool = False,
    ) -> None:
        self.start, self.items, self.race, self.keeps_errors = start, items, race, keeps_errors
        self.room = room or len(items)
        self.active: dict[int, Branch] = {}
        self.results: list[Any] = []  # one for each branch that has started
        self.errors: list[int] = []  # the places of those that raised


class Branch:
    """`exits` counts the times that it was told to close. A `plain` one runs no code of the user's."""

    __slots__ = ("call", "exits", "index", "join", "plain", "position", "prefix", "random", "steps")

    def __init__(self, prefix: str, join: Join | None = None, index: int = 0) -> None:
        self.prefix, self.join, self.index = prefix, join, index
        self.position = self.exits = 0
        self.plain = False
        self.call: BranchWait | None = None
        self.random: random.Random | None = None
        self.steps: Generator[Any, Any, Any] | None = None

    @property
    def next_path(self) -> str:
        """The path that its next call will have."""
        return f"{self.prefix}{self.position}"


class _NoLoop:
    """Stands as the running event loop, so that any use of asyncio is seen, even if it is caught."""

    def __init__(self, driver: "Driver") -> None:
        self.driver = driver

    def __getattr__(self, name: str) -> NoReturn:
        raise self.driver.refuse(traceback.extract_stack())


_at_work: list["Driver"] = []  # those that are running a workflow's code now, on any thread


def driving() -> "Driver | None":
    """The driver whose workflow's code is running on this thread, if any."""
    loop: object = _at_work and asyncio._get_running_loop()  # which is a system call
    return loop.driver if type(loop) is _NoLoop else None


class Driver:
    """`calls` has the new calls by path. `outcome` is the root's result and error, once it ends."""

    def __init__(self, filename: str, abandon: Callable[[BranchWait], None]) -> None:
        self.calls: dict[str, BranchWait] = {}
        self.outcome: tuple[Any, BaseException | None] | None = None
        self.root = self.branch = Branch("")
        self.context = contextvars.copy_context()
        self._filename = filename
        self._abandon = abandon
        self._ready: deque[tuple[Branch, Any, BaseException | None]] = deque()
        self._refusal: NotRepeatable | None = None
        self._loop = cast(asyncio.AbstractEventLoop, _NoLoop(self))
        self.context.run(home_loop.set, self._loop)  # which is where a `_sync` twin would go

    def start(self, prefix: str, body: Callable[[], Awaitable[Any]]) -> None:
        """Make `body` the root, in place of what is left of the last."""
        self.close()
        self.root, self.outcome = Branch(prefix), None
        self.root.steps = _called(lambda _: body(), None)
        self._ready.append((self.root, None, None))

    def answer(
        self, call: BranchWait, value: Any = None, error: BaseException | None = None
    ) -> None:
        """Let a call return or raise at the next `advance`."""
        if call.open:
            call.branch.call = None
            self._ready.append((call.branch, value, error))

    def advance(self) -> None:
        """Run every branch that can go on, until each waits."""
        if self._ready:
            self._inside(self._run_ready)
        if self._refusal:
            raise self._refusal

    def close(self) -> None:
        """End the code. From now on no call of its starts or returns, whatever it catches."""
        if self.root.steps:
            self._inside(lambda: self._close(self.root))

    def refuse(self, stack: Sequence[traceback.FrameSummary]) -> NotRepeatable:
        """Note that the code used an event loop, at the last of these frames that is its own."""
        own = [frame for frame in stack if frame.filename == self._filename]
        at = f"{own[-1].filename}:{own[-1].lineno}, `{own[-1].line}`," if own else "the workflow"
        self._refusal = self._refusal or NotRepeatable(
            f"{at} needs an event loop, which a workflow lacks since it must repeat itself; "
            "wait with flow.sleep, combine with flow.all, flow.first or flow.map, await `run`, "
            "`defer` and `result` rather than their _sync twins, and move anything else into a step"
        )
        return self._refusal

    def _inside(self, work: Callable[[], None]) -> None:
        loop = asyncio._get_running_loop()
        asyncio._set_running_loop(self._loop)
        _at_work.append(self)
        try:
            self.context.run(work)
        finally:
            _at_work.remove(self)
            asyncio._set_running_loop(loop)

    def _run_ready(self) -> None:
        while self._ready and not self._refusal:
            branch, value, error = self._ready.popleft()
            if (steps := branch.steps) is None:
                continue
            self.branch = branch
            try:
                call = steps.send(value) if error is None else steps.throw(error)
            except StopIteration as end:
                self._end(branch, end.value, None)
            except BaseException as raised:
                if type(raised) is RuntimeError and "task" in str(raised) and _in_asyncio(raised):
                    self.refuse(traceback.extract_tb(raised.__traceback__))
                self._end(branch, None, raised)
            else:
                self._wait(branch, call)

    def _wait(self, branch: Branch, call: object) -> None:
        if not isinstance(call, BranchWait):
            assert branch.steps is not None
            branch.exits = 1
            try:  # which finds the line
                branch.steps.throw(NotRepeatable())
            except BaseException as error:
                self.refuse(traceback.extract_tb(error.__traceback__))
            self.refuse(())
            return
        call.branch, call.path, branch.call = branch, branch.next_path, call
        branch.position += 1
        if isinstance(call, Join):
            self._fill(call)
        else:
            self.calls[call.path] = call

    def _fill(self, join: Join) -> None:
        """Start the branches that there is room for, or answer once all have ended."""
        while len(join.active) < join.room and (index := len(join.results)) < len(join.items):
            branch = join.active[index] = Branch(f"{join.path}.{index}.", join, index)
            branch.steps = _called(join.start, join.items[index], branch)
            join.results.append(None)
            self._ready.append((branch, None, None))
        if join.active:
            return
        if join.errors and not join.keeps_errors:
            self.answer(join, error=join.results[min(join.errors)])
        else:
            self.answer(join, join.results)

    def _end(self, branch: Branch, value: Any, error: BaseException | None) -> None:
        branch.steps = None
        if (join := branch.join) is None:
            self.outcome = value, error
            return
        del join.active[branch.index]
        if join.race:
            self._close_branches(join)
            self.answer(join, value, error)
            return
        join.results[branch.index] = value if error is None else error
        if error is not None:
            join.errors.append(branch.index)
        self._fill(join)

    def _close(self, branch: Branch) -> None:
        call, steps = branch.call, branch.steps
        branch.call = branch.steps = None
        if isinstance(call, Join):
            self._close_branches(call)
        elif call and self.calls.pop(call.path, None) is None:
            self._abandon(call)
        self.branch, branch.exits, refusal = branch, 1, self._refusal
        if steps:
            with contextlib.suppress(BaseException):
                steps.close()
        self._refusal = refusal

    def _close_branches(self, join: Join) -> None:
        for branch in join.active.values():
            self._close(branch)
        join.active.clear()
        for item in join.items:
            if inspect.iscoroutine(item) and inspect.getcoroutinestate(item) == "CORO_CREATED":
                item.close()


def _called(
    start: Callable[[Any], object], item: object, branch: Branch | None = None
) -> Generator[Any, Any, Any]:
    awaitable = start(item)
    if inspect.iscoroutine(awaitable):
        if branch:
            branch.plain = awaitable.cr_code.co_filename.startswith(_DULY)
    elif not inspect.isawaitable(awaitable):
        raise Misuse(
            f"a workflow was given a {type(awaitable).__name__} to await; give it a step, such as "
            "`charge.run`, or an `async def` function that calls steps"
        )
    return (yield from awaitable.__await__())


def _in_asyncio(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__package__") == "asyncio"


def waiting_calls(branch: Branch) -> Iterator[BranchWait]:
    """The calls that a branch waits for, through any joins."""
    if isinstance(branch.call, Join):
        for each in branch.call.active.values():
            yield from waiting_calls(each)
    elif branch.call:
        yield branch.call
