"""Stores a batch of events under the season's lock: stamps them, holds some, and finds repeats."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import from_json

from duly.seasons.context import Opened, Season, SeasonRefused, locking, reading_rules
from duly.seasons.events import SQL, shards
from duly.seasons.events.event import EventRow
from duly.seasons.events.tally import Window, verdict
from duly.seasons.rules import Rules
from duly.store.sql.script import Rows, Script, Statement

# Totals are stored in 64 bits. None can overflow while all scores together fit, whatever is voided.
MAX_VOLUME = 9 * 10**18
_COLUMNS = (
    "number:bigint event_id:text account:text score:bigint occurred_at:bigint shard:text "
    "position:bigint evidence:text received_at:bigint hold:text note:text season:int "
    "import_number:int"
)


class Problem(BaseModel):
    """Why the event at `index` of a batch, counted from 0, was refused and not stored."""

    index: int
    event_id: str | None
    code: Literal["invalid", "id_conflict", "position_conflict"]
    message: str


class Receipt(BaseModel):
    """What became of a batch. Each event is in one count, and each refused one in `problems`.

    `late` ones are discarded; under `late = "hold"` they are among the `held`.
    """

    counted: int = 0
    duplicate: int = 0
    late: int = 0
    outside: int = 0
    held: int = 0
    refused: int = 0
    problems: list[Problem] = []


def misfit(rules: Rules, row: EventRow) -> str | None:
    """Say why an event has no place among the season's shards, if so."""
    if not rules.shards:
        return None
    if row.shard is None:
        return "shard and position are missing, and the season has shards"
    if row.shard not in rules.shards:
        return f"shard {shards.unknown_shard(rules)}"
    if row.position is None:  # only in a file, since an `ScoreEvent` has both or neither
        return "position is missing; fill it in, or name its column with --column position=NAME"
    return None


def storing(
    opened: Opened,
    rows: Sequence[EventRow],
    objections: Mapping[int, str],
    import_number: int | None = None,
) -> Script[Receipt]:
    """Store what is new. `objections` are those of the `validate` hook, by index."""
    season = yield from locking(opened.season)
    opened.require("validate", season)
    same = season.rule_version == opened.season.rule_version
    rules = opened.rules if same else (yield from reading_rules(season))
    problems = [
        Problem(index=index, event_id=row.event_id, code="invalid", message=message)
        for index, row in enumerate(rows if rules.shards else ())
        if (message := misfit(rules, row))
    ]
    holds = dict.fromkeys(objections, "invalid")
    if rules.shards:
        holds |= dict.fromkeys((yield from _backdated(season, rows)), "backdated")
    records = _records(season, rows, holds, objections, import_number)
    if problems:
        unfit = {problem.index for problem in problems}
        records = [record for index, record in enumerate(records) if index not in unfit]

    # Most batches hold no repeat, so they are looked for only if the unique indexes turn one away.
    table, tail = "duly.season_events", "ON CONFLICT DO NOTHING"
    yield from opened.store.inserting(table, _COLUMNS, records, tail)
    [(stored,)] = yield Statement(SQL["how many"], (season.id, season.last_number))
    window = Window.of(rules)
    if stored < len(records):
        records, conflicts = yield from _sifting(opened, season, window, records, import_number)
        problems += conflicts
    if records:
        yield from _counting_on(season, rules, records)
    if import_number and not (
        yield Statement(SQL["count imported"], (season.id, import_number, len(records)))
    ):
        raise SeasonRefused(
            f"import {import_number} was withdrawn while it ran; see `duly season imports`"
        )
    fates: Mapping[str, Any] = Counter([verdict(window, r[4], r[8], r[9]) for r in records])
    return Receipt(
        **fates,
        duplicate=len(rows) - len(records) - len(problems),
        refused=len(problems),
        problems=sorted(problems, key=lambda problem: problem.index),
    )


def _records(
    season: Season,
    rows: Sequence[EventRow],
    holds: Mapping[int, str],
    notes: Mapping[int, str],
    import_number: int | None,
) -> Rows:
    """Lay rows out as `_COLUMNS`. Each has a number by its index; that of a repeat stays unused."""
    first, now, tolerance, key = season.last_number + 1, season.now, shards.TOLERANCE, season.id
    # An import can claim any time of receipt, and new rules can move the close.
    sealed = "sealed" if season.cutoff else None
    records = []
    for index, row in enumerate(rows):
        event_id, account, score, at, received, shard, position, evidence = row
        if received is None:
            received = now
        ahead = at - tolerance > received or at - tolerance > now
        hold = "future" if ahead else holds.get(index, sealed)
        note = notes.get(index)
        number = first + index
        records.append(
            (number, event_id, account, score, at, shard, position, evidence, received, hold, note,
             key, import_number)
        )  # fmt: skip
    return records


