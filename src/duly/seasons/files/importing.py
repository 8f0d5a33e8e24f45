"""Importing a file of events: check all of it, then store it in batches."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from datetime import datetime
from functools import partial
from operator import itemgetter
from typing import TypeVar

from duly.engine.support.garbage import in_bulk
from duly.model.errors import InvalidValue, Misuse, Violation
from duly.model.time import to_datetime
from duly.seasons.context import Opened, SeasonsContext, Who
from duly.seasons.events import SQL, imports, tally
from duly.seasons.events.event import EventRow
from duly.seasons.events.ingest import store_rows
from duly.seasons.events.storing import Receipt, misfit
from duly.seasons.files.cells import DateOrder, Epoch
from duly.seasons.files.doubles import Sample, refuse_doubles
from duly.seasons.files.names import spelt_twice
from duly.seasons.files.options import FileOptions
from duly.seasons.files.reading import EventFile, RowsRead
from duly.seasons.files.rehearsal import Rehearsal
from duly.seasons.files.report import (
    MAX_LISTED,
    ImportReport,
    Preview,
    ReadRow,
    RowProblem,
    add_receipt,
)
from duly.seasons.files.spool import Spool
from duly.seasons.files.tables import BadRow, unreadable
from duly.seasons.ranking import live_scores
from duly.store.sql.script import Script

T = TypeVar("T")

_SHOWN = 5  # rows of a preview


class _FirstPass:
    """What the checking pass learns. It judges rows only until one would count."""

    def __init__(self, opened: Opened) -> None:
        self.opened = opened
        self.rows = self.bad = 0
        self.listed: list[BadRow] = []
        self.first: list[EventRow] = []
        self.sample = Sample()
        self.shared: tuple[EventRow, EventRow] | None = None  # two accounts' rows with one ID
        self.fates: Counter[str] = Counter()

    def add(self, batch: RowsRead) -> None:
        self.rows += len(batch.rows) + len(batch.bad)
        self.bad += len(batch.bad)
        self.listed += batch.bad[: MAX_LISTED - len(self.listed)]
        self.first += batch.rows[: _SHOWN - len(self.first)]
        self.sample.add(batch.rows)
        self.shared = self.shared or _sharing_an_id(batch.rows)
        window, now = tally.Window.of(self.opened.rules), self.opened.season.now
        for row in () if self.fates["counted"] else batch.rows:
            fate = tally.verdict(window, row.occurred_at, row.received_at or now, None)
            self.fates["late" if fate == "held" else fate] += 1

    @property
    def futile(self) -> bool:
        """Whether the file is better left out: a stored event keeps its times, so no flag could mend it."""
        if self.fates["counted"] or not self.first:
            return False
        if self.fates["late"]:
            return self.first[0].received_at is None and not self.opened.season.cutoff
        return not self.opened.rules.shards  # a shard's positions are needed, wherever they fall

    def refuse_faults(self, unit: str) -> None:
        if self.bad:
            found = [
                Violation(f"{unit} {line}", "bad_row", message) for line, message in self.listed
            ]
            total = f"{self.bad:,} of {self.rows:,} rows cannot be read, so nothing was imported"
            remedy = "mend the file, or give --skip-bad to import the rest"
            raise InvalidValue(
                "the file", [*found, Violation("", "bad_rows", f"{total}; {remedy}")]
            )
        if self.shared:
            one, other = self.shared
            raise unreadable(
                f"the ID {one.event_id!r} is on rows of {one.account!r} and {other.account!r}, and only "
                "the first would count; if it names a match, join it with the player's column, as in "
                "--column event_id=match+player, or give --skip-bad to import the first of each"
            )

    def shown(self) -> list[ReadRow]:
        rows = [row._asdict() for row in self.first]
        for row in rows:
            row |= {
                it: to_datetime(row[it])
                for it in ("occurred_at", "received_at")
                if row[it] is not None
            }
        return list(map(ReadRow.model_validate, rows))


def _sharing_an_id(rows: list[EventRow]) -> tuple[EventRow, EventRow] | None:
    firsts: dict[str, EventRow] = {}
    for row in rows if len(set(map(itemgetter(0), rows))) < len(rows) else ():
        if (first := firsts.setdefault(row.event_id, row)).account != row.account:
            return first, row
    return None


class _Repeats:
    """Rows that had been imported before, where only their values say so."""

    def __init__(self, opened: Opened, file: EventFile) -> None:
        self.opened, self.file = opened, file
        self.named: list[str] = []

    async def add(self, rows: list[EventRow], receipt: Receipt) -> None:
        repeated = receipt.duplicate and self.file.timeless
        if len(self.named) <= MAX_LISTED and (repeated or (receipt.refused and self.file.made_ids)):
            season, times = self.opened.season, {row.event_id: row.occurred_at for row in rows}
            found = await self.opened.store.select(SQL["by id"], season.id, list(times))
            self.named += sorted(
                f"{account!r} with {score:,}"
                for number, event_id, account, score, at, *_ in found
                if number <= season.last_number and (self.file.timeless or at != times[event_id])
            )

    def advice(self) -> str | None:
        if not self.named:
            return None
        more = ["and more"] if len(self.named) > MAX_LISTED else []
        return (
            "Rows without an ID are known by their values, so these were taken for rows of an "
            f"earlier import, whose times stand: {'; '.join(self.named[:MAX_LISTED] + more)}. "
            "If they are new scores, import those rows alone, with an event_id column."
        )


async def import_file(
    context: SeasonsContext,
    season: str,
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    where: str | Sequence[str] = (),
    table: str | None = None,
    occurred_at: datetime | str | None = None,
    received_at: datetime | str | None = None,
    zone: str | None = None,
    dates: DateOrder | None = None,
    epoch: Epoch | None = None,
    encoding: str | None = None,
    literal: str | Sequence[str] = (),
    skip_bad: bool = False,
    insist: bool = False,
    dry_run: bool = False,
    progress: Callable[[str, float], object] | None = None,
    caller: Who = None,
) -> ImportReport:
    """Import CSV, JSON, JSON Lines or .xlsx, gzipped or not. It is safe to interrupt, and to run again.

    `columns` maps a field to the file's name for it, `where` keeps rows such as `"mode=ranked"`, and
    `table` names a sheet or a JSON list. `occurred_at` and `received_at` give all rows one time;
    `received_at="occurred"` gives each its own. `zone` is that of times which have none, `dates` says
    how to read 03/04/2026, and `epoch` is the unit of times that are numbers. `literal` lists accounts
    that really are called `Total` or `NULL`.

    A bad row raises `InvalidValue` before anything is stored, unless `skip_bad`. A file that seems to
    have been imported in another way raises `SeasonRefused`, unless `insist`. A `dry_run` stores
    nothing, and gives a `preview`. `progress` is called with a stage and its fraction.
    """
    opened = await context.open(season, caller, "operator")
    opened.require("validate")
    options = FileOptions(
        columns=columns,
        where=[where] if isinstance(where, str) else where,
        table=table,
        occurred_at=occurred_at,
        received_at=received_at,
        zone=zone,
        dates=dates,
        epoch=epoch,
        encoding=encoding,
        literal=[literal] if isinstance(literal, str) else literal,
    )
    with in_bulk(), closing(Spool()) as spool:
        run = _Run(opened, EventFile(path, options), spool, progress or (lambda stage, part: None))
        await run.check(skip_bad=skip_bad, insist=insist)
        await (run.rehearse() if dry_run else run.store())
    return run.advised()


class _Run:
    """One import, from its first pass over the file to its report."""

    def __init__(
        self, opened: Opened, file: EventFile, spool: Spool, show: Callable[[str, float], object]
    ) -> None:
        self.opened, self.file, self.spool, self.show = opened, file, spool, show
        self.first_pass, self.repeats = _FirstPass(opened), _Repeats(opened, file)
        self.report = ImportReport()

    async def check(self, *, skip_bad: bool, insist: bool) -> None:
        file, first_pass, report = self.file, self.first_pass, self.report
        checked = _read_ahead(
            _spooled(file.batches(partial(misfit, self.opened.rules)), self.spool)
        )
        async with aclosing(checked):
            async for batch in checked:
                first_pass.add(batch)
                self.show("checking", batch.fraction_read)
        if not skip_bad:
            first_pass.refuse_faults(file.unit)
        report.problems = [RowProblem(line=line, message=text) for line, text in first_pass.listed]
        report.refused, report.filtered, report.unit = (
            first_pass.bad,
            file.filter.left_out,
            file.unit,
        )
        report.stored = not first_pass.futile and bool(first_pass.rows or not report.filtered)
        if not report.stored:
            report.late, report.outside = first_pass.fates["late"], first_pass.fates["outside"]
        elif not insist:
            await refuse_doubles(await self.opened.again(), file, first_pass.sample, self.spool)

    async def rehearse(self) -> None:
        rehearsal = await Rehearsal.begin(self.opened)
        if self.report.stored:
            await self._each_batch(rehearsal.store, "trying")
        self.report.preview = Preview(rows=self.first_pass.shown(), standings=rehearsal.top())

    async def store(self) -> None:
        opened, file = self.opened, self.file
        if not self.report.stored or not self.first_pass.first:
            return
        beginning = imports.beginning(
            opened, file.path, file.digest, file.options.given(), file.made_ids
        )
        self.report.number = number = await opened.store.transact(beginning)
        await self._each_batch(partial(store_rows, opened, import_number=number), "storing")
        await opened.store.transact(self._finishing(number))
        self.show("ranking", 1)
        await live_scores.catch_up(opened)

    def advised(self) -> ImportReport:
        report = self.report
        report.rows = sum(report.counts().values())
        advice = [
            None if report.counted else _advice(report, self.first_pass, self.file),
            self.repeats.advice(),
            spelt_twice(row.account for row in self.first_pass.sample.rows),
        ]
        if self.file.times_replaced:
            advice.append("--occurred-at took the place of the times in the file.")
        report.advice = " ".join(filter(None, advice)) or None
        return report

    async def _each_batch(
        self, store: Callable[[list[EventRow]], Awaitable[Receipt]], stage: str
    ) -> None:
        done, count = 0, self.first_pass.rows - self.first_pass.bad
        async with aclosing(_read_ahead(self.spool.batches())) as reading:
            async for rows in reading:
                receipt = await store(rows)
                add_receipt(self.report, receipt)
                await self.repeats.add(rows, receipt)
                done += len(rows)
                self.show(stage, done / count)

    def _finishing(self, number: int) -> Script[None]:
        report, counts, options = self.report, self.report.counts(), self.file.options.given()
        first = yield from imports.finishing(self.opened, number, counts)
        if first or report.counted + report.late + report.held + report.outside:
            given = {"digest": self.file.digest, "received_at": options.get("received_at")}
            yield from self.opened.auditing("import", number=number, **given, **counts)


def _spooled(
    batches: Generator[RowsRead, None, None], spool: Spool
) -> Generator[RowsRead, None, None]:
    with closing(batches):
        for batch in batches:
            try:
                spool.add(batch.rows)
            except OSError as error:
                remedy = "free some space, or point TMPDIR at a larger disk"
                raise Misuse(
                    f"cannot keep the rows in a temporary file: {error}; {remedy}"
                ) from None
            yield batch


async def _read_ahead(batches: Generator[T, None, None]) -> AsyncGenerator[T, None]:
    """Read off the event loop, and the next batch while this one is being stored."""
    thread = ThreadPoolExecutor(1, "duly-import")
    try:
        ahead = thread.submit(lambda: next(batches, None))
        while batch := await asyncio.wrap_future(ahead):
            ahead = thread.submit(lambda: next(batches, None))
            yield batch
    finally:
        thread.submit(batches.close)
        thread.shutdown(wait=False)


def _advice(report: ImportReport, first_pass: _FirstPass, file: EventFile) -> str:
    """Say why no event counted, and what would help."""
    rules, causes = first_pass.opened.rules, []
    spell = "{:%Y-%m-%dT%H:%M:%SZ}".format
    if not report.rows and report.filtered:
        causes.append(f"--where keeps no row: {file.filter.examples()}.")
    elif not report.rows:
        causes.append("The file has no rows.")
    if report.duplicate:
        causes.append(f"{report.duplicate:,} had been imported already.")
    if report.conflicting and file.made_ids and not rules.shards:
        causes.append(
            f"{report.conflicting:,} had been imported already, with other times; "
            "to change those, withdraw that import first."
        )
    elif report.conflicting:
        causes.append(
            f"{report.conflicting:,} reuse the ID or position of another event; "
            "if the IDs are in another column, give --column event_id=NAME."
        )
    if report.late and not report.stored:
        causes.append(
            f"The season closed at {spell(rules.closes_at)} and its grace is over, so events received "
            "now are late. If they reached you in time, give --received-at occurred; "
            "to record them as late, give --received-at TIME."
        )
    elif report.late:
        causes.append(f"{report.late:,} were received after the grace or the seal.")
    if report.held or (report.late and report.stored and rules.late == "hold"):
        causes.append(
            "See `duly season held` for those that are held, and `admit` those that should count."
        )
    if report.outside and first_pass.first:
        causes.append(
            f"The season runs from {spell(rules.opens_at)} until {spell(rules.closes_at)}, and the first "
            f"row occurred at {spell(to_datetime(first_pass.first[0].occurred_at))}. Check --zone, --dates, "
            "--epoch and --column occurred_at=NAME, or give all rows one time with --occurred-at TIME."
        )
    if report.refused:
        causes.append(f"{report.refused:,} were refused, for the reasons given.")
    opening = "No event counted." if report.stored else "No event would count, so none was stored."
    return " ".join([opening, *causes])
