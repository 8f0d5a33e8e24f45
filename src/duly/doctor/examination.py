"""Runs every check. One that fails is a finding too, and the others go on."""

import asyncio
import platform
import re
import time
from collections.abc import Collection
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Literal

from pydantic import BaseModel

from duly.access.loopback import is_loopback
from duly.cluster import Cluster
from duly.doctor import growth, workers
from duly.engine.app import App, runtime_of
from duly.model.errors import Misuse, StoreError
from duly.model.states import State
from duly.model.time import SECOND
from duly.store import split_url
from duly.store.checkup import Check, CheckResult, Checkup, ServerPath, ok, problem, warning
from duly.store.port import Store

# In the order of the report. A store may lack some.
CHECKS = (
    *("store", "version", "writes", "tls", "durability", "replication", "rights", "connections"),
    *("transactions", "clock", "cluster", "workers", "failures", "retention"),
)
_CHECK_SECONDS = 30
_MOST_SKEW = 2 * SECOND
# Duly's errors give the cause, and then the remedy.
_BEFORE_REMEDY = re.compile(r"(?<=\)): |; ")


class Finding(BaseModel):
    """What one check found. All but `ok` have a remedy."""

    check: str
    status: Literal["ok", "warning", "problem"]
    found: str
    remedy: str | None


async def examine(app: App, ignore: Collection[str] = ()) -> list[Finding]:
    """Check an app's store. The problems of the checks in `ignore` are only warnings."""
    for name in ignore:
        if name not in CHECKS or name == "store":
            raise Misuse(f"--ignore takes one of {', '.join(CHECKS[1:])}; not {name!r}")
    try:
        store = await runtime_of(app).store()
        own: Checkup = await import_module(
            f"duly.store.{split_url(store.url)[0]}.checkup"  # with its driver
        ).checkup(store)
    except StoreError as error:
        return [Finding(check="store", **_failure(error)._asdict())]
    results = {
        "store": ok("it answers, and holds a Duly store"),
        "version": ok(
            f"Duly {version('duly')}, Python {platform.python_version()}, {own.software}"
        ),
    }
    if own.link:
        results["tls"] = _tls(own.link)
    checks: dict[str, Check] = {
        **own.checks,
        "writes": partial(_writes, store),
        "clock": partial(_clock, store),
        "cluster": partial(_cluster, app),
        "workers": partial(workers.check, app),
        "failures": partial(_failures, store),
        "retention": partial(growth.check, app, own.room),
    }
    causes: dict[str, str] = {}
    for name, check in checks.items():
        result = await _run(check)
        if result.status == "problem" and (first := causes.setdefault(result.found, name)) != name:
            result = problem(f"it fails for the same reason as {first}", f"mend {first}")
        lenient = name in ignore and result.status == "problem"
        results[name] = result._replace(status="warning") if lenient else result
    return [Finding(check=name, **results[name]._asdict()) for name in CHECKS if name in results]


async def _run(check: Check) -> CheckResult:
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            return await check()
    except StoreError as error:
        return _failure(error)
    except TimeoutError:
        return problem(f"no answer in {_CHECK_SECONDS} s", "check the load on the store")


def _failure(error: StoreError) -> CheckResult:
    found, *remedy = _BEFORE_REMEDY.split(str(error), maxsplit=1)
    return problem(found, remedy[0] if remedy else "check the store's URL, and its server's log")


def _tls(link: ServerPath) -> CheckResult:
    if link.encrypted and link.verified:
        return ok("it is encrypted, and the server's certificate is verified")
    if all(host.startswith("/") or is_loopback(host) for host in link.hosts):
        return ok("the server is on this machine")
    if link.encrypted:
        return warning("it is encrypted, but any server may pose as this one", link.remedy)
    return warning("values cross the network unencrypted", link.remedy)


async def _writes(store: Store) -> CheckResult:
    await store.check_writable()
    return ok("it takes writes")


async def _clock(store: Store) -> CheckResult:
    before = time.time_ns() // 1000
    now = await store.now()
    ahead = min(now - before, 0) + max(now - time.time_ns() // 1000, 0)  # a slow answer is no skew
    if abs(ahead) <= _MOST_SKEW:
        return ok("this machine agrees with the store")
    return problem(
        f"the store's is {abs(ahead) / SECOND:,.0f} s {'ahead of' if ahead > 0 else 'behind'} this "
        "machine's, so what is deferred to a time runs off that time",
        "run NTP on both",
    )


async def _cluster(app: App) -> CheckResult:
    status = await Cluster(app).status()
    if status.degraded:
        return _failure(StoreError(status.degraded))
    return ok(f"nodes registered in {status.coordinator}: {len(status.nodes)}")


async def _failures(store: Store) -> CheckResult:
    if not (counts := await store.failure_counts()):
        return ok("none needs attention")
    dead = sum(count for kind, count in counts.items() if kind.state is State.DEAD_LETTERED)
    return warning(
        f"in need of attention: {dead:,} dead-lettered, {sum(counts.values()) - dead:,} failed",
        "duly failures says why; replay or dismiss them",
    )
