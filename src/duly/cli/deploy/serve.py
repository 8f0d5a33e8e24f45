"""The commands that keep running: `serve` and `worker`."""

import asyncio
import contextlib
import gc
import logging
import os
import shlex
import socket
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from duly.access import local_token, tokens
from duly.access.tls import Tls
from duly.access.tls import load as load_tls
from duly.cli.core.command import AppArgument, Commands, named_app
from duly.cli.core.loading import load_app, source_folders
from duly.cli.core.terminal import explained
from duly.cluster import Cluster
from duly.engine.app import App, runtime_of
from duly.engine.runtime.patience import patiently
from duly.engine.worker.worker import GRACE, SLOTS, Worker
from duly.metrics import folder
from duly.model.caller import anyone
from duly.model.errors import Misuse, install_line
from duly.process.exit_codes import DONE
from duly.process.lifetime import SIGNALS, SUPERVISOR_FD, Lifetime
from duly.process.reloader import Reloader, inherited_listener
from duly.process.restart import Origin
from duly.process.supervisor import MAX_PROCESSES, Supervisor
from duly.process.watchdog import read_patience, watch

if TYPE_CHECKING:
    from duly.rpc.server import Server

log = logging.getLogger("duly.worker")
commands = Commands()

# A delivery holds no thread, and four times the slots drain a burst about a quarter faster.
SERVICE_SLOTS = 400
# The addresses that mean every interface, and how this machine reaches each.
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}

Slots = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help=f"How many attempts run at once. Default: {SLOTS}, or {SERVICE_SLOTS} with no app.",
    ),
]
Reload = Annotated[
    bool, typer.Option("--reload", help="Start afresh when a Python file changes. For development.")
]
Grace = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long running work may take to end on a stop.")
]

NodeName = Annotated[
    str | None,
    typer.Option("--node", metavar="NAME", help="Its name in the cluster. Default: HOST:PID."),
]
MetricsPort = Annotated[
    int | None,
    typer.Option(min=0, max=65535, metavar="PORT", help="Serve Prometheus's metrics here."),
]
MetricsHost = Annotated[
    str,
    typer.Option(
        metavar="HOST", help="The address of --metrics-port. Beyond loopback it needs a token."
    ),
]
ManifestFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Import only the modules that it lists, and refuse an app that differs.",
    ),
]


