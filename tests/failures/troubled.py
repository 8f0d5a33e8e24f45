"""An app whose handlers misbehave to order. Tests import it, and workers load it as a file.

A value lists the steps of each attempt. Handlers and tests signal to each other with empty files.
"""

import asyncio
import contextlib
import json
import os
import pkgutil
import signal
import sys
import time
from pathlib import Path

from pydantic import BaseModel, model_validator

import duly


class Plan(BaseModel):
    folder: Path
    attempts: list[str]  # the last stands for every later attempt too
    text: str = ""
    number: int = 0


class StricterPlan(Plan):
    currency: str


class ExitingPlan(Plan):
    @model_validator(mode="after")
    def leave(self):
        sys.exit(3)


class Done(BaseModel):
    attempt: int
    text: str = ""
    number: int = 0


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("not even this works")


RAISES = {
    "raise": lambda: RuntimeError("as planned"),
    "SystemExit": SystemExit,
    "KeyboardInterrupt": KeyboardInterrupt,
    "CancelledError": asyncio.CancelledError,
    "GeneratorExit": GeneratorExit,
    "StopIteration": StopIteration,
    "BaseException": BaseException,
    "group": lambda: BaseExceptionGroup("several", [SystemExit(), ValueError()]),
    "unprintable": Unprintable,
    "surrogate": lambda: ValueError("\ud800\0"),
}
RETURNS = {"None": None, "dict": {"attempt": 1}, "object": object()}


def mark(folder, operation_id, attempt, name):
    return folder / f"{operation_id}.{attempt}.{name}"


class Steps:
    def __init__(self, plan, ctx):
        self.plan, self.ctx = plan, ctx
        self.outcome = Done(attempt=ctx.attempt, text=plan.text, number=plan.number)
        self.names = plan.attempts[min(ctx.attempt, len(plan.attempts)) - 1].split()
        self.mark("started").touch()

    def mark(self, name):
        return mark(self.plan.folder, self.ctx.operation_id, self.ctx.attempt, name)

    def take(self, step):
        if step in RAISES:
            raise RAISES[step]()
        if step in RETURNS:
            self.outcome = RETURNS[step]
        elif step == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif step == "exit":
            os._exit(0)
        elif step == "poll":
            while not self.ctx.cancelled:
                time.sleep(0.01)
            self.mark("interrupted").touch()
        else:
            assert step in ("wait", "block"), step
            while not self.mark("released").exists():
                time.sleep(0.02)

    async def wait(self):
        try:
            while not self.mark("released").exists():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.mark("interrupted").touch()
            raise


async def exit_now():
    sys.exit(3)


async def on_loop(plan: Plan, ctx: duly.Context) -> Done:
    steps = Steps(plan, ctx)
    for step in steps.names:
        if step in ("wait", "poll"):
            await steps.wait()
        elif step == "deaf":
            while not steps.mark("released").exists():
                with contextlib.suppress(asyncio.CancelledError):
                    await steps.wait()
        elif step == "dawdle":
            await asyncio.sleep(0.01)
        elif step == "borrow":
            await asyncio.to_thread(steps.take, "wait")
        elif step == "cancel-self":
            asyncio.current_task().cancel()
        elif step == "exit-in-task":
            await asyncio.create_task(exit_now())
        else:
            steps.take(step)
    steps.mark("returned").touch()
    return steps.outcome


def on_thread(plan: Plan, ctx: duly.Context) -> Done:
    steps = Steps(plan, ctx)
    for step in steps.names:
        steps.take(step)
    steps.mark("returned").touch()
    return steps.outcome


async def stricter(plan: StricterPlan) -> Done:
    return Done(attempt=0)


async def exiting(plan: ExitingPlan) -> Done:
    return Done(attempt=0)


DAY = 86_400
KINDS = ["loop", "thread"]


def build(store=None, *, lease=None, evolving=on_loop, newer=True):
    app = duly.App(store, lease=lease)
    at_once = duly.Retry(attempts=2, delay=0)
    for kind, handler in zip(KINDS, (on_loop, on_thread), strict=True):
        app.operation(kind, retry=at_once)(handler)
        app.operation(f"{kind}.once", retry=None)(handler)
        app.operation(f"{kind}.brief", retry=None, timeout=0.3)(handler)
        app.operation(f"{kind}.patient", retry=duly.Retry(delay=DAY, jitter=0))(handler)
    app.operation("loop.hasty", retry=at_once, timeout=0.3)(on_loop)
    app.operation("loop.slow", timeout=1)(on_loop)
    app.operation("evolving", retry=at_once)(evolving)
    if newer:
        app.operation("newer")(on_loop)
    return app


if skew := int(os.environ.get("CLOCK_SKEW", "0")):
    true_time_ns = time.time_ns
    time.time_ns = lambda: true_time_ns() + skew * 10**9
    time.time = lambda: time.time_ns() / 1e9

for path, value in json.loads(os.environ.get("CONSTANTS", "{}")).items():
    module, _, name = path.rpartition(".")
    assert hasattr(pkgutil.resolve_name(module), name), path
    setattr(pkgutil.resolve_name(module), name, value)

app = build()
_OTHER_APPS = {
    "older_app": {"newer": False},
    "exiting_app": {"evolving": exiting},
    "stricter_app": {"evolving": stricter},
}


def __getattr__(name):
    if name not in _OTHER_APPS:
        raise AttributeError(name)
    return build(**_OTHER_APPS[name])
