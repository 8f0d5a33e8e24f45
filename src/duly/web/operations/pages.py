"""The console's pages of operations, with cancelling, replaying and signalling."""

import json
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from pydantic import BaseModel

from duly import overview
from duly.engine.commands import failures, read
from duly.engine.commands.access import Access
from duly.engine.commands.cancel import cancel
from duly.engine.commands.replay import replay
from duly.engine.commands.reschedule import reschedule
from duly.engine.commands.search import Filter, search
from duly.engine.commands.signal import signal
from duly.engine.commands.status import Inspection, Summary, summarize
from duly.engine.runtime.catalog import catalog
from duly.engine.support.moves import parent_of
from duly.model.endings import describe_end
from duly.model.errors import NotFound, WrongState
from duly.model.journal import Record
from duly.model.states import Event, State
from duly.web.core.endpoint import Call
from duly.web.core.pages import ROWS, Action, ConsolePage, Done, Form, Input, Section, filled_query
from duly.web.operations import bulk_pages, failure_pages

_CHAIN = 50
_TIMELINE = 200
# What a cancellation does to a handler that has started, by where that runs.
_IF_STARTED = {
    "thread": "it may run on and finish its work, since a def handler cannot be stopped unless it "
    "is isolated. The timeline will show when it stopped, and how",
    "isolated": "it is interrupted, and its process is killed",
    "async": "it is interrupted at its next await",
    None: "it is told to stop, but a def handler may run on and finish its work unless it is isolated",
}


async def _list(call: Call) -> dict[str, Any]:
    return await _listed(call, filled_query(call))


async def _find(call: Call) -> dict[str, Any]:
    """Show the operation with an ID, or else list those with a tag, whose value may look like one."""
    text = filled_query(call).get("id", "")
    try:
        return await _show(call)
    except NotFound:
        if text and (listed := await _listed(call, {"tag": text}))["operations"]:
            return listed | {"as_asked": {"tag": text}}
        raise


async def _listed(call: Call, asked: dict[str, str]) -> dict[str, Any]:
    wanted = replace(bulk_pages.filter_in(asked), after=asked.get("after"), limit=ROWS)
    found, after = await overview.operations(call.app, call.caller, wanted)
    return {
        "operations": found,
        "after": after,
        "filters": {name: asked[name] for name in bulk_pages.FIELDS if name in asked},
        "states": list(State),
        "types": sorted(call.app.operations if call.caller.tenant else await catalog(call.runtime)),
    }


async def _show(call: Call) -> dict[str, Any]:
    asked = call.parameters.get("id") or filled_query(call).get("id", "")
    access = Access.overseeing(
        call.caller, "there is no operation with this ID or tag; give the whole of it"
    )
    it = await read.inspect(call.runtime, asked, access)
    wanted = Filter(correlation_id=it.correlation_id, limit=_CHAIN + 1)
    found = await search(call.runtime, wanted, access)
    # A workflow's page has its steps already, and a step's page links to that.
    chain = [summarize(each) for each in found if each.id == it.id or not parent_of(each)]
    holds = await (await call.runtime.store()).holds([it.id])
    return {
        "it": it,
        "traceback": _traceback(it),
        "describe_end": describe_end,
        "timeline": [(record, _seconds_until_due(record)) for record in it.journal[-_TIMELINE:]],
        "chain": _causal_tree(chain[:_CHAIN]),
        "longer": len(found) > _CHAIN,
        "dismissal": await failures.dismissal(call.runtime, it.id) if it.dismissed else None,
        "sendable": _sendable(call, it),
        "holds": holds,
    }


def _traceback(it: Inspection) -> str | None:
    """That of the last failure, unless a cancellation, an expiry or the like has come since."""
    failures = [r.data for r in it.journal if r.event in (Event.ATTEMPT_FAILED, Event.ATTEMPT_LOST)]
    if it.error and failures and failures[-1].get("error", {}).get("code") == it.error.code:
        return failures[-1].get("traceback")
    return None


def _sendable(call: Call, it: Inspection) -> dict[str, dict[str, str]]:
    """The form of each signal that a workflow can take. Its key makes a double click send one."""
    spec = call.runtime.specs.get(it.type)
    if it.timeline is None or it.state.terminal or spec is None:
        return {}
    key = f"console-{it.timeline.signal_count}"
    return {
        name: {"value": _blank(each.values.annotation), "key": f"{key}-{name}"}
        for name, each in (spec.signals or {}).items()
    }