@commands.command(json=None)
def serve(
    target: AppArgument = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    grpc_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="PORT", help="Serve delivery over gRPC too."),
    ] = None,
    tls_cert: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", envvar="DULY_TLS_CERT", help="Speak TLS, with this PEM certificate."
        ),
    ] = None,
    tls_key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", envvar="DULY_TLS_KEY", help="The certificate's private key."),
    ] = None,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="Only answer requests.")] = False,
    no_auth: Annotated[
        bool,
        typer.Option(
            "--no-auth",
            envvar="DULY_NO_AUTH",
            help="Give every role to requests without a token. On loopback, and never behind a proxy.",
        ),
    ] = False,
    show_link: Annotated[
        bool,
        typer.Option("--show-link", help="Print the sign-in link even if stdout is no terminal."),
    ] = False,
    slots: Slots = None,
    grace: Grace = GRACE,
    name: NodeName = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    manifest: ManifestFile = None,
    reload: Reload = False,
) -> None:
    """Serve the app over HTTP, with a worker. With no app, serve delivery and seasons."""
    from duly.web import server

    if no_auth:
        server.check_no_auth(host)
    tls = load_tls(tls_cert, tls_key)
    origin, named = _origin(), named_app(target)
    if reload and origin:
        with server.bind(host, port) as sock:
            _reload(named, grace, sock)
    lifetime, inherited = Lifetime(grace, explained), inherited_listener()
    app, slots = _load(target, manifest, slots)
    grpc_server = None if grpc_port is None else _grpc_server()
    patience = read_patience(app.lease)
    runner = app.worker(slots, grace=grace, on_stuck=lifetime.stuck)

    async def work(sock: socket.socket) -> None:
        async with (
            _metrics(app, metrics_host, metrics_port),
            contextlib.AsyncExitStack() as opened,
            contextlib.AsyncExitStack() as stack,
        ):
            async with server.answering_probes(sock, tls):
                await opened.enter_async_context(_opened(app))
                url = _url(sock, tls, _LOOPBACK_OF.get(sock.getsockname()[0]))
                greeting = await patiently(
                    lambda: _welcome(app, url, no_auth=no_auth, show_link=show_link)
                )
                rpc = None
                if grpc_server and grpc_port is not None:
                    rpc = grpc_server(app, sock.getsockname()[0], grpc_port, no_auth, tls)
                address = _url(sock, tls, socket.gethostname() if host in _LOOPBACK_OF else None)
                node = Cluster(app).node(
                    None if no_worker else runner, name=name, address=address, host=host
                )
                if not no_worker:
                    await stack.enter_async_context(_working(runner))
                watch(patience, origin)
                await stack.enter_async_context(node)
            http = server.serve(app, sock, lifetime.stop, grace, no_auth, tls)
            serving = [asyncio.create_task(http)]
            if rpc:
                serving.append(asyncio.create_task(rpc.serve(lifetime.stop, grace)))
            for task in serving:
                task.add_done_callback(lambda _: lifetime.stop.set())
            try:
                lifetime.started()
                print(f"Serving on {_url(sock, tls)}", flush=True)
                if rpc:
                    print(f"Serving gRPC on {rpc.address}", flush=True)
                print("\n".join(greeting), flush=True)
                await lifetime.stop.wait()
                await stack.aclose()  # attempts and requests spend the one grace side by side
                await asyncio.gather(*serving)
            finally:
                for task in serving:
                    task.cancel()
                await asyncio.wait(serving)

    with inherited or server.bind(host, port) as sock:
        lifetime.run(work(sock), None if named else _tune_service())


@commands.command(json=None)
def worker(
    target: AppArgument = None,
    slots: Slots = None,
    queue: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Serve this queue; repeat for more. Default: all."),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_PROCESSES, metavar="N", help="Run N workers, and restart any that dies."
        ),
    ] = None,
    grace: Grace = GRACE,
    name: NodeName = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    manifest: ManifestFile = None,
    reload: Reload = False,
) -> None:
    """Run deferred operations. With no app, run those of delivery and seasons."""
    origin, named = _origin(), named_app(target)
    if reload and processes:
        raise Misuse("--reload runs one worker; leave out --processes")
    if reload and origin:
        _reload(named, grace)
    lifetime = Lifetime(grace, explained)
    app, slots = _load(target, manifest, slots)
    if origin and not named:
        log.info("no app is named, so only delivery and seasons run; give yours as APP or DULY_APP")
    runner = app.worker(slots, queues=queue, grace=grace, on_stuck=lifetime.stuck)
    node = Cluster(app).node(runner, name=name)
    patience = read_patience(app.lease)
    if processes and origin:
        supervisor = Supervisor(processes, grace)
        raise typer.Exit(asyncio.run(_supervise(app, supervisor, metrics_host, metrics_port)))

    async def work() -> None:
        async with _metrics(app, metrics_host, metrics_port), _opened(app), _working(runner):
            watch(patience, origin)  # `lifespan` has had its time, and no handler has run yet
            async with node:
                lifetime.started()
                await lifetime.stop.wait()

    lifetime.run(work(), None if named else _tune_service())


def _origin() -> Origin | None:
    """How to start this process afresh, or `None` if a supervisor does that."""
    return None if SUPERVISOR_FD in os.environ else Origin()


def _load(target: str | None, manifest: Path | None, slots: int | None) -> tuple[App, int]:
    """Return the app and its slots. If none is named, it has delivery and seasons."""
    app, usual = load_app(target, create_store=True, manifest_file=manifest), SLOTS
    if not named_app(target):
        from duly.delivery import Delivery
        from duly.seasons import Seasons

        Delivery(app)
        Seasons(app)
        usual = SERVICE_SLOTS
    return app, usual if slots is None else slots