def _backdated(season: Season, rows: Sequence[EventRow]) -> Script[list[int]]:
    """Find the events that occurred before a time for which their shard had vouched without them."""
    by_shard: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for index, row in enumerate(rows):
        if row.shard is not None and row.position is not None:
            by_shard[row.shard].append((row.position, index))
    found = []
    for shard, places in by_shard.items():
        marks = yield Statement(SQL["behind"], (season.id, shard, min(places)[0], max(places)[0]))
        positions = [mark[0] for mark in marks]
        for position, index in places if marks else ():
            before = bisect_left(positions, position)
            if before and rows[index].occurred_at < marks[before - 1][1]:
                found.append(index)
    return found


def _sifting(
    opened: Opened, season: Season, window: Window, records: Rows, import_number: int | None
) -> Script[tuple[Rows, list[Problem]]]:
    """Return the records that were stored, and what is wrong with those that are no duplicates."""
    found = yield Statement(SQL["by id"], (season.id, [record[1] for record in records]))
    stored = {row[1]: row for row in found}
    new, problems, repeated, displacing = [], [], set(), set()
    for record in records:
        event_id, index = record[1], record[0] - season.last_number - 1
        first = stored.get(event_id)
        if first is None or first[0] > record[0]:
            message = f"position {record[6]} of shard {record[5]!r} belongs to another event"
            problems.append(
                Problem(index=index, event_id=event_id, code="position_conflict", message=message)
            )
        elif first[0] == record[0]:
            new.append(record)
        elif not _same(first, record):
            message = (
                "this ID came before with other content, which stands; void it or use a new ID"
            )
            problems.append(
                Problem(index=index, event_id=event_id, code="id_conflict", message=message)
            )
            if first[8] and not import_number:
                displacing.add(first[8])
        elif first[8] not in (None, import_number):
            repeated.add(first[0])
            if not import_number and _fares_otherwise(window, first, record):
                displacing.add(first[8])
    for number in sorted(displacing):  # the seal then needs a second person
        yield Statement(SQL["note displacing"], (season.id, number))
    if repeated:
        yield from _noting_repeats(opened, sorted(repeated), import_number)
    return new, problems


def _noting_repeats(opened: Opened, numbers: list[int], import_number: int | None) -> Script[None]:
    """Keep that imported events were sent again, so that withdrawing their import leaves them."""
    season, columns = opened.season.id, "number:bigint season:int import_number:int"
    rows = [(number, season, import_number or 0) for number in numbers]
    yield from opened.store.inserting(
        "duly.season_repeats", columns, rows, "ON CONFLICT DO NOTHING"
    )
    if import_number:
        yield Statement(SQL["reach back"], (season, import_number, numbers[0] - 1))


def _same(stored: Sequence[Any], record: Sequence[Any]) -> bool:
    if stored[2:7] != record[2:7]:
        return False
    ours, theirs = stored[7], record[7]
    return bool(ours == theirs or (ours and theirs and from_json(ours) == from_json(theirs)))


def _fares_otherwise(window: Window, stored: Sequence[Any], record: Sequence[Any]) -> bool:
    """Whether the stored copy of an event counts where this one would not, or may not where it would."""
    received_at, hold = stored[9:11]
    if verdict(window, record[4], received_at, hold) != verdict(window, record[4], *record[8:10]):
        return True
    return record[9] is None and (hold is not None or received_at > record[8])


def _counting_on(season: Season, rules: Rules, records: Rows) -> Script[None]:
    volume = season.volume + sum(abs(record[3]) for record in records)
    if volume >= MAX_VOLUME and rules.score == "sum":
        raise SeasonRefused(
            "nothing of this batch was stored: the scores that a season sums must together stay "
            f"below {MAX_VOLUME:,}; score in a larger unit"
        )
    yield Statement(SQL["add events"], (season.id, records[-1][0], min(volume, MAX_VOLUME)))
