"""The console's pages of destinations, with their actions."""

from typing import Any
from urllib.parse import urlencode

from duly.delivery import Delivery, Destination, Destinations
from duly.delivery.backlog import count_waiting, fate_of_waiting
from duly.delivery.destinations import acting_for
from duly.delivery.saved import DestinationName
from duly.web.core.endpoint import Call
from duly.web.core.pages import (
    ROWS,
    Action,
    ConsolePage,
    Done,
    Form,
    Input,
    Section,
    filled_query,
    require_feature,
)
from duly.web.delivery.pages import read_time

_URL = Input("url", "URL")
_EVENTS = Input(
    "events", "Event types, such as order.* invoice.sent", required=False, called=["event"]
)
_SINCE = Input("since", "Also send what has failed since (UTC), or leave empty", required=False)


async def _list(call: Call) -> dict[str, Any]:
    if not (delivery := call.runtime.features.get(Delivery)):
        return {"destinations": None}
    asked = filled_query(call)
    found = await delivery.destinations.list(
        after=asked.get("after"),
        limit=ROWS + 1,
        caller=acting_for(asked.get("tenant"), call.caller),
    )
    return {"destinations": found[:ROWS], "after": found[-2].cursor if found[ROWS:] else None}


async def _show(call: Call) -> dict[str, Any]:
    return {"it": await _destinations(call).show(**_which(call, filled_query(call)))}


async def _add(call: Call, form: Form) -> Done:
    made = await _destinations(call).put(
        form["name"].strip(),
        _webhook(form),
        events=_events(form),
        exists=False,
        caller=acting_for(form.get("tenant") or None, call.caller),
    )
    return Done(f"Added {made.name}.", _page_of(made), made.secret)


async def _move(call: Call, form: Form) -> Done:
    await _destinations(call).put(**_which(call, form), sink=_webhook(form), exists=True)
    return Done("Saved. Waiting messages go to the new URL.")


async def _subscribe(call: Call, form: Form) -> Done:
    it = await _destinations(call).put(**_which(call, form), events=_events(form), exists=True)
    return Done("Saved.", _page_of(it), it.secret)


async def _disable(call: Call, form: Form) -> Done:
    await _destinations(call).disable(**_which(call, form))
    return Done("Disabled.")


async def _enable(call: Call, form: Form) -> Done:
    since = read_time(form.get("since", "").strip())
    it = await _destinations(call).enable(**_which(call, form), since=since)
    return Done(f"Enabled, and {it.redelivered:,} sent again." if since else "Enabled.")


async def _rotate(call: Call, form: Form) -> Done:
    it = await _destinations(call).rotate(**_which(call, form))
    return Done(f"{it.name} has a new secret.", _page_of(it), it.secret)


async def _test(call: Call, form: Form) -> Done:
    made = await require_feature(call, Delivery).send_test(**_which(call, form))
    return Done("This is the test message.", f"/messages/{made.message_id}")


async def _count(call: Call, form: Form) -> dict[str, str]:
    which = _which(call, form)
    it = await _destinations(call).show(**which)
    waiting = await count_waiting(
        call.runtime, DestinationName(it.tenant, it.name), which["caller"]
    )
    return {"fate": fate_of_waiting(waiting).capitalize()}


async def _delete(call: Call, form: Form) -> Done:
    gone = await _destinations(call).delete(**_which(call, form))
    return Done(
        f"Deleted {gone.name}. {fate_of_waiting(gone.waiting or 0).capitalize()}.", "/destinations"
    )


def _destinations(call: Call) -> Destinations:
    return require_feature(call, Delivery).destinations


def _which(call: Call, fields: dict[str, str]) -> dict[str, Any]:
    caller = acting_for(fields.get("tenant") or None, call.caller)
    return {"name": call.parameters["name"], "caller": caller}


def _webhook(form: Form) -> dict[str, str]:
    return {"type": "http", "url": form["url"].strip()}


def _events(form: Form) -> list[str]:
    return form["events"].replace(",", " ").split()


def _page_of(it: Destination) -> str:
    return f"/destinations/{it.name}" + (
        f"?{urlencode({'tenant': it.tenant})}" if it.tenant else ""
    )


DESTINATIONS = Section(
    "Destinations",
    [
        ConsolePage("/destinations", "destinations.html", _list),
        ConsolePage("/destinations/{name}", "destination.html", _show),
        Action(
            "/destinations/add",
            "Add webhook",
            "Add a webhook for {whom}. If it asks for events, it gets a signing secret.",
            _add,
            [Input("name", "Name"), _URL, _EVENTS],
        ),
        Action(
            "/destinations/{name}/url",
            "Change URL",
            "Send the messages of {name} to a new URL? It keeps its signing secret, and any "
            "headers, method or timeout that it had go back to the defaults.",
            _move,
            [_URL],
        ),
        Action(
            "/destinations/{name}/events",
            "Change events",
            "Which published events should {name} get? A star stands for all.",
            _subscribe,
            [_EVENTS],
        ),
        Action(
            "/destinations/{name}/disable",
            "Disable destination",
            "Stop sending to {name}? Its messages are kept as failed, to send when you enable it.",
            _disable,
            danger=True,
        ),
        Action("/destinations/{name}/enable", "Enable", "Send to {name} again?", _enable, [_SINCE]),
        Action(
            "/destinations/{name}/rotate",
            "Rotate secret",
            "Give {name} a new signing secret? The present one signs beside it for a day.",
            _rotate,
        ),
        Action(
            "/destinations/{name}/test",
            "Send test",
            "Send {name} one message of the type duly.test?",
            _test,
        ),
        Action(
            "/destinations/{name}/delete",
            "Delete destination",
            "Delete {name}, with its secrets? {fate}.",
            _delete,
            prepare=_count,
            danger=True,
        ),
    ],
)
