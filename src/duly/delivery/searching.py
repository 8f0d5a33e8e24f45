"""Turns a caller's filters for messages into the store's queries."""

import json
from collections.abc import Sequence
from datetime import datetime

from duly.delivery.finding import statuses
from duly.delivery.messages import STATES, MessageState, MessageStatus
from duly.engine import browsing
from duly.engine.session import Session
from duly.model.caller import Caller
from duly.model.errors import Misuse
from duly.model.ids import parse_id
from duly.model.states import MESSAGE_TYPE, State
from duly.model.time import to_micros
from duly.store.port import Query

MAX_PAGE = 1001


def matching(
    caller: Caller,
    state: str | None = None,
    tag: str | None = None,
    sink_type: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    after: str | None = None,
    limit: int = 100,
) -> list[Query]:
    """Return a query for each state of an operation that the message's `state` stands for."""
    if not 1 <= limit <= MAX_PAGE:
        raise Misuse("limit must be from 1 to 1,000; page with after")
    states: Sequence[State | None] = [None]
    if state is not None and not (states := [s for s in STATES if STATES[s] == state.upper()]):
        raise Misuse(f"{state!r} is no state; the states are {', '.join(MessageState)}")
    labels = {"tag": tag, "sink_type": sink_type}
    return [
        Query(
            state=each,
            type=MESSAGE_TYPE,
            since=None if since is None else to_micros(since, "since"),
            until=None if until is None else to_micros(until, "until"),
            owner=None if "operator" in caller.roles else caller.owner,
            tenant=caller.tenant,
            shows=[f'"{k}":{json.dumps(v)}' for k, v in labels.items() if v is not None],
            after=None if after is None else parse_id(after),
            limit=limit,
        )
        for each in states
    ]


async def browse(session: Session, queries: Sequence[Query]) -> browsing.Page[MessageStatus]:
    """Return a page of matches from a bounded stretch of the store, however rare they are."""
    found, after = await browsing.browse(session.store, queries)
    return browsing.Page(await statuses(session, found), after)
