"""An app whose operations take turns. Tests and their worker processes share it."""

import asyncio
from pathlib import Path

from pydantic import BaseModel

import duly


class Step(BaseModel):
    key: str | None = None
    failures: int = 0
    gate: Path | None = None  # the first attempt waits until this file exists


async def step(value: Step, ctx: duly.Context) -> None:
    await asyncio.sleep(0.002)
    while value.gate and ctx.attempt == 1 and not value.gate.exists():
        await asyncio.sleep(0.01)
    if ctx.attempt <= value.failures:
        raise ConnectionError("not yet")


def build(store=None):
    app = duly.App(store)
    retry = duly.Retry(attempts=3, delay=0.01)
    app.operation("serial", serial_by=lambda value: value.key, retry=retry)(step)
    app.operation(
        "urgent", serial_by=lambda value: value.key, retry=retry, priority=3, queue="urgent"
    )(step)
    app.operation("three", limit=duly.Limit(running=3), retry=retry)(step)
    app.operation("paced", limit=duly.Limit(per_second=50), retry=retry)(step)
    app.operation("free")(step)
    return app


app = build()
