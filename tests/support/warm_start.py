"""Makes the Python processes of tests start in milliseconds, as forks of `fork_server`.

A new interpreter spends over half a second importing Duly. This plugin takes over when a test
starts `sys.executable` or `duly` through `subprocess`. The fork is a real child of the test, with
real signals, streams and exit codes. A new interpreter starts all the same:

- in a test marked `cold_start`, with `--cold-start`, and on any system but Linux;
- for an interpreter option, or a variable that Python reads as it starts, such as PYTHONHASHSEED;
- for `-c` with code that mentions `sys.modules`, and for a tool such as pip or mypy;
- for a program that another process of the test starts, unless the test takes `warm_shell`.

The workers of xdist are forks too, of a server that has imported what the tests need.
"""

import contextlib
import ctypes
import functools
import inspect
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support import fork_server

_READ_AT_START = re.compile(r"PYTHON(?!PATH|UNBUFFERED)|LC_|LANG|LD_|TZ|PROMETHEUS_|OTEL_|SSL_")
_PLAIN = {"executable": None, "preexec_fn": None, "pass_fds": (), "shell": False}
_PLAIN |= {"uid": None, "gid": None, "process_group": -1}
_TOOLS = ("pip", "venv", "mypy")
_PR_SET_CHILD_SUBREAPER = 36
_DULY = str(Path(sys.executable).with_name("duly"))
_start_cold = subprocess.Popen._execute_child
_CALL = inspect.signature(_start_cold)
# What each of xdist's workers would import as it collects the tests.
_FOR_WORKERS = (
    *fork_server.PRELOADED,
    *("pytest", "hypothesis.stateful", "psycopg", "sqlalchemy.orm", "sqlalchemy.ext.asyncio"),
    *("fastapi", "aiohttp.web", "openpyxl", "playwright.async_api", "aiokafka", "jsonschema"),
    *("openapi_spec_validator", "opentelemetry.sdk.trace", "django.db.models"),
)


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if _READ_AT_START.match(name)}


def _umask():
    return int(re.search(r"Umask:\s+(\d+)", Path("/proc/self/status").read_text())[1], 8)


class Forks:
    """One fork server, which starts at the first need and ends with this process.

    It imports the modules in `preloaded`, or else those that this checkout's tests need.
    """

    def __init__(self, preloaded=(), **variables):
        self._preloaded = preloaded
        self._environment = os.environ | variables
        self._lock = threading.Lock()

    @functools.cached_property
    def channel(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._server = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    fork_server.__file__,
                    str(theirs.fileno()),
                    *self._preloaded,
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=self._environment,
                pass_fds=[theirs.fileno()],
            )
        return ours

    def start(self, call):
        """Take the arguments of `Popen._execute_child`. Return a process ID, or 0 to decline."""
        request = self._request(call)
        message = json.dumps(request).encode()
        if not request or len(message) > fork_server.LONGEST_REQUEST:
            return 0
        ends = (call["p2cread"], call["c2pwrite"], call["errwrite"])
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        prctl = ctypes.CDLL(None).prctl
        with self._lock:
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # only meanwhile, to adopt no other orphan
            try:
                socket.send_fds(self.channel, [message], streams)
                return int(self.channel.recv(20))
            except BaseException:
                vars(self).pop("channel", None)  # a late answer must not reach the next request
                raise
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def _request(self, call):
        given = os.environ if call["env"] is None else call["env"]
        environment = {name: os.fsdecode(value) for name, value in given.items()}
        if (
            not isinstance(call["args"], list | tuple)
            or any(call[name] != plain for name, plain in _PLAIN.items())
            or _read_at_start(environment) != _read_at_start(self._environment)
        ):
            return None
        cwd = Path(call["cwd"] or ".").absolute()
        program, *arguments = map(os.fsdecode, call["args"])
        if program == "duly":
            program = shutil.which(program, path=environment.get("PATH"))
        if arguments[:2] == ["-u", "-c"] and self._preloaded is _FOR_WORKERS:
            del arguments[0]  # a worker flushes what it sends
        match [program, *arguments]:
            case [sys.executable, "-m", module, *_] if module not in _TOOLS:
                first = cwd
            case [sys.executable, "-c", source, *_] if "sys.modules" not in source:
                first = cwd
            case [sys.executable, script, *_] if script.endswith(".py"):
                first = (cwd / script).resolve().parent
            case _ if program == _DULY:
                first, arguments = Path(_DULY).parent, [_DULY, *arguments]
            case _:
                return None
        folders = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
        return {
            "arguments": arguments,
            "path": [str(first), *(str(cwd / folder) for folder in folders)],
            "cwd": str(cwd),
            "env": environment,
            "umask": _umask() if call["umask"] < 0 else call["umask"],
            "new_session": call["start_new_session"],
        }


_FORKS, _WORKERS = pytest.StashKey[Forks](), pytest.StashKey[Forks]()
_OTHER_COPIES = {}  # their servers, by the PYTHONPATH that asks for each


def fork_other_copy(variables):
    """Give a warm start to the processes whose `variables` lead them to another copy of Duly."""
    preloaded = ("duly.seasons", "asyncpg", "redis.asyncio")
    _OTHER_COPIES[variables["PYTHONPATH"]] = Forks(preloaded, **variables)


def pytest_addoption(parser):
    parser.addoption("--cold-start", action="store_true", help="fork or reuse no process")


def pytest_configure(config):
    config.addinivalue_line("markers", "cold_start: its Python processes are new interpreters")
    config.stash[_FORKS] = Forks()


@contextlib.contextmanager
def _forking(choose):
    """Within the block, `subprocess` first asks the server that `choose` picks for the call."""

    def execute_child(process, *arguments):
        call = _CALL.bind(process, *arguments).arguments
        if not (pid := choose(call).start(call)):
            return _start_cold(process, *arguments)
        process.pid, process._child_created = pid, True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return process._close_pipe_fds(*(call[name] for name in pipes))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "_execute_child", execute_child)
        yield


def _may_fork(options):
    return sys.platform == "linux" and not options.cold_start


def pytest_load_initial_conftests(early_config):
    """The server of xdist's workers imports beside this process."""
    options = early_config.known_args_namespace
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    if getattr(options, "numprocesses", 0) and _may_fork(options) and not is_worker:
        forks = early_config.stash[_WORKERS] = Forks(_FOR_WORKERS)
        early_config.add_cleanup(forks.channel.close)


@pytest.hookimpl(wrapper=True)
def pytest_sessionstart(session):
    forks = session.config.stash.get(_WORKERS, None)
    with _forking(lambda _: forks) if forks else contextlib.nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    def choose(call):
        path = (call["env"] or os.environ).get("PYTHONPATH")
        return _OTHER_COPIES.get(path, item.config.stash[_FORKS])

    warm = _may_fork(item.config.option) and not item.get_closest_marker("cold_start")
    with _forking(choose) if warm else contextlib.nullcontext():
        return (yield)
