"""A destination's backlog: counts the messages that wait for it, and sends again those it missed."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from duly.delivery.queries import FAILED, access_for, message_filter
from duly.delivery.saved import DestinationName
from duly.engine.commands.replay import replay_many
from duly.engine.commands.search import search_briefly
from duly.engine.runtime.runtime import Runtime
from duly.model.caller import Caller
from duly.model.options import Options
from duly.model.states import State
from duly.store.port import Stored

MAX_COUNTED = 10_000
_PAGE = 1000
_LOOKS, _PAUSE = 40, 0.05


async def count_waiting(runtime: Runtime, address: DestinationName, operator: Caller) -> int:
    """Count its pending messages, up to `MAX_COUNTED`."""
    count = 0
    async for _ in _messages(runtime, address, operator, [State.ACCEPTED, State.RETRY_SCHEDULED]):
        if (count := count + 1) == MAX_COUNTED:
            break
    return count


def fate_of_waiting(count: int) -> str:
    """Say what becomes of so many pending messages without their destination."""
    if count < 2:
        one = "1 message waits for it, and will fail when it falls due"
        return one if count else "no message waits for it"
    more = " or more" if count == MAX_COUNTED else ""
    return f"{count:,}{more} messages wait for it, and will fail when they fall due"


async def send_missed(
    runtime: Runtime, address: DestinationName, since: int, operator: Caller
) -> int:
    """Return how many were sent again. A message is redelivered once, so a repeat is harmless."""
    store, access = await runtime.store(), access_for(operator)
    # An attempt that found the destination still disabled is about to fail, and must be counted.
    running = [it.id async for it in _messages(runtime, address, operator, [State.RUNNING])]
    for _ in range(_LOOKS):
        if not running:
            break
        await asyncio.sleep(_PAUSE)
        running = [
            it.id for it in (await store.read(running)).values() if it.state is State.RUNNING
        ]

    failed: dict[State, list[str]] = {state: [] for state in FAILED}
    async for it in _messages(runtime, address, operator, FAILED):
        if (it.ended_at or 0) >= since:
            failed[it.state].append(it.id)
    sent = 0
    for state, ids in failed.items():
        sent += len((await replay_many(runtime, ids, access, state=state)).made)
    return sent


async def _messages(
    runtime: Runtime, address: DestinationName, operator: Caller, states: Sequence[State]
) -> AsyncIterator[Stored]:
    """Tenants may use the same name, so only its lane tells which destination a message is for."""
    lane = address.lane((await runtime.store()).hash_key).name
    lanes = (lane,) if address.tenant is not None else (lane, None)  # format 1 had no lanes
    wanted = replace(message_filter(destination=address.name), any_of=states, limit=_PAGE)
    while True:
        found, after = await search_briefly(runtime, wanted, access_for(operator))
        for each in found:
            if Options.load(each.options).fair_lane in lanes:
                yield each
        if after is None:
            return
        wanted = replace(wanted, after=after)
