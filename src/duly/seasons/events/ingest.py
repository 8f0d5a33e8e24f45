"""Takes events in: checks each by itself, asks the studio's hook, and has the batch stored."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from pydantic import ValidationError

from duly.model.errors import InvalidValue, ValueTooLarge, Violation
from duly.seasons.arguments import MAX_REASON
from duly.seasons.context import Opened, SeasonsContext, Validate, Who
from duly.seasons.events.event import EventRow, ScoreEvent, check_name
from duly.seasons.events.storing import Problem, Receipt, storing
from duly.seasons.ranking import live_scores

log = logging.getLogger("duly.seasons")

VALIDATE_RAISED = "validate raised"  # begins the note of an event that the hook could not judge
MAX_EVENTS = 10_000
MAX_EVIDENCE = 16 * 1024 * 1024  # of one batch
MAX_ROWS = 25_000  # of one transaction of an import


async def submit(
    context: SeasonsContext,
    season: str,
    events: Iterable[ScoreEvent | Mapping[str, Any]],
    *,
    caller: Who = None,
) -> Receipt:
    """Store up to 10,000 events in one transaction. It is safe to send any of them again.

    An event that is not valid, or contradicts an earlier one, is named in the receipt's
    `problems`, and the rest are stored. Needs the role `scorer`.
    """
    opened = await context.open(season, caller, "scorer")
    rows, indexes, problems = _checked(events)
    receipt = await store_rows(opened, rows)
    for problem in receipt.problems:
        problem.index = indexes[problem.index]
    receipt.problems = sorted(receipt.problems + problems, key=lambda problem: problem.index)
    receipt.refused = len(receipt.problems)
    await live_scores.keep_up(opened)
    return receipt


async def store_rows(
    opened: Opened, rows: Sequence[EventRow], import_number: int | None = None
) -> Receipt:
    """Store checked rows in one transaction. The live scores are left to the caller."""
    return await opened.store.transact(
        storing(opened, rows, await objections(opened, rows), import_number)
    )


async def objections(opened: Opened, rows: Sequence[EventRow]) -> dict[int, str]:
    """What the `validate` hook has against any of the rows, by index."""
    validate = opened.context.validate
    return await _objections(validate, rows) if validate else {}


def _checked(events: Iterable[Any]) -> tuple[list[EventRow], list[int], list[Problem]]:
    """Return the valid events, the index of each, and what is wrong with the others."""
    if isinstance(events, ScoreEvent | Mapping | str | bytes) or not isinstance(events, Iterable):
        raise InvalidValue("the batch", [Violation("events", "list_type", "must be a list")])
    batch = list(islice(events, MAX_EVENTS + 1))
    if len(batch) > MAX_EVENTS:
        raise _too_large(f"{MAX_EVENTS:,} events")
    rows, indexes, problems = [], [], []
    for index, given in enumerate(batch):
        try:
            rows.append(ScoreEvent.model_validate(given).row())
            indexes.append(index)
        except ValidationError as error:
            problems.append(_problem(index, given, error))
    if sum(len(row.evidence or "") for row in rows) > MAX_EVIDENCE:
        raise _too_large("16 MiB of evidence")
    return rows, indexes, problems


def _too_large(limit: str) -> ValueTooLarge:
    message = f"is over the limit of {limit}; send it in parts"
    return ValueTooLarge("the batch", [Violation("events", "too_large", message)])


def _problem(index: int, given: Any, error: ValidationError) -> Problem:
    try:
        event_id = check_name(given["event_id"]) if type(given["event_id"]) is str else None
    except (LookupError, TypeError, ValueError):
        event_id = None
    found = error.errors(include_input=False)[:5]
    message = "; ".join(f"{e['loc'][0]!s:.60}: {e['msg']}" if e["loc"] else e["msg"] for e in found)
    return Problem(index=index, event_id=event_id, code="invalid", message=_printable(message))


async def _objections(validate: Validate, rows: Sequence[EventRow]) -> dict[int, str]:
    """Ask the hook about each event. One that it cannot judge is held too, so that none is lost."""

    def ask(row: EventRow) -> object:
        try:
            return validate(ScoreEvent.from_row(row))
        except Exception as error:
            return error

    objections, failure = {}, None
    for index, answer in enumerate(await asyncio.to_thread(lambda: list(map(ask, rows)))):
        judged = await _awaited(answer) if inspect.isawaitable(answer) else answer
        if isinstance(judged, Exception):
            # Its message may quote the evidence.
            objections[index] = failure = f"{VALIDATE_RAISED} {type(judged).__name__}"
        elif isinstance(judged, str) and judged:
            objections[index] = _printable(judged)
        elif judged is not None and not judged:
            objections[index] = "validate refused it"
    if failure:
        log.warning("%s, so events are held; see `duly season held`", failure)
    return objections


async def _awaited(answer: Awaitable[object]) -> object:
    try:
        return await answer
    except Exception as error:
        return error


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text[:MAX_REASON])
