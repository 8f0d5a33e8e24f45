"""`--metrics-port`: answers scrapes on threads of its own, even while a handler blocks the loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app

from duly.access import tokens
from duly.access.loopback import is_loopback
from duly.access.rates import TooManyFailures
from duly.engine.app import App
from duly.engine.support.meters import Reading
from duly.metrics import prometheus
from duly.metrics.listener import MetricsListener
from duly.model.caller import Caller
from duly.model.errors import Misuse, StoreError, Unauthenticated


class _Collector:
    def __init__(self, app: App, read: Callable[[], Reading]) -> None:
        self._app = app
        self._read = read
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        asked = asyncio.run_coroutine_threadsafe(prometheus.stock(self._app), self._loop)
        try:
            stock = asked.result(prometheus.STORE_SECONDS + 1)
        except TimeoutError:
            asked.cancel()
            stock = prometheus.Stock()
        return prometheus.Scrape(self._read(), *stock).collect()


class _Guard:
    """Lets through an operator without a tenant, as `/metrics` does.

    Metrics matter most in an outage, so while the store cannot say, its last word on a token stands.
    """

    def __init__(self, app: App, scrape: WSGIApplication) -> None:
        self._tokens = tokens.Verifier(app)
        self._scrape = scrape
        self._loop = asyncio.get_running_loop()
        self._admitted: set[str] = set()

    def __call__(self, request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        text = tokens.presented(request.get("HTTP_AUTHORIZATION", ""))
        plain = ("Content-Type", "text/plain")
        try:
            if text and self._admits(text, request["REMOTE_ADDR"]):
                return self._scrape(request, respond)
        except TooManyFailures as error:
            respond("429 Too Many Requests", [("Retry-After", str(error.retry_after)), plain])
            return [f"{error}\n".encode()]
        respond("401 Unauthorized", [("WWW-Authenticate", "Bearer"), plain])
        return [
            b"beyond loopback, metrics need the header Authorization: Bearer TOKEN; "
            b"make one with `duly token create prometheus --role operator`\n"
        ]

    def _admits(self, text: str, address: str) -> bool:
        asked = asyncio.run_coroutine_threadsafe(self._tokens.holder(text, address), self._loop)
        try:
            caller: Caller | None = asked.result(prometheus.STORE_SECONDS)
        except (TimeoutError, StoreError):
            asked.cancel()
            return text in self._admitted
        except TooManyFailures:
            self._admitted.discard(text)
            raise
        except Unauthenticated:
            caller = None
        if caller and caller.tenant is None and "operator" in caller.roles:
            self._admitted.add(text)
            return True
        self._admitted.discard(text)
        return False


@contextlib.asynccontextmanager
async def exporting(
    app: App, host: str, port: int, read: Callable[[], Reading]
) -> AsyncIterator[None]:
    """Serve what `read` returns, with the store's backlog. Beyond loopback it takes a token."""
    registry = CollectorRegistry()
    try:
        server = MetricsListener(host, port)
    except (OSError, UnicodeError) as error:
        raise Misuse(
            f"cannot serve metrics on {host!r} port {port}: {error}; "
            "choose another --metrics-port or --metrics-host"
        ) from None
    registry.register(_Collector(app, read))
    scrape = make_wsgi_app(registry)
    server.set_app(scrape if is_loopback(host) else _Guard(app, scrape))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    shown = f"[{host}]" if ":" in host else host
    print(f"Serving metrics on http://{shown}:{server.server_port}/metrics", flush=True)
    try:
        yield
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()