def _blank(model: type[BaseModel]) -> str:
    """JSON to fill in: the fields that are required, and those with a simple default."""
    fields = {
        field.alias or name: None if field.is_required() else field.default
        for name, field in model.model_fields.items()
        if field.is_required() or isinstance(field.default, str | int | float)
    }
    return json.dumps(fields, indent=2, ensure_ascii=False)


def _seconds_until_due(record: Record) -> float:
    """How many seconds after a record its operation was due, which is negative if it was late."""
    due = record.data.get("due_at")
    return (datetime.fromisoformat(due) - record.at).total_seconds() if due else 0


def _causal_tree(chain: list[Summary]) -> list[tuple[int, Summary]]:
    """Put each operation under its cause, with its depth."""
    known = {each.id for each in chain}

    def under(cause: str | None, depth: int) -> list[tuple[int, Summary]]:
        return [
            row
            for each in reversed(chain)
            if (each.causation_id if each.causation_id in known else None) == cause
            for row in ((depth, each), *under(each.id, depth + 1))
        ]

    return under(None, 0)


async def _effect_of_cancel(call: Call, form: Form) -> dict[str, str]:
    stored = await read.find(call.runtime, call.parameters["id"], call.overseeing)
    declared = (await catalog(call.runtime, stored.type)).get(stored.type)
    return {"effect": _IF_STARTED[declared.handler if declared else None]}


async def _cancel(call: Call, form: Form, force: bool = False) -> Done:
    operation_id, stored, state = await cancel(
        call.runtime, call.parameters["id"], call.overseeing, force
    )
    if not stored:
        raise WrongState(f"operation {operation_id} is {state}; it is too late to cancel it", state)
    if state is State.RUNNING:
        return Done("Its handler has not stopped yet. It ends as cancelled when that returns.")
    return Done("Cancelled." if state.terminal else "It ends as cancelled after its undos.")


async def _run_now(call: Call, form: Form) -> Done:
    await reschedule(call.runtime, call.parameters["id"], call.overseeing, 0, None)
    return Done("It is due now.")


async def _signal(call: Call, form: Form) -> Done:
    to, name, key = call.parameters["id"], call.parameters["name"], form.get("key")
    new = await signal(
        call.runtime, to, call.overseeing, form["value"], name=name, key=key, parse=True
    )
    return Done(f"Sent the signal {name}." if new else f"The signal {name} had been sent already.")


async def _replay(call: Call, form: Form) -> Done:
    again = form.get("again") == "true"
    made = await replay(call.runtime, call.parameters["id"], call.overseeing, again=again)
    notice = "It had been replayed before." if made.verdict else "Replayed."
    return Done(f"{notice} This is the new operation.", f"/operations/{made.id}")


OPERATIONS = Section(
    "Operations",
    [
        ConsolePage("/operations", "operations.html", _list),
        ConsolePage("/operations/find", "found.html", _find),
        ConsolePage("/operations/{id}", "operation.html", _show),
        *bulk_pages.ACTIONS,
        failure_pages.DISMISS_ONE,
        Action(
            "/operations/{id}/run-now",
            "Run now",
            "Make {id} due now? It still waits for any pause, limit or serial_by key.",
            _run_now,
        ),
        Action(
            "/operations/{id}/cancel",
            "Cancel operation",
            "Cancel {id}? If it waits it never runs. If it has started, {effect}.",
            _cancel,
            prepare=_effect_of_cancel,
            danger=True,
        ),
        Action(
            "/operations/{id}/replay",
            "Replay",
            "Run {id} again, as a new operation with the same value?",
            _replay,
        ),
        Action(
            "/operations/{id}/cancel-workflow",
            "Cancel workflow",
            "Cancel {id}? The steps that it waits for are cancelled, and then its undos run.",
            _cancel,
            danger=True,
        ),
        Action(
            "/operations/{id}/force-cancel",
            "Force cancel",
            "End {id} at once? The steps that it waits for are cancelled, and no undo runs.",
            partial(_cancel, force=True),
            danger=True,
        ),
        Action(
            "/operations/{id}/replay-workflow",
            "Replay",
            "Resume {id} as a new workflow? It keeps the finished steps that were not undone.",
            _replay,
        ),
        Action(
            "/operations/{id}/signals/{name}",
            "Send signal",
            "Send the signal {name} to {id}?",
            _signal,
            [Input("value", "Its value, as JSON", json=True)],
        ),
    ],
)
