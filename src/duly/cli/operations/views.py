"""Operations as people read them."""

import json
from collections.abc import Iterator, Sequence
from datetime import timedelta

from duly.cli.core.colour import Styled, aligned, show_styled, styled
from duly.cli.core.options import spell
from duly.cli.core.terminal import printable
from duly.engine.commands.status import Inspection, Summary
from duly.model.endings import describe_end
from duly.model.journal import Record
from duly.model.states import Event, State
from duly.model.timeline import Awaited, Timeline, TimelinePart

_LONGEST_DATA = 2000
_LONGEST_NOTE = 200
_BAR = 24
_COLOURS: dict[str, str] = {
    State.RUNNING: "cyan",
    State.RETRY_SCHEDULED: "yellow",
    State.WAITING: "blue",
    State.COMPLETED: "green",
    "received": "green",
    "elapsed": "green",
    "timed_out": "yellow",
    State.REJECTED: "magenta",
    State.FAILED: "red",
    State.DEAD_LETTERED: "red",
    Event.ATTEMPT_FAILED: "yellow",
    Event.ATTEMPT_LOST: "yellow",
    Event.ATTEMPT_STOPPING: "yellow",
    Event.COMPLETED: "green",
    Event.REJECTED: "magenta",
    Event.FAILED: "red",
    Event.DEAD_LETTERED: "red",
}


def show_list(page: Sequence[Summary]) -> None:
    """Print one line for each operation. No ID is ever cut or folded, whatever the width."""
    header = ("ID", "TYPE", "STATE", "ATTEMPTS", "CREATED", "DUE", "ERROR")
    rows = [
        (
            styled(summary.id),
            styled(summary.type),
            _standing(summary),
            styled(summary.attempts),
            styled(spell(summary.created_at)),
            styled(spell(summary.due_at) if summary.due_at else "-"),
            styled(summary.error.code if summary.error else "-"),
        )
        for summary in page
    ]
    show_styled(aligned([[styled(title, "bold") for title in header], *rows]))


def show_inspection(it: Inspection) -> None:
    """Print an operation's facts, a workflow's timeline, and the journal with each error and traceback."""
    facts = {
        "id": it.id,
        "type": it.type,
        "state": _standing(it),
        "replayed as": it.replay_id,
        "runs": "inline" if it.inline else f"deferred, queue {it.queue}, priority {it.priority}",
        "caller": it.caller.id + (f" of {it.caller.tenant}" if it.caller.tenant else ""),
        "tags": ", ".join(f"{name}={text}" for name, text in it.tags.items()) or None,
        "correlation": it.correlation_id if it.causation_id else None,
        "step of" if it.step_of else "causation": it.causation_id,
        "attempts": it.attempts,
        "progress": it.progress,
        "due": spell(it.due_at) if it.due_at and it.state is not State.WAITING else None,
        "held by": "; ".join(each.message for each in it.held_by) or None,
        "waits for": it.timeline and it.timeline.waits_for and _awaited(it.timeline.waits_for),
        "value": _data(it.value),
        "outcome": _data(it.outcome),
        "error": it.error and _joined(it.error.code, it.error.message),
        "purged": ", ".join(it.purged) or None,
    }
    rows = [
        (styled(name, "bold"), fact if isinstance(fact, Styled) else styled(fact))
        for name, fact in facts.items()
        if fact is not None
    ]
    sections = [aligned(rows), list(_journal(it.journal))]
    if it.timeline:
        sections[1:1] = filter(None, [_steps(it.timeline), _signals(it.timeline)])
    show_styled([line for section in sections for line in (Styled(), *section)][1:])


def _standing(it: Summary) -> Styled:
    mark = " (replayed)" if it.replay_id else " (dismissed)" if it.dismissed else ""
    return Styled(_coloured(it.state) + mark)


