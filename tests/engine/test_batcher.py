"""Callers share round trips, and each gets its own answers."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from duly.engine.support.batcher import Batcher

# How many items a caller has, how many passes of the loop it is late by, and whether it gives up.
CALLERS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), max_size=20)


@given(CALLERS, st.booleans())
def test_each_caller_has_its_answers_once_a_flush_returns(callers, halves):
    sent = []

    async def send(items):
        sent.extend(items)
        await asyncio.sleep(0)
        return [-item for item in items]

    async def play():
        batcher, numbers, owed = Batcher(send, halves=halves), iter(range(1, 10_000)), []
        for count, late, gives_up in callers:
            for _ in range(late):
                await asyncio.sleep(0)
            for _ in range(30):  # enough to be split in halves
                items = [next(numbers) for _ in range(count)]
                answer = batcher.submit(items, 0)
                answer.cancel() if gives_up else owed.append((items, answer))
        await batcher.flush()
        assert [answer.result() for _, answer in owed] == [[-n for n in it] for it, _ in owed]
        assert sent == [item for items, _ in owed for item in items]

    asyncio.run(play())
