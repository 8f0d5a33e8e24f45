"""Reads from journals when attempts ran, on the store's clock."""

from itertools import accumulate, pairwise

from tests.support.waiting import PATIENCE, until


async def spans(handle):
    """Wait for the end, and return the beginning and end of each attempt."""
    assert (await handle.status(wait=PATIENCE)).state.terminal
    return [
        (a.at, b.at) for a, b in pairwise(await handle.journal()) if a.event == "attempt.started"
    ]


async def all_spans(handles):
    return [span for handle in handles for span in await spans(handle)]


async def assert_one_after_another(handles):
    moments = [moment for span in await all_spans(handles) for moment in span]
    assert moments and moments == sorted(moments)


def most_at_once(found):
    moves = sorted([(begin, 1) for begin, _ in found] + [(end, -1) for _, end in found])
    return max(accumulate(move for _, move in moves))


async def running(app, name, count=1):
    async def enough():
        return len(await app.search(type=name, state="running")) >= count

    await until(enough, f"{count} of {name} to run")
