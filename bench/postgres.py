"""PostgreSQL: Duly beside PgQueuer, Procrastinate and DBOS, all on uvloop and one server."""

from concurrent.futures import ThreadPoolExecutor

from bench import engine
from bench.method import alternate, isolated, on_uvloop, ratio_row, row, scaled
from bench.peers import dbos, pgqueuer, procrastinate
from bench.server import Postgres, execute, running_server

COUNT = 30_000
SINGLES = 1920
STARTS = 100
SWEEP_COUNT = 12_000
SLOW_COUNT = 320
RATES = {
    "drain": ("drain", 2),
    "many": ("enqueue, 64 callers", 10),
    "one": ("enqueue, one at a time", 1),
    "bulk": ("enqueue in bulk", 0.75),
}


def duly_run(server: Postgres, scale: float) -> dict[str, float]:
    count = scaled(COUNT, scale)
    with server.database() as url:
        figures = {"bulk": isolated(engine.bulk, url, count)}
        execute(url, "ANALYZE")
        figures["drain"] = isolated(engine.drain, url, count)
        with engine.worker_process(url):
            figures["start"] = isolated(engine.start_latency, url, scaled(STARTS, scale, 10))
        figures["one"] = isolated(engine.enqueue, url, 1, scaled(SINGLES, scale, 64))
        figures["many"] = isolated(engine.enqueue, url, 64, count // 2)
        return figures


def pgqueuer_run(server: Postgres, scale: float, batch_size: int) -> dict[str, float]:
    count, starts = scaled(COUNT, scale), scaled(STARTS, scale, 10)
    with server.database() as url:
        figures = {"bulk": isolated(pgqueuer.bulk, url, count)}
        execute(url, "ANALYZE")
        figures["drain"] = isolated(pgqueuer.drain, url, count, batch_size)
        with ThreadPoolExecutor(1) as beside:
            worker = beside.submit(isolated, pgqueuer.time_starts, url, starts, batch_size)
            isolated(pgqueuer.send_timed, url, starts)
            figures["start"] = worker.result()
        return figures | isolated(pgqueuer.enqueue, url, scaled(SINGLES, scale, 64))


def best_batch_size(server: Postgres, scale: float) -> int:
    """Find and print the batch size at which PgQueuer drains fastest."""
    with server.database() as url:
        rates = isolated(pgqueuer.sweep, url, scaled(SWEEP_COUNT, scale))
    row("PgQueuer's drain by batch size", "; ".join(f"{n:,}: {rates[n]:,.0f}/s" for n in rates))
    return max(rates, key=rates.get)


def main(runs: int, scale: float) -> None:
    with running_server() as server, on_uvloop():
        batch_size = best_batch_size(server, scale)
        medians = alternate(
            runs,
            duly=lambda: duly_run(server, scale),
            pgqueuer=lambda: pgqueuer_run(server, scale, batch_size),
        )
        ours, theirs = medians["duly"], medians["pgqueuer"]
        for key, (measure, least) in RATES.items():
            ratio_row(measure, ours[key], theirs[key], "PgQueuer", least)
        result = f"{ours['start']:.1f} ms; PgQueuer {theirs['start']:.1f} ms"
        row("enqueue to start, median", result, "no worse", ours["start"] <= theirs["start"])
        for name, peer in (("Procrastinate", procrastinate), ("DBOS", dbos)):
            with server.database() as url:
                rates = isolated(peer.run, url, scaled(SLOW_COUNT, scale, 64))
            for key, (measure, _) in RATES.items():
                if key in rates:
                    ratio_row(measure, ours[key], rates[key], name)
        with server.database() as url:
            engine.report_timers_and_idling(url, runs, scale)
