"""A user's file for mypy. Strict mode reports an unused `ignore`, so each one is a check too."""

from typing import assert_type

import duly
from duly import Context, Handle, Operation
from duly.testing import Sandbox
from tests.engine.kit import Done, Job

app = duly.App()


@app.operation("a", retry=duly.Retry(attempts=5), timeout=1.5)
async def a(value: Job) -> Done:
    return Done(n=1)


@app.operation("b")
async def b(value: Job, ctx: Context) -> None: ...


@app.operation("c")
def c(value: Job) -> Done | None:
    return None


@app.operation("d")
def d(value: Job, ctx: Context) -> Done:
    return Done(n=1)


class E:
    async def handle(self, value: Job) -> Done:
        return Done(n=1)


class F:
    async def handle(self, value: Job, ctx: Context) -> None: ...


class G:
    def handle(self, value: Job) -> Done:
        return Done(n=1)


class H:
    def handle(self, value: Job, ctx: Context) -> Done:
        return Done(n=1)


assert_type(a, Operation[Job, Done])
assert_type(b, Operation[Job, None])
assert_type(c, Operation[Job, Done | None])
assert_type(d, Operation[Job, Done])
assert_type(app.operation("e")(E), Operation[Job, Done])
assert_type(app.operation("f")(F), Operation[Job, None])
assert_type(app.operation("g")(G), Operation[Job, Done])
assert_type(app.operation("h")(H), Operation[Job, Done])
app.operation("i", retries=3)  # type: ignore[call-arg]


async def awaiting() -> None:
    assert_type(await a.run(Job()), Done)
    assert_type((await a.execute(Job())).outcome, Done)
    assert_type(await a.defer_many([Job()]), list[Handle[Done]])
    handle = await a.defer(Job(), delay=5)
    assert_type(await handle.result(), Done)
    assert_type((await handle.status()).outcome, Done | None)
    await a.defer(Done(n=1))  # type: ignore[arg-type]


def blocking() -> None:
    assert_type(a.run_sync(Job()), Done)
    assert_type(a.execute_sync(Job()).outcome, Done)
    assert_type(a.defer_many_sync([Job()]), list[Handle[Done]])
    handle = a.defer_sync(Job(), delay=5)
    assert_type(handle.result_sync(timeout=1), Done)
    assert_type(handle.status_sync().outcome, Done | None)
    assert_type(handle.cancel_sync(), bool)
    assert_type(handle.replay_sync(), Handle[Done])
    assert_type(handle.journal_sync(), list[duly.Record])
    a.defer_sync(Done(n=1))  # type: ignore[arg-type]
    with Sandbox(app) as sandbox:
        sandbox.advance_sync("soon")  # type: ignore[arg-type]
