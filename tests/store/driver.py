"""Short ways to say the port's calls."""

from contextlib import suppress

from duly.engine.worker.purge.scopes import PurgeScope
from duly.engine.worker.purge.sweep import Sweep
from duly.model.ids import new_id
from duly.model.states import TRANSITIONS, State
from duly.model.time import SECOND
from duly.store.port import Admission, Contended, Served, Settlement

# Long enough that only `backend.advance`, and never a slow machine, lets one pass.
HOUR = 3600 * SECOND


def admission(**fields):
    usual = {"type": "job", "queue": "default", "priority": 0, "owner": "me", "roles": None}
    return Admission(**{"id": new_id(), "value": "{}", **usual, **fields})


async def admit(store, count=1, **fields):
    batch = [admission(**fields) for _ in range(count)]
    assert await store.admit(batch) == [None] * count
    return ids(batch)


async def persistently(call, batch):
    """Repeat a call that met another's lock, as the engine does."""
    while True:
        with suppress(Contended):
            return await call(batch)


async def claim(store, count=100, served=("job",), last_try=True):
    served = [Served(each) if isinstance(each, str) else each for each in served]
    return await store.claim(served, count, HOUR, '{"worker":"w"}', last_try)


async def start(store, **fields):
    await admit(store, **fields)
    [claimed] = await claim(store)
    return claimed


def settlement(held, state=State.COMPLETED, **fields):
    """Move a `Claim`, or a `Stored`, to `state`."""
    source = getattr(held, "state", State.RUNNING)
    attempt = held.attempt if source is State.RUNNING else None
    event = TRANSITIONS[source, state]
    return Settlement(held.id, held.fence, held.sequence, attempt, state, event, **fields)


async def settle(store, held, state=State.COMPLETED, **fields):
    [applied] = await persistently(store.settle, [settlement(held, state, **fields)])
    return applied


async def read(store, operation_id):
    return (await store.read([operation_id]))[operation_id]


async def events(store, operation_id):
    records = await store.journal(operation_id)
    assert [record.sequence for record in records] == list(range(1, len(records) + 1))
    return [record.event for record in records]


def ids(items):
    return [item.id for item in items]


async def sweep(store, cutoffs, actor="me"):
    """Purge what is due of every type, or with no actor count it, and return the tally."""
    walk = Sweep(store, await store.now(), actor)
    await walk.operations(PurgeScope(None, cutoffs))
    return walk.total
