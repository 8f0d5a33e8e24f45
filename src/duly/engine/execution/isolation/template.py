"""The process that forks a pool's children, and kills them.

It is a fork of the worker, so it has the app wherever that was declared. It is otherwise idle, and
runs no handler, so it can fork safely, and can always kill: on time, and when the worker has died.
"""

import asyncio
import contextlib
import contextvars
import faulthandler
import gc
import logging
import math
import os
import select
import signal
import socket
import stat
import struct
import sys
import threading
import time
import warnings
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import NoReturn

from duly.engine.execution.isolation.killing import INTERRUPT, kill_family, send
from duly.model.failure import whereabouts

log = logging.getLogger("duly.worker")

_ORDER = struct.Struct(
    "!BQd"
)  # an `TemplateOrder`, a child's number, and the seconds until it is killed
_REPORT = struct.Struct("!Qi")  # a child's number, and its exit code or negative signal
NOT_FORKED = 1000  # in place of an exit code
# The end of the control socket tells of the worker's death, unless another fork holds a copy.
_LOOK_SECONDS = 0.5


class TemplateOrder(IntEnum):
    """What the template is to do with a child."""

    START = 1
    INTERRUPT = 2
    KILL = 3


class Template:
    """The worker's end. `ended` hears of each child's end, and `gone` of the template's own."""

    def __init__(
        self,
        serve: Callable[[socket.socket], None],
        ended: Callable[[int, int], None],
        gone: Callable[[], None],
    ) -> None:
        self._ended, self._gone = ended, gone
        self._loop = asyncio.get_running_loop()
        self._control, theirs = socket.socketpair()
        worker = os.getpid()
        with theirs:
            try:
                self._pid = _fork(lambda: _Keeper(theirs, worker, serve).run())
            except OSError:
                self._control.close()
                raise
        self._loop.add_reader(self._control.fileno(), self._hear)

    def start(self, number: int, link: socket.socket) -> None:
        """Have a child forked, which serves on `link`."""
        with contextlib.suppress(ConnectionError):  # `_hear` is about to find it gone
            socket.send_fds(
                self._control, [_ORDER.pack(TemplateOrder.START, number, 0)], [link.fileno()]
            )

    def order(self, order: TemplateOrder, number: int, seconds: float) -> None:
        """Have a child killed in so many seconds, unless it ends before. From any thread."""
        with contextlib.suppress(OSError):
            self._control.sendall(_ORDER.pack(order, number, seconds))

    def close(self) -> None:
        """Have every child killed, and then the template end."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def _hear(self) -> None:
        with contextlib.suppress(ConnectionError):
            if report := self._control.recv(_REPORT.size, socket.MSG_WAITALL):
                return self._ended(*_REPORT.unpack(report))
        self._loop.remove_reader(self._control.fileno())
        self._control.close()
        with contextlib.suppress(ChildProcessError):  # the host program reaps all its children
            os.waitpid(self._pid, 0)
        return self._gone()


class _Keeper:
    """The template's own end."""

    def __init__(
        self, control: socket.socket, worker: int, serve: Callable[[socket.socket], None]
    ) -> None:
        self._control, self._worker, self._serve = control, worker, serve
        self._pids: dict[int, int] = {}  # by each child's number
        self._kill_at: dict[int, float] = {}
        _leave_worker(control.fileno())
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def run(self) -> None:
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        poll.register(self._woken, select.POLLIN)
        try:
            while os.getppid() == self._worker:
                wait = min(self._kill_at.values(), default=math.inf) - time.monotonic()
                for descriptor, _ in poll.poll(1000 * min(max(wait, 0), _LOOK_SECONDS)):
                    if descriptor == self._woken.fileno():
                        self._woken.recv(4096)
                    elif not self._obey():
                        return
                self._reap()
                for number in [n for n, at in self._kill_at.items() if at <= time.monotonic()]:
                    del self._kill_at[number]
                    kill_family(self._pids[number])
        except ConnectionError:
            return
        finally:
            for pid in self._pids.values():
                kill_family(pid)
            for pid in self._pids.values():
                os.waitpid(pid, 0)

    def _obey(self) -> bool:
        message, descriptors, _, _ = socket.recv_fds(self._control, _ORDER.size, 1)
        if not message:
            return False
        order, number, seconds = _ORDER.unpack(message)
        if order == TemplateOrder.START:
            self._start(number, descriptors)
        elif number in self._pids:
            at = time.monotonic() + seconds
            self._kill_at[number] = min(at, self._kill_at.get(number, at))
            if order == TemplateOrder.INTERRUPT:
                send(self._pids[number], INTERRUPT)
        return True

    def _start(self, number: int, descriptors: list[int]) -> None:
        try:
            with socket.socket(fileno=descriptors[0]) as link:
                pid = self._pids[number] = _fork_from_new_thread(lambda: self._become_child(link))
        except (
            OSError,
            IndexError,
            RuntimeError,
        ):  # the machine has run out of processes, memory or files
            self._control.sendall(_REPORT.pack(number, NOT_FORKED))
            return
        with contextlib.suppress(OSError):  # both set it, since either may come first
            os.setpgid(pid, pid)

    def _become_child(self, link: socket.socket) -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in (self._control, self._woken, self._waker):
            each.close()
        link.set_inheritable(False)
        faulthandler.enable(2)  # a segfault then logs its stack, which holds no values
        self._serve(link)

    def _reap(self) -> None:
        for number, pid in list(self._pids.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                send(-pid, signal.SIGKILL)
                del self._pids[number]
                self._kill_at.pop(number, None)
                self._control.sendall(_REPORT.pack(number, os.waitstatus_to_exitcode(status)))


def flush_output() -> None:
    """Write what `print` has buffered, which a fork would repeat and a kill would lose."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _fork(work: Callable[[], None]) -> int:
    flush_output()
    with warnings.catch_warnings():
        # Python warns of any fork beside threads. Duly's own are made anew in the copy.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    return pid or _live(work)


def _fork_from_new_thread(work: Callable[[], None]) -> int:
    """The copy then has none of this thread's local data, such as Django's connections."""
    pids: list[int] = []

    def fork() -> None:
        with contextlib.suppress(OSError):
            pids.append(_fork(work))

    thread = threading.Thread(target=fork, name="MainThread", daemon=False)
    thread.start()
    thread.join()
    return pids[0]


def _live(work: Callable[[], None]) -> NoReturn:
    """Never return into the program that was forked, nor run what it registered for its exit."""
    try:
        contextvars.Context().run(work)
        os._exit(0)
    except BaseException as error:
        log.error("a process for isolated handlers broke with %s", whereabouts(error))
    finally:
        os._exit(1)


def _leave_worker(control: int) -> None:
    """Share neither the worker's signals, nor its event loop, nor its connections."""
    gc.freeze()  # the worker's garbage could close what the worker still uses
    os.setsid()
    asyncio._set_running_loop(None)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # A service manager signals every process of a service, but the worker decides who stops when.
    spare_from_stop_signals()
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    _drop_connections(control)


def spare_from_stop_signals() -> None:
    """Let this process outlive SIGINT and SIGTERM, but not the processes that it starts."""
    spared = os.getpid()

    def on_signal(number: int, _: object) -> None:
        if os.getpid() != spared:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)


def _drop_connections(control: int) -> None:
    """Put a closed connection in the place of each that was inherited.

    Two processes on one connection read each other's answers, and a copy would keep the worker's
    ports and locks. The numbers stay taken, since objects that were inherited still use them.
    """
    closed, other = socket.socketpair()
    other.close()
    with closed:
        listed = Path("/proc/self/fd" if sys.platform == "linux" else "/dev/fd").iterdir()
        for descriptor in {int(each.name) for each in listed} - {0, 1, 2, control, closed.fileno()}:
            with contextlib.suppress(OSError):
                if _is_stream_socket(descriptor):
                    os.dup2(closed.fileno(), descriptor, inheritable=False)


def _is_stream_socket(descriptor: int) -> bool:
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return False
    # With a default timeout, wrapping a socket would make it non-blocking for the worker too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        with socket.socket(fileno=os.dup(descriptor)) as copy:
            return copy.type == socket.SOCK_STREAM
    finally:
        socket.setdefaulttimeout(timeout)
