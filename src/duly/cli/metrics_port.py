"""`--metrics-port`: answers scrapes on threads of its own, even while a handler blocks the loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable

from prometheus_client import CollectorRegistry, Metric, start_http_server

from duly.audit import metrics
from duly.engine.app import App
from duly.engine.meters import Reading
from duly.model.errors import Misuse


class _Collector:
    def __init__(self, app: App, read: Callable[[], Reading]) -> None:
        self._app = app
        self._read = read
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        asked = asyncio.run_coroutine_threadsafe(metrics.backlog(self._app), self._loop)
        try:
            backlog = asked.result(metrics.STORE_SECONDS + 1)
        except TimeoutError:
            asked.cancel()
            backlog = None
        return metrics.Scrape(self._read(), backlog).collect()


@contextlib.asynccontextmanager
async def exporting(
    app: App, host: str, port: int, read: Callable[[], Reading]
) -> AsyncIterator[None]:
    """Serve what `read` returns, with the store's backlog, to whoever can reach the address."""
    registry = CollectorRegistry()
    registry.register(_Collector(app, read))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise Misuse(
            f"cannot serve metrics on {host!r} port {port}: {error}; "
            "choose another --metrics-port or --metrics-host"
        ) from None
    shown = f"[{host}]" if ":" in host else host
    print(f"Serving metrics on http://{shown}:{server.server_port}/metrics", flush=True)
    try:
        yield
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()
