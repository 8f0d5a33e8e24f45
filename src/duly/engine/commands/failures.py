"""Groups the failures that need attention by their cause, and dismisses or replays them."""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, NamedTuple

from duly.engine.commands import joining
from duly.engine.commands.access import Access
from duly.engine.commands.read import find
from duly.engine.commands.replay import Replayed, replay_many
from duly.engine.commands.search import Page
from duly.engine.commands.status import Summary, summarize
from duly.engine.runtime.runtime import Runtime
from duly.engine.support.moves import load_error
from duly.model.caller import load_caller
from duly.model.causes import cause_of
from duly.model.errors import Error, Misuse, WrongState
from duly.model.ids import parse_id
from duly.model.options import Options
from duly.model.states import FAILURES, State
from duly.model.time import rfc3339, to_datetime
from duly.store.audit_log import AuditEntry
from duly.store.failures import Failure, FailureKind
from duly.store.port import Store

GROUPED = 5000  # at once, among all kinds; each costs about 15 µs if its message has an ID
SEARCHED = 20_000  # for those of a tenant, which lie among all others
MAX_CAUSES = 200
MAX_REPLAYS = 10_000
MAX_REASON = 1000
_PAGE = 1000
_DISMISSED = "operation.dismissed"


@dataclass(frozen=True, slots=True)
class Cause:
    """Failures of one type whose errors differ only in IDs and numbers. `error` is the latest's.

    A `cause` of `None` stands for the older ones of a type that were too many to group.
    """

    type: str
    state: State
    cause: str | None
    count: int
    error: Error | None
    latest_id: str
    latest_at: datetime
    workflow: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the cause in its JSON form."""
        return asdict(self) | {"state": self.state.value, "latest_at": rfc3339(self.latest_at)}


class Survey(NamedTuple):
    """If `complete`, the counts add up to the whole. Else a tenant may have older failures too."""

    causes: list[Cause]
    complete: bool


@dataclass(frozen=True, slots=True)
class Selection:
    """The failures of a type that need attention. Each field that is set narrows them."""

    type: str
    cause: str | None = None
    state: State | None = None
    until: int | None = None  # those that ended later are left alone


async def survey(runtime: Runtime, access: Access, type: str | None = None) -> Survey:
    """Count what needs attention by its cause, the largest first."""
    store = await runtime.store()
    counts = {k: n for k, n in (await store.failure_counts()).items() if type in (None, k.type)}
    groups: list[tuple[FailureKind, str | None, int, Failure]] = []
    room, places, reach = GROUPED, MAX_CAUSES, SEARCHED
    # The smallest go first, so a flood of one kind hides no other, and gets the room that is left.
    for left, kind in zip(
        range(len(counts), 0, -1), sorted(counts, key=counts.__getitem__), strict=True
    ):
        most = max(room // left, 1)
        if access.tenant is None:
            found = await store.failures(kind, None, most + 1)
        else:
            searched = await _newest(store, kind, max(reach // left, 1))
            found, reach = [it for it in searched if _reaches(access, it)], reach - len(searched)
        alike: defaultdict[str | None, list[Failure]] = defaultdict(list)
        for it in found[:most]:
            alike[cause_of(kind.state, it.error)].append(it)
        named = sorted(alike.items(), key=lambda item: -len(item[1]))[: max(places // left, 1)]
        groups += [(kind, cause, len(some), _latest(some)) for cause, some in named]
        shown = {it.id for _, some in named for it in some}
        if rest := [it for it in found if it.id not in shown]:
            total = len(found) if len(found) <= most or access.tenant else counts[kind]
            groups.append((kind, None, max(total - len(shown), len(rest)), _latest(rest)))
        room, places = room - len(found[:most]), places - len(named)
    samples = await store.read([latest.id for *_, latest in groups])
    causes = [
        Cause(
            *kind,
            cause,
            count,
            load_error(sample.error),
            latest.id,
            to_datetime(latest.ended_at),
            Options.load(sample.options).workflow,
        )
        for kind, cause, count, latest in sorted(groups, key=lambda it: (not it[1], -it[2], it[0]))
        if (sample := samples.get(latest.id))
    ]
    return Survey(causes, access.tenant is None or sum(counts.values()) <= SEARCHED)


async def page_of(
    runtime: Runtime, wanted: Selection, access: Access, after: str | None, limit: int
) -> Page[Summary]:
    """Return a page of a selection, newest first, from the next `GROUPED` of each of its kinds."""
    store, after = await runtime.store(), after and parse_id(after)
    ids: list[str] = []
    end = ""  # the search has come this far in every kind
    for kind in _kinds(wanted):
        found = await store.failures(kind, after, GROUPED)
        ids += _selected(found, kind, wanted, access)
        end = max(end, found[-1].id if len(found) == GROUPED else "")
    ids = sorted((each for each in ids if each >= end), reverse=True)
    if len(ids) > limit:
        ids, end = ids[:limit], ids[limit - 1]
    stored = await store.read(ids)
    return Page([summarize(stored[each]) for each in ids if each in stored], end or None)


async def dismiss(runtime: Runtime, operation_id: str, access: Access, reason: str) -> bool:
    """Dismiss one failure. Return `False` if it was dismissed or replayed before."""
    reason, it = _checked(reason), await find(runtime, operation_id, access)
    if it.state not in FAILURES:
        raise WrongState(
            f"operation {it.id} is {it.state}; only a dead letter or one that failed can be dismissed",
            it.state,
        )
    if Options.load(it.options).step == "run":
        raise WrongState(
            f"operation {it.id} is a step that the workflow {it.causation_id} waited for; "
            "dismiss that workflow",
            it.state,
        )
    return bool(await _dismiss(runtime, [it.id], access, reason))


async def dismissal(runtime: Runtime, operation_id: str) -> AuditEntry | None:
    """Return the entry that says who dismissed an operation, and why."""
    store, after = await runtime.store(), None
    while entries := await store.audit_log(after, _PAGE, operation_id):
        if found := [it for it in entries if it.action == _DISMISSED]:
            return found[0]
        after = entries[-1].id
    return None


async def count(runtime: Runtime, wanted: Selection, access: Access) -> int:
    """Count all of a selection."""
    return sum([len(ids) async for _, ids in _walk(await runtime.store(), wanted, access)])


async def dismiss_all(
    runtime: Runtime,
    wanted: Selection,
    access: Access,
    reason: str,
    confirm: bool = True,
    on_progress: Callable[[int], None] = lambda count: None,
) -> int:
    """Dismiss all of a selection, or unless `confirm` only count them. Return how many."""
    reason = _checked(reason)
    if not confirm:
        return await count(runtime, wanted, access)
    total = 0
    async for _, ids in _walk(await runtime.store(), wanted, access):
        on_progress(total := total + await _dismiss(runtime, ids, access, reason))
    return total


async def replay_all(
    runtime: Runtime,
    wanted: Selection,
    access: Access,
    on_progress: Callable[[int], None] = lambda count: None,
) -> Replayed:
    """Replay the oldest `MAX_REPLAYS` of a selection's dead letters, and of its failed workflows."""
    store, result, total = await runtime.store(), Replayed(), 0

    async def tally(page: Awaitable[int]) -> None:
        nonlocal total
        on_progress(total := total + await page)

    oldest: defaultdict[State, list[str]] = defaultdict(list)
    async for state, ids in _walk(store, wanted, access):
        if state is State.FAILED:
            found = await store.read(ids)
            ids = [it for it in ids if it in found and Options.load(found[it].options).workflow]
        oldest[state] = [*oldest[state], *ids][-MAX_REPLAYS:]
    for state, ids in oldest.items():
        done = await replay_many(runtime, ids, access, state=state, tally=tally)
        result.made |= done.made
        result.left_out |= done.left_out
    return result


