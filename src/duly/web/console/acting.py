"""Asks each action's question, asks again after a mistake, and says what the action did."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from duly.model.errors import DulyError, Forbidden, StoreUnavailable, Unauthenticated
from duly.web.console.deadline import in_time
from duly.web.console.drawing import draw, tell
from duly.web.console.forms import field_at_fault, read_form, tidy
from duly.web.console.receipts import ActionReceipt, Receipts, name_for, new_key
from duly.web.core.endpoint import Call
from duly.web.core.pages import Action, Done, Form, Section, link, within
from duly.web.core.problems import for_operator

PROGRESS = "/progress"
PATIENCE_SECONDS = 2  # after which a long action shows its progress
_SECRET_GONE = (
    " Its secret went to your first press only, and is not shown again. "
    "If you missed it, rotate the secret."
)
_SIGNED_OUT = {"status": 403, "code": "session.ended"}


@dataclass(slots=True)
class _Question:
    request: Request
    action: Action
    section: Section
    parameters: Mapping[str, str]
    form: Form
    back: str
    confirmed: bool
    key: str | None

    @classmethod
    async def read(
        cls, request: Request, action: Action, section: Section, parameters: Mapping[str, str]
    ) -> "_Question":
        form = await read_form(request)
        back, confirmed = within(request, form.pop("back", None)), form.pop("confirmed", None)
        key = form.pop("once", None)
        return cls(request, action, section, parameters, form, back, confirmed == "yes", key)

    def ask(self, refusal: Mapping[str, Any] | None = None, key: str | None = None) -> Response:
        """Draw the question with what was typed, and with why it was refused."""
        try:
            text = self.action.question.format_map(Form({**self.form, **self.parameters}))
        except DulyError:  # what it names could not be prepared
            if not refusal:
                raise
            text = ""
        shown = {
            "action": self.action,
            "question": text,
            "form": self.form,
            "back": self.back,
            "once": key or new_key(),
            "same_key": bool(key),
            "refusal": refusal,
            "at_fault": refusal and field_at_fault(refusal, self.action.inputs),
            "answerable": not refusal or (self.confirmed and bool(text)),
        }
        status = refusal["status"] if refusal else 200
        return draw(self.request, "confirm.html", shown, self.section, status)


class Actions:
    """Answers the requests for actions."""

    def __init__(self) -> None:
        self._receipts = Receipts()

    async def act(self, call: Call, action: Action, section: Section) -> Response:
        """Ask an action's question, or carry it out once if it is confirmed."""
        question = await _Question.read(call.request, action, section, call.parameters)
        try:
            if question.confirmed:
                return await self._carry_out(call, question)
            if action.prepare:
                preparing = action.prepare(call, question.form)  # a long one counts its matches
                question.form.update(await (preparing if action.long else in_time(preparing)))
        except Forbidden:
            raise
        except DulyError as error:
            refusal = for_operator(error)
            # After an outage the action may have begun, and only the same key finds that out.
            return question.ask(refusal, question.key if refusal["status"] >= 500 else None)
        return question.ask()

    async def follow(self, call: Call, name: str) -> Response:
        """Show how far a long action has come, until there is a result to go on to."""
        receipt = await self._receipts.wait(call, name, 0)
        if receipt.notice is not None:
            return self._result(call, name, receipt, None)
        status = receipt.problem["status"] if receipt.problem else 200
        response = draw(call.request, "progress.html", {"it": receipt}, status=status)
        if not receipt.ended:
            response.headers["Refresh"] = "1"
        return response

    async def _carry_out(self, call: Call, question: _Question) -> Response:
        action, form = question.action, tidy(question.form, question.action.inputs)
        name, total = name_for(call, question.key or new_key(), form), form.get("total", "")
        receipt = ActionReceipt(
            action.verb, question.back, int(total) if total.isdecimal() else None
        )
        beginning = self._receipts.begin(
            call, name, receipt, lambda call: action.perform(call, form)
        )
        await in_time(asyncio.shield(beginning))  # a receipt that is stored late is still acted on
        while True:
            receipt = await in_time(self._receipts.wait(call, name, PATIENCE_SECONDS))
            if receipt.ended or (action.long and question.key):  # a script sends no key, and waits
                break
        if receipt.problem:
            return question.ask(receipt.problem)
        if not receipt.ended:
            return RedirectResponse(link(call.request, PROGRESS, name), 303)
        return self._result(call, name, receipt, question.section)

    def _result(
        self, call: Call, name: str, receipt: ActionReceipt, section: Section | None
    ) -> Response:
        notice = receipt.notice or ""
        if secret := self._receipts.secret(call, name):
            shown = {"done": Done(notice, secret=secret), "onward": receipt.onward}
            return draw(call.request, "secret.html", shown, section)
        response = RedirectResponse(receipt.onward, 303)
        tell(call.request, response, notice + _SECRET_GONE * receipt.had_secret)
        return response


async def turn_away(
    request: Request,
    action: Action,
    section: Section,
    parameters: Mapping[str, str],
    error: Unauthenticated | StoreUnavailable,
) -> Response:
    """Answer an action whose session has ended or cannot be read. A filled form is kept."""
    question = await _Question.read(request, action, section, parameters)
    filled = question.confirmed and question.key
    if isinstance(error, StoreUnavailable):
        if not filled:
            raise error
        return question.ask(for_operator(error), question.key)
    if filled:
        return question.ask(_SIGNED_OUT, question.key)
    return RedirectResponse(link(request, "/sign-in", back=question.back), 303)