def _reload(spec: str | None, grace: float, listener: socket.socket | None = None) -> NoReturn:
    if not spec:
        raise Misuse("--reload needs an app to watch; give it as APP, such as shop:app")
    raise typer.Exit(asyncio.run(Reloader(source_folders(spec), grace, listener).run()))


async def _welcome(app: App, url: str, *, no_auth: bool, show_link: bool) -> list[str]:
    """Make the first token if one is needed, and return the lines that say how to connect.

    Output that may be a log gets no secret.
    """
    from duly.web.console import sessions
    from duly.web.core.pages import ROOT

    console = f"The console is at {url}{ROOT}"
    if await tokens.Verifier(app, no_auth).optional():
        return [console, "No token is needed: whatever reaches this port has every role"]
    notes = ["--no-auth has no effect, as there are tokens or authenticate"] if no_auth else []
    if app.authenticate not in (None, anyone):
        return [console, *notes]
    if not (token := await local_token.for_server(app)):
        return [console, *notes, "Requests need a token; `duly token local` prints yours"]
    read = f"cat {shlex.quote(str(token.file))}"
    if show_link or sys.stdout.isatty():
        code = await sessions.offer_link(app, token.text)
        console = f"The console is at {url}{ROOT}/sign-in#{code} (signs in once, within an hour)"
    else:
        console += f" (sign in with the token that this prints: {read})"
    curl = f'curl {shlex.quote(f"{url}/api/v1/operations")} -H "Authorization: Bearer $({read})"'
    return [console, *notes, "Call the API with your token:", f"  {curl}"]


def _tune_service() -> Callable[[], asyncio.AbstractEventLoop]:
    """With no user's code in the process, choose its loop and collect less often: a tenth each."""
    import uvloop

    gc.freeze()
    gc.set_threshold(20_000)
    return uvloop.new_event_loop


def _grpc_server() -> "type[Server]":
    try:
        from duly.rpc.server import Server
    except ModuleNotFoundError as error:
        raise Misuse(f"--grpc-port needs {error.name}; run {install_line('grpc')}") from None
    return Server


async def _supervise(app: App, supervisor: Supervisor, host: str, port: int | None) -> int:
    async def supervise() -> int:
        # A store that cannot be used is reported once, and not by each child for ever.
        opening = asyncio.create_task(patiently(runtime_of(app).session))
        for number in SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, opening.cancel)
        try:
            await opening
        except asyncio.CancelledError:
            return DONE
        await app.close()
        return await supervisor.run()

    if port is None:
        return await supervise()
    from duly.metrics.port import exporting

    with folder.gathering() as read:
        async with exporting(app, host, port, read):
            return await supervise()


@contextlib.asynccontextmanager
async def _opened(app: App) -> AsyncIterator[None]:
    await patiently(runtime_of(app).session)
    async with app:
        yield


def _metrics(app: App, host: str, port: int | None) -> contextlib.AbstractAsyncContextManager[None]:
    if port is None:
        return contextlib.nullcontext()
    if shared := os.environ.pop(folder.FOLDER, None):
        return folder.reporting(runtime_of(app).meters, shared)
    from duly.metrics.port import exporting

    return exporting(app, host, port, runtime_of(app).meters.read)


@contextlib.asynccontextmanager
async def _working(runner: Worker) -> AsyncIterator[None]:
    async with runner:
        types = [f"{name} (queue {op.queue})" for name, op in sorted(runner.specs.items())]
        log.info(
            "worker started with %d slots for: %s", runner.slots, ", ".join(types) or "nothing"
        )
        try:
            yield
        except asyncio.CancelledError:  # a second signal came before the loop had seen the first
            runner.grace = 0
            raise
    log.info("worker stopped")


def _url(sock: socket.socket, tls: Tls | None, name: str | None = None) -> str:
    bound, port = sock.getsockname()[:2]
    host = name or bound
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