async def _dismiss(runtime: Runtime, ids: Sequence[str], access: Access, reason: str) -> int:
    session, by = await runtime.session(), access.caller.id
    await joining.refuse_other_writer(session, "dismiss a failure")
    entries = [AuditEntry(_DISMISSED, by, each, {"reason": reason}) for each in ids]
    return await session.store.dismiss(entries)


def _checked(reason: object) -> str:
    text = " ".join(reason.split()) if isinstance(reason, str) else ""
    if not 1 <= len(text) <= MAX_REASON or not text.isprintable():
        raise Misuse(f"a dismissal's reason must be text of 1 to {MAX_REASON:,} characters")
    return text


async def _newest(store: Store, kind: FailureKind, limit: int) -> list[Failure]:
    found: list[Failure] = []
    while (size := min(limit - len(found), GROUPED)) > 0:
        found += (page := await store.failures(kind, found[-1].id if found else None, size))
        if len(page) < size:
            break
    return found


async def _pages(store: Store, kind: FailureKind) -> AsyncIterator[list[Failure]]:
    after = None
    while page := await store.failures(kind, after, _PAGE):
        yield page
        after = page[-1].id


async def _walk(
    store: Store, wanted: Selection, access: Access
) -> AsyncIterator[tuple[State, list[str]]]:
    for kind in _kinds(wanted):
        async for page in _pages(store, kind):
            if ids := _selected(page, kind, wanted, access):
                yield kind.state, ids


def _kinds(wanted: Selection) -> list[FailureKind]:
    if not (isinstance(wanted.type, str) and wanted.type and wanted.type.isprintable()):
        raise Misuse("give the name of the type whose failures you mean")
    return [
        FailureKind(wanted.type, each) for each in sorted(FAILURES) if wanted.state in (None, each)
    ]


def _selected(
    found: Sequence[Failure], kind: FailureKind, wanted: Selection, access: Access
) -> list[str]:
    return [
        it.id
        for it in found
        if _reaches(access, it) and (wanted.until is None or it.ended_at <= wanted.until)
        if wanted.cause is None or wanted.cause == cause_of(kind.state, it.error)
    ]


def _reaches(access: Access, it: Failure) -> bool:
    return access.tenant is None or access.tenant == load_caller(it.owner, None).tenant


def _latest(some: Sequence[Failure]) -> Failure:
    return max(some, key=lambda it: it.ended_at)
