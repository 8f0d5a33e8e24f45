"""Finds what is kept for ever, and estimates how fast that grows."""

from collections.abc import Collection

from duly import overview
from duly.doctor.workers import live_policies
from duly.engine.app import App, runtime_of
from duly.engine.worker.purge.scopes import Policy
from duly.model.retention import EVERYTHING, Part
from duly.model.states import State
from duly.model.time import SECOND
from duly.store.checkup import CheckResult, ok, problem, spell_bytes, warning
from duly.store.port import Payloads, Store, Stored

_DAY = 86_400 * SECOND
_SAMPLE = 100
_FEWEST_DAYS = 30
_NAMES = {
    Part.PAYLOAD: "payloads",
    Part.OUTCOME: "outcomes",
    Part.JOURNAL: "journals",
    Part.DEAD_LETTER: "dead_letters",
    Part.TOMBSTONE: "tombstones",
}
# Bytes, roughly, on any store: an operation's rows, records and index entries, while any part stays.
_OVERHEAD = 900
_TOMBSTONE = 200
_REMEDY = "give each a period, with App(retention=duly.Retention(...))"


async def check(app: App, room: int | None) -> CheckResult:
    """`room` is the store's free bytes, if they are known."""
    runtime = runtime_of(app)
    store = await runtime.store()
    now, policies = await store.now(), await live_policies(store)
    if runtime.specs:
        own = Policy.of(runtime, runtime.retention, now)
        policies = [own, *(each for each in policies if each.user_types.isdisjoint(own.user_types))]
    ids = await store.newest(None, None, _SAMPLE)
    sample = [each for each in (await store.read(ids)).values() if now - each.created_at < _DAY]
    kept = _kept(policies).union(*(_kept(policies, each.type) for each in sample))
    if not kept:
        return ok("everything has a period")
    buckets = await overview.recent(app, "day")
    # A process that only defers may end before it reports, and a backlog is not completed yet.
    count = max(sum(b.admitted for b in buckets), sum(b.completed for b in buckets), len(sample))
    sizes = [await _size(store, each, _kept(policies, each.type)) for each in sample]
    daily = count * sum(sizes) / max(len(sizes), 1)
    found = (
        f"kept for ever: {', '.join(name for part, name in _NAMES.items() if part in kept)}; at "
        f"{count:,} operations a day, about {spell_bytes(daily)} a day"
    )
    if room is not None and room < daily * _FEWEST_DAYS:
        found += f", which fills the {spell_bytes(room)} that are free in {room / daily:.0f} days"
        return problem(found, _REMEDY)
    return warning(found, _REMEDY)


def _kept(policies: Collection[Policy], name: str | None = None) -> set[Part]:
    """The parts that a type, or any, has no period for. Nobody purges a type that no app declares."""
    owners = [each for each in policies if name is None or name in each.types]
    return {part for part in _NAMES if not owners or any(part not in o.periods for o in owners)}


async def _size(store: Store, stored: Stored, kept: set[Part]) -> int:
    """The bytes that stay of one operation."""
    if stored.state is State.DEAD_LETTERED:
        parts = set(EVERYTHING) if Part.DEAD_LETTER in kept else set()
    else:
        parts = kept & set(EVERYTHING)
    if not parts:
        return _TOMBSTONE if Part.TOMBSTONE in kept else 0
    it = (await store.payloads([stored.id])).get(stored.id, Payloads(None, None, None, None))
    texts = {
        Part.PAYLOAD: (it.value, it.value_view),
        Part.OUTCOME: (it.outcome, it.outcome_view),
        Part.JOURNAL: (stored.error,),
    }
    return _OVERHEAD + sum(len(text.encode()) for p in parts for text in texts[p] if text)
