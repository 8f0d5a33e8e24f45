"""What surrounds a handler cannot hide its failure, cut off its clean-up, or hang it."""

import asyncio
from contextlib import asynccontextmanager, suppress
from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, field_validator

import duly


class Nothing(BaseModel):
    pass


@pytest.mark.parametrize("threaded", [False, True])
async def test_around_attempt_cannot_swallow_a_failure(store_url, threaded):
    def fail(value: Nothing) -> None:
        raise KeyError("lost")

    async def fail_async(value: Nothing) -> None:
        fail(value)

    async with duly.App(store_url, around_attempt=suppress(KeyError)) as app:
        with pytest.raises(duly.Failed, match="KeyError"):
            await app.operation("fail")(fail if threaded else fail_async).run(Nothing())


async def test_an_interrupted_handler_cleans_up_before_the_worker_has_stopped(app):
    started, steps = asyncio.Event(), []

    @app.operation("slow")
    async def slow(value: Nothing) -> None:
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            for _ in range(20):
                await app.search()
            steps.append("cleaned")

    await slow.defer(Nothing())
    async with app.worker(grace=0):
        await started.wait()
    assert steps == ["cleaned"]


async def test_lifespan_that_runs_an_operation_is_refused_rather_than_hung(store_url):
    @asynccontextmanager
    async def lifespan():
        yield await warm.run(Nothing())

    async with duly.App(store_url, lifespan=lifespan) as app:

        @app.operation("warm")
        async def warm(value: Nothing) -> None: ...

        with pytest.raises(duly.Misuse, match="defer it instead"):
            await warm.run(Nothing())


async def test_a_thread_runs_operations_on_the_loop_of_its_attempt(app):
    loops = []

    @app.operation("inner")
    async def inner(value: Nothing) -> None:
        loops.append(asyncio.get_running_loop())

    @app.operation("outer")
    def outer(value: Nothing) -> None:
        inner.run_sync(value)

    await outer.run(Nothing())
    assert loops == [asyncio.get_running_loop()]


async def test_errors_quote_neither_a_sibling_secret_nor_a_sensitive_date(app):
    class Login(BaseModel):
        password: str
        born: Annotated[date, duly.Sensitive()]
        user: str

        @field_validator("user")
        @classmethod
        def known(cls, user, info):
            if user == "nobody":
                raise ValueError(f"bad login {info.data}")
            return user

    @app.operation("login")
    async def login(value: Login) -> None:
        raise ValueError(f"bad {value}")

    for user, error in (("nobody", duly.InvalidValue), ("ada", duly.Failed)):
        with pytest.raises(error, match="bad") as raised:
            await login.run({"password": "hunter2hunter2", "born": "1984-03-17", "user": user})
        assert "hunter2" not in str(raised.value)
        assert "1984," not in str(raised.value)
