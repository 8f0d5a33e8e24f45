"""Duly as most people run it, beside each store's fastest peer and the last release."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import engine, posts, stores
from bench.method import alternate, isolated, on_uvloop, ratio_row, row, scaled
from bench.peers import dramatiq, huey, pgqueuer
from bench.release import imported_from
from bench.server import execute
from bench.stores import as_usual
from tests.support.release import Release

CHOICES = {"stores": tuple(stores.NAMES)}
COUNT = 20_000
SINGLES = 1500
PEER_COUNT = 3000
PEERS = {"postgres": "PgQueuer", "sqlite": "Huey", "redis": "Dramatiq"}
# Each drain's operation type and slots. None leaves the slots at their default.
DRAINS = {
    f"`async`, {engine.SLOTS:,} slots": ("noop", engine.SLOTS),
    "`async`, defaults": ("noop", None),
    "`def`, defaults": ("noop.def", None),
}
Run = Callable[[], dict[str, float]]


async def _fill_and_drain(url: str, count: int, name: str, slots: int | None) -> float:
    await engine.bulk(url, count, name=name)
    if url.startswith("postgres"):
        execute(url, "ANALYZE")
    return await engine.drain(url, count, slots, name)


def drain_run(fresh: stores.Fresh, scale: float, name: str, slots: int | None) -> dict[str, float]:
    with fresh() as url:
        return {"drain": isolated(_fill_and_drain, url, scaled(COUNT, scale), name, slots)}


def release_run(fresh: stores.Fresh, scale: float, source: Path) -> dict[str, float]:
    with imported_from(source):
        return drain_run(fresh, scale, "noop", engine.SLOTS)


def lone_run(fresh: stores.Fresh, scale: float) -> dict[str, float]:
    with fresh() as url:
        return isolated(engine.one_at_a_time, url, scaled(SINGLES, scale, 100))


def post_run(fresh: stores.Fresh, scale: float) -> dict[str, float]:
    with fresh() as url:
        return posts.duly_run(url, scale)


def peer_for(store: str, fresh: stores.Fresh, scale: float) -> Run:
    """A run of the store's peer. PgQueuer first gets the batch size at which it drains fastest."""
    if store == "postgres":
        with fresh() as url:
            rates = isolated(pgqueuer.sweep, url, scaled(COUNT // 2, scale))
        batch_size = max(rates, key=rates.get)
        row("PgQueuer's best batch size", f"{batch_size:,}")
        call = (pgqueuer.run, scaled(COUNT, scale), scaled(SINGLES, scale, 100), batch_size)
    else:
        call = (huey.run if store == "sqlite" else dramatiq.run, scaled(PEER_COUNT, scale, 100))

    def run() -> dict[str, float]:
        with fresh() as url:
            return isolated(call[0], url, *call[1:])

    return run


def report(store: str, fresh: stores.Fresh, release: Path, runs: int, scale: float) -> None:
    medians = alternate(
        runs,
        **{case: partial(drain_run, fresh, scale, *how) for case, how in DRAINS.items()},
        release=partial(release_run, fresh, scale, release),
        peer=peer_for(store, fresh, scale),
        lone=partial(lone_run, fresh, scale),
        post=partial(post_run, fresh, scale),
        starlette=partial(posts.starlette_run, scale),
    )
    name, peer, theirs = stores.NAMES[store], PEERS[store], medians["peer"]
    released = medians["release"]["drain"]
    rivals = f"{peer} {theirs['drain']:,.0f}/s; the release with {engine.SLOTS:,} slots"
    row(f"{name}: drain of the rivals", f"{rivals} {released:,.0f}/s")
    for case in DRAINS:
        rate = medians[case]["drain"]
        ratios = (
            f"{rate / theirs['drain']:.2f} times {peer}; {rate / released:.2f} times the release"
        )
        row(f"{name}: drain, {case}", f"{rate:,.0f}/s; {ratios}")
    for call, rate in medians["lone"].items():
        ratio_row(f"{name}: `{call}`, one at a time", rate, theirs["one"], peer)
    for clients, rate in medians["post"].items():
        ratio_row(f"{name}: `POST`, {clients}", rate, medians["starlette"][clients], "Starlette")


def main(runs: int, scale: float, stores: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, on_uvloop():
        release = Release(Path(folder)).source
        for store in stores:
            with as_usual(store) as fresh:
                report(store, fresh, release, runs, scale)