def _awaited(it: Awaited) -> str:
    things = [f"{it.steps:,} step{'s' * (it.steps > 1)}"] if it.steps else []
    things += [f"the signal {' or '.join(it.signals)}"] if it.signals else []
    if it.until is None:
        return " and ".join(things) or "a worker to resume it"
    return f"{' and '.join(things) or 'its sleep'}, until {spell(it.until)}"


def _steps(timeline: Timeline) -> list[Styled]:
    """Of a row that sums up many, only those that went wrong are named."""
    rows = []
    for row in timeline.rows:
        if not row.states:
            rows.append(_part(timeline, row, _called(row), _note(row)))
            continue
        counts = ", ".join(f"{count:,} {state}" for state, count in row.states.items())
        rows.append(_part(timeline, row, f"{_called(row)} x {sum(row.states.values()):,}", counts))
        rows += (_part(timeline, it, f"  {_called(it)}", _note(it)) for it in row.parts if it.error)
    return aligned(rows)


def _part(timeline: Timeline, part: TimelinePart, label: str, note: str) -> tuple[Styled, ...]:
    start, end = (round(_BAR * at) for at in timeline.bar(part))
    start = min(start, _BAR - 1)
    mark = "-" if part.kind in ("sleep", "receive") else "="
    bar = styled(
        (" " * start + mark * max(end - start, 1)).ljust(_BAR), _COLOURS.get(part.state, "")
    )
    seconds = timeline.seconds(part)
    took = f"{seconds:.3f}s" if seconds < 60 else timedelta(seconds=round(seconds))
    return (
        styled(label),
        _coloured(part.state),
        Styled(f"|{bar}|"),
        styled(took),
        styled(note),
    )


def _called(part: TimelinePart) -> str:
    return f"{part.kind} {part.name}".rstrip()


def _note(part: TimelinePart) -> str:
    notes = [
        part.id,
        part.kept and "kept",
        part.attempts > 1 and f"{part.attempts} attempts",
        part.until and not part.ended_at and f"until {spell(part.until)}",
        part.error and _joined(part.error.code, part.error.message)[:_LONGEST_NOTE],
    ]
    return ", ".join(note for note in notes if isinstance(note, str))


def _signals(timeline: Timeline) -> list[Styled]:
    rows = [
        (
            styled(f"signal {it.name}"),
            _coloured("received" if it.received else "not received"),
            styled(spell(it.sent_at), "dim"),
            styled(f"from {it.sender}"),
            styled(_data(it.value, _LONGEST_NOTE) or ""),
        )
        for it in timeline.signals
    ]
    earlier = timeline.signal_count - len(rows)
    return [*([styled(f"({earlier:,} earlier signals)", "dim")] if earlier else []), *aligned(rows)]


def _journal(journal: Sequence[Record]) -> Iterator[Styled]:
    rows = [
        (styled(spell(r.at, "milliseconds"), "dim"), _coloured(r.event), styled(_details(r)))
        for r in journal
    ]
    for record, line in zip(journal, aligned(rows), strict=True):
        yield line
        for text in printable(record.data.get("traceback", "")).splitlines():
            yield styled(f"    | {text}", "dim")


def _details(record: Record) -> str:
    parts = [] if record.attempt is None else [f"attempt {record.attempt}"]
    for name, fact in record.data.items():
        if name == "error":
            parts.append(_joined(fact["code"], fact.get("message", "")))
        elif name == "handler":
            parts.append(describe_end(fact))
        elif name != "traceback":
            parts.append(f"{name.replace('_', ' ')} {fact}")
    return ", ".join(parts)


def _joined(code: str, message: str) -> str:
    return f"{code}: {message}" if message else code


def _data(data: object, longest: int = _LONGEST_DATA) -> str | None:
    text = json.dumps(data, ensure_ascii=False)
    if len(text) > longest:
        return f"{text[:longest]}... ({len(text):,} characters; --json shows all)"
    return None if data is None else text


def _coloured(name: str) -> Styled:
    return styled(name, _COLOURS.get(name, ""))
