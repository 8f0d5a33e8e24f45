"""One pass over what is past its period, in batches."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from duly.engine.commands.replay import note_purged
from duly.engine.runtime.runtime import Runtime
from duly.engine.runtime.session import Session
from duly.engine.worker.purge.bookmarks import TOMBSTONES, Bookmark
from duly.engine.worker.purge.keepers import NEEDED_TO_REPLAY, Keepers, below, is_linked, read_all
from duly.engine.worker.purge.observers import (
    LONGEST_WAIT,
    Unread,
    date_observers,
    declared,
    overtake,
    unread_by_observers,
)
from duly.engine.worker.purge.pace import Pace
from duly.engine.worker.purge.scopes import AUDIT_LOG, Policy, PurgeScope, read_scopes
from duly.engine.worker.purge.tombstones import still_needed
from duly.model.options import Options
from duly.model.retention import EVERYTHING, Part
from duly.model.states import State
from duly.model.time import SECOND
from duly.store.port import Store, Stored
from duly.store.retention import (
    Cutoffs,
    EndedOperation,
    PurgeEntry,
    Remnant,
    Tally,
    due_parts,
    tally,
)

_Dated = TypeVar(
    "_Dated", EndedOperation, Remnant, PurgeEntry
)  # the second field of each is its time

BATCH = 1000


@dataclass
class Sweep:
    """Purges as `actor`, or with `None` only counts. `observers` are those that its app declares.

    `busy` says afterwards that it had more than a batch of something, and no other worker took over.
    `covered` counts what was due, and stayed for a hold on a workflow.

    A step that its workflow keeps is passed over like another app's operation. The sweep comes back
    for it when the workflow is due, under whichever of `scopes` has its type.
    """

    store: Store
    now: int
    actor: str | None
    observers: Collection[str] = ()
    longest_wait: int = LONGEST_WAIT
    scopes: Sequence[PurgeScope] = ()
    total: Tally = field(default_factory=Tally)
    covered: int = 0
    busy: bool = False
    _going: set[str] = field(default_factory=set)  # workflows that will not be replayed
    _counted: set[str] = field(default_factory=set)  # steps and workflows, if it only counts
    _pace: Pace = field(default_factory=Pace)

    async def operations(self, scope: PurgeScope, bookmark: Bookmark | None = None) -> None:
        """Take what is due in a scope.

        Workers share a `bookmark`. They start there, go no further than an observer has read, and
        leave a backlog to whichever of them moves it first.
        """
        if not await self._endings(scope, bookmark) or not await self._tombstones(scope, bookmark):
            self.busy = False
        elif scope.has(AUDIT_LOG) and Part.TOMBSTONE in scope.cutoffs:
            await self._entries(scope)

    async def keys(self, most_batches: int = 2**62) -> None:
        """Take the expired idempotency records, of any app: each was given its period when made."""
        if self.actor is None:
            self.total += Tally(idempotency=await self.store.count_expired_keys())
        for _ in range(most_batches):
            if await self._some_keys() < BATCH:
                return
            await self._rest(0)

    async def _endings(self, scope: PurgeScope, bookmark: Bookmark | None) -> bool:
        """Returns `False` if another worker has moved the bookmark."""
        stretches = list(scope.stretches())
        for mask, until in stretches:
            since = max(scope.since, bookmark.times.get(mask, 0) if bookmark else 0)
            async for page, reached in _pages(partial(self.store.endings, mask), since, until):
                own = [it for it in page if scope.has(it.type)]
                waiting = await self._take(own, mask, scope.cutoffs) if own else []
                if bookmark:
                    bookmark.advance(mask, waiting[0].ended_at if waiting else reached, self.now)
                    if page and not await bookmark.save(self.store):
                        return False
                    if waiting:
                        break
                if reached <= until:
                    await self._go_on(scope, reached - page[0].ended_at)
        if stretches and self.actor is not None:
            await self.store.purge([], scope.cutoffs, self.actor)  # ends an interrupted one
        return True

    async def _tombstones(self, scope: PurgeScope, bookmark: Bookmark | None) -> bool:
        """Returns `False` if another worker has moved the bookmark."""
        if (until := scope.tombstones_until) is None:
            return True
        since = bookmark.times.get(TOMBSTONES, 0) if bookmark else 0
        async for page, reached in _pages(self.store.remnants, since, until):
            own = [
                it
                for it in page
                if scope.has(it.type) and scope.since <= (it.ended_at or 0) <= scope.until
            ]
            needed = await still_needed(self.store, own)
            if due := [it for it in own if it.id not in needed]:
                count = await self.store.delete_remnants(due) if self.actor else len(due)
                self.total += Tally(tombstones=count)
            if bookmark:
                bookmark.advance(TOMBSTONES, reached, self.now)
                if page and not await bookmark.save(self.store):
                    return False
            if reached <= until:
                await self._go_on(scope, reached - page[0].purged_at)
        return True

    async def _entries(self, scope: PurgeScope) -> None:
        """Take the audit entries of purges, but for those that say what a held operation lost."""
        until = min(scope.until, scope.cutoffs[Part.TOMBSTONE])
        async for page, reached in _pages(self.store.purge_entries, scope.since, until):
            held = [hold.operation_id for hold in await self.store.holds()] if page else []
            tombstones = await self.store.tombstones(held) if held else {}
            needed = {it.audit_id for it in tombstones.values()}
            if due := [it for it in page if it.id not in needed]:
                count = await self.store.delete_purge_entries(due) if self.actor else len(due)
                self.total += Tally(audit_entries=count)
            if reached <= until:
                await self._go_on(scope, reached - page[0].at)

    async def _go_on(self, scope: PurgeScope, span: int) -> None:
        """Come between two pages of a backlog, which must not keep the keys waiting."""
        await self._some_keys()
        # Each distinct period is one more walk through the same operations, and so are tombstones.
        walks = {(part is Part.TOMBSTONE, cutoff) for part, cutoff in scope.cutoffs.items()}
        await self._rest(span / len(walks))

    async def _some_keys(self) -> int:
        if self.actor is None:
            return 0
        swept = await self.store.purge_keys(BATCH, self.actor)
        self.total += swept.tally
        return swept.taken

    async def _take(
        self, endings: list[EndedOperation], mask: int, cutoffs: Cutoffs, *, revisit: bool = False
    ) -> list[EndedOperation]:
        """Return those that have a due part left, which waits for an observer."""
        behind = await unread_by_observers(
            self.store, self.observers, [it.id for it in endings], self.now
        )
        unread = {each for backlog in behind if backlog.live for each in backlog.ids}
        late = {part: cutoff - self.longest_wait for part, cutoff in cutoffs.items()}
        read, overdue, waiting = [], [], []
        for it in endings:
            if it.id not in unread:
                read.append(it)
                continue
            if parts := due_parts(mask, it.ended_at, late):
                overdue.append(it)
            if parts != due_parts(mask, it.ended_at, cutoffs):
                waiting.append(it)
        for some, due in ((read, cutoffs), (overdue, late)):
            linked = [it for it in some if it.options and is_linked(it.options)]
            if linked and not revisit:
                await self._revisit(linked, mask, due)
            await self._purge_free(linked, mask, due, behind, revisit)
            plain = [it for it in some if not is_linked(it.options)] if linked else some
            await self._purge(plain, mask, due, behind)
        if not revisit and self.actor is not None:
            self._going.clear()
        # One that has just moved to a later mask is counted there.
        self.total += Tally(unread=len(set(waiting).difference(overdue if self.actor else ())))
        return waiting

    async def _revisit(self, endings: list[EndedOperation], mask: int, cutoffs: Cutoffs) -> None:
        """Take what workflows may have kept, lowest first, while their journals still name it."""
        ids = [it.id for it in endings if Options.load(it.options).workflow]
        level = await read_all(self.store, [] if mask & Part.JOURNAL else ids)
        self._note_going(level, cutoffs)
        found: list[
            dict[tuple[int, int], list[EndedOperation]]
        ] = []  # by the scope's number, and mask
        while level := [it for it in level if self._may_have_kept(it)]:
            lower = [each for it in level for each in await below(self.store, it) if each.ended_at]
            found.append(defaultdict(list))
            level = [it for it in lower if it.state is not State.COMPLETED]
            for number, scope in enumerate(self.scopes):
                due = [it for it in lower if scope.due(it)]
                self._note_going(due, scope.cutoffs)
                level += (it for it in due if it.state is State.COMPLETED)
                for it in due:
                    ending = EndedOperation(it.id, it.ended_at or 0, it.type, it.options)
                    found[-1][number, it.purged].append(ending)
        for (number, at), some in (each for groups in reversed(found) for each in groups.items()):
            for start in range(0, len(some), BATCH):
                if start:
                    await self._rest(0)
                batch = some[start : start + BATCH]
                await self._take(batch, at, self.scopes[number].cutoffs, revisit=True)

    def _note_going(self, due: list[Stored], cutoffs: Cutoffs) -> None:
        fatal = NEEDED_TO_REPLAY | Part.DEAD_LETTER
        stopped = (it for it in due if it.state is not State.COMPLETED)
        self._going.update(
            it.id for it in stopped if due_parts(it.purged, it.ended_at or 0, cutoffs) & fatal
        )

    def _may_have_kept(self, it: Stored) -> bool:
        """Most workflows complete before any period of a step can have passed."""
        options = Options.load(it.options)
        if not options.workflow or it.state is not State.COMPLETED or options.replays:
            return options.workflow
        took = (it.ended_at or 0) - it.created_at
        return any(took >= self.now - at for scope in self.scopes for at in scope.cutoffs.values())

    async def _purge_free(
        self,
        linked: list[EndedOperation],
        mask: int,
        cutoffs: Cutoffs,
        behind: list[Unread],
        revisit: bool,
    ) -> None:
        """Purge the steps and workflows that nothing keeps, and look again if a hold comes first."""
        linked = [it for it in linked if it.id not in self._counted]
        while linked:
            keepers = await Keepers.of(
                self.store, [it.id for it in linked], self._going.__contains__
            )
            if not revisit:
                self.covered += sum(
                    it.id in keepers.kept and keepers.kept[it.id].held for it in linked
                )
            linked = [it for it in linked if it.id not in keepers.kept]
            if self.actor is None:
                held = await self.store.holds([it.id for it in linked]) if revisit else []
                self._counted.update(hold.operation_id for hold in held)
                linked = [it for it in linked if it.id not in self._counted]
                self._counted.update(it.id for it in linked)
            above = keepers.above(it.id for it in linked)
            if await self._purge(linked, mask, cutoffs, behind, above):
                return

    async def _purge(
        self,
        endings: list[EndedOperation],
        mask: int,
        cutoffs: Cutoffs,
        behind: list[Unread],
        above: Sequence[str] = (),
    ) -> bool:
        """Returns `False` if it was barred."""
        times = Counter(it.ended_at for it in endings)  # what settled together ended together
        due = {ended_at: due_parts(mask, ended_at, cutoffs) for ended_at in times}
        if self.actor is None:
            counts: Counter[Part] = Counter()
            for ended_at, parts in due.items():
                counts[parts] += times[ended_at]
            self.total = sum((tally(parts, count) for parts, count in counts.items()), self.total)
            return True
        for backlog in behind:
            await overtake(self.store, backlog, [it.id for it in endings], self.actor)
        if whole := [ended_at for ended_at, parts in due.items() if mask | parts == EVERYTHING]:
            await note_purged(self.store, max(whole))
        for at in range(0, len(endings), BATCH):
            if at:
                await self._rest(0)
            ids = [it.id for it in endings[at : at + BATCH]]
            swept = await self.store.purge(ids, cutoffs, self.actor, above)
            self.total += swept.tally
            if swept.barred:
                return False
        return True

    async def _rest(self, span: float) -> None:
        self.busy = True
        if self.actor is not None:
            await self._pace.rest(span / SECOND)


async def _pages(
    read: Callable[[int, int, int], Awaitable[list[_Dated]]], since: int, until: int
) -> AsyncIterator[tuple[list[_Dated], int]]:
    """Yield pages, each with the time that the next starts at.

    A page never parts those of the same time, since that time alone says where to go on.
    """
    limit = BATCH + 1
    while since <= until:
        page = await read(since, until, limit)
        if len(page) < limit:
            yield page, until + 1
            return
        since = page[-1][1]
        if whole := [it for it in page if it[1] < since]:
            yield whole, since
        else:
            limit *= 2


_ACTOR = "retention"
_BUSY_SECONDS, _IDLE_SECONDS = 1, 60
_SHORTEST_IDLE = 5
_KEY_BATCHES = 100  # so that keys which keep expiring cannot keep the operations waiting


class Purger:
    """Every worker runs it, also without periods: other apps must know what this one keeps."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def __call__(self, session: Session) -> float:
        runtime, store = self._runtime, session.store
        policy = Policy.of(runtime, runtime.retention, now := await store.now())
        scopes = await read_scopes(store, policy, publish=True)
        if scopes:
            await date_observers(store, now)
        sweep = Sweep(store, now, _ACTOR, declared(runtime), scopes=scopes)
        for scope in scopes:
            await sweep.operations(scope, await Bookmark.load(store, scope, now))
        await sweep.keys(_KEY_BATCHES)
        if sweep.busy:
            return _BUSY_SECONDS
        periods = (max(period / SECOND, _SHORTEST_IDLE) for period in policy.periods.values())
        return min([_IDLE_SECONDS, *periods])
