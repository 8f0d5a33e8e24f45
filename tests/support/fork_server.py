"""A program that imports Duly once, and then forks a Python process for each request.

`warm_start` starts it and sends the requests. A fork goes on as the interpreter would have, and
exits as one does: it joins its threads, runs `atexit` and flushes its streams.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import runpy
import socket
import sys
import time
import types
from importlib.resources import files
from pathlib import Path

# Not gRPC, whose threads do not survive a fork.
PRELOADED = (
    *("duly.public", "duly.cli.core.logs", "duly.manifest.changes"),
    *("duly.cli", "duly.delivery", "duly.seasons", "duly.web", "duly.testing"),
    *("duly.web.server", "duly.web.console", "duly.web.console.site", "duly.cluster.etcd_gateway"),
    *("uvicorn.protocols.http.auto", "uvicorn.lifespan.on", "typer.rich_utils", "httpx"),
    *("duly.store.postgres.store", "duly.store.redis.store", "duly.store.sqlite"),
    *("duly.web.seasons.routes", "duly.delivery.http_pool", "duly.cli.operations.views"),
    *("asyncpg", "redis.asyncio", "aiohttp", "uvicorn", "uvloop", "rich.console", "rich.table"),
    *("psycopg", "uvicorn.lifespan.off", "cryptography.hazmat.primitives.ciphers.aead"),
)
LONGEST_REQUEST = 100_000


def warm_up():
    """Do once what each command would do first."""
    from duly import App
    from duly.cli import program
    from duly.delivery import Delivery
    from duly.seasons import Seasons
    from duly.store.redis.scripts import load_script
    from duly.web.api import Api
    from duly.web.console.drawing import _templates

    app = App("sqlite:///never-opened.db")
    Delivery(app), Seasons(app), Api(app)._build()
    for name in _templates.list_templates():
        _templates.get_template(name)
    for path in (files("duly.store.redis") / "lua").glob("*.lua"):
        load_script(path.stem)
    commands = [each for group in program.GROUPS for each in program.load(group).values()]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        for parameter in command.get_params(command.context_class(command)):
            if hasattr(parameter, "get_runtime_param"):  # newer typers build a validator for each
                parameter.get_runtime_param()


def spare(modules):
    """Keep the interpreter from taking these apart as it exits, which is most of a fork's cost."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))
    for name in modules.keys() - {"sys", "builtins", "__main__"}:
        sys.modules.pop(name, None)


class Exit:
    """Ends the process when `sys` drops it, which is after the program's own modules have gone.

    All that the interpreter would do from then on is to free memory, page by shared page.
    """

    def __init__(self, code):
        self._code, self._streams, self._exit = code, (sys.stdout, sys.stderr), os._exit

    def __del__(self):
        try:
            for stream in self._streams:
                stream.flush()
        except Exception:
            return  # the interpreter has an exit code for that
        self._exit(self._code)


def serve(channel):
    """Return a request in each fork. Answer with the fork's ID, or with 0 to decline."""
    while True:
        message, streams, _, _ = socket.recv_fds(channel, LONGEST_REQUEST, 3)
        if not message:
            os._exit(0)
        request = json.loads(message)
        if shadows_a_module(request["path"]):
            channel.send(b"0")
        elif fork_orphan(channel, request, streams):
            return request
        for stream in streams:
            os.close(stream)


def shadows_a_module(folders):
    """Whether a new interpreter would import something else than this one has."""
    for folder in set(folders) - set(sys.path):
        for path in Path(folder).glob("*"):
            importable = path.suffix == ".py" or os.access(path / "__init__.py", os.F_OK)
            if importable and (path.stem in sys.modules or path.stem == "sitecustomize"):
                return True
    return False


def fork_orphan(channel, request, streams):
    """Fork twice, so that the process that asked adopts the fork. Return True in the fork."""
    reading, writing = os.pipe()
    if middle := os.fork():
        os.close(writing)
        os.waitpid(middle, 0)
        channel.send(os.read(reading, 20) or b"0")
        os.close(reading)
        return False
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    channel.close()
    if request["new_session"]:
        os.setsid()
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.write(writing, b"%d" % os.getpid())
    for descriptor in (reading, writing, *streams):
        os.close(descriptor)
    return True


def reopen_streams():
    unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        mode, buffering = ("wb", 0 if unbuffered else -1) if number else ("rb", -1)
        new = io.TextIOWrapper(
            os.fdopen(number, mode, buffering, closefd=False),
            old.encoding,
            old.errors,
            line_buffering=name == "stderr" or os.isatty(number),
            write_through=unbuffered,
        )
        getattr(new.buffer, "raw", new.buffer).name, new.mode = f"<{name}>", mode[0]
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def run(request, standard_path):
    os.environ.clear()
    os.environ.update(request["env"])
    reopen_streams()
    sys.path[:] = [*request["path"], *standard_path]
    sys.orig_argv = [sys.executable, *request["arguments"]]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    match request["arguments"]:
        case ["-m", module, *rest]:
            sys.argv = ["-m", *rest]
            runpy._run_module_as_main(module)  # what `python -m` calls
        case ["-c", source, *rest]:
            sys.argv, sys.path[0] = ["-c", *rest], ""
            exec(compile(source, "<string>", "exec"), vars(main))
        case [script, *rest]:
            sys.argv = [script, *rest]
            main.__file__ = str(Path(script).absolute())
            exec(compile(Path(script).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    standard = [folder for folder in sys.path if folder not in given]
    shared = {}
    atexit.register(spare, shared)  # the first, so it runs last
    gc.disable()
    for preloaded in sys.argv[2:] or PRELOADED:
        importlib.import_module(preloaded)
    if not sys.argv[2:]:
        warm_up()
    shared.update(sys.modules)
    gc.collect()
    gc.enable()
    gc.freeze()
    gc.set_threshold(20_000)  # as `duly serve` does
    this = sys.modules["__main__"]  # stays alive when `run` replaces it
    with contextlib.closing(socket.socket(fileno=int(sys.argv[1]))) as requests:
        asked = serve(requests)
    try:
        run(asked, standard)
    except SystemExit as end:
        if isinstance(end.code, int | None):
            sys._exit = Exit(end.code or 0)
        raise
    sys._exit = Exit(0)
