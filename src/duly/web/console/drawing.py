"""Draws the console's pages, and sets its cookies."""

import functools
import hashlib
from collections.abc import Mapping
from importlib import resources
from typing import Any
from urllib.parse import quote, unquote

import jinja2
from starlette.requests import Request
from starlette.responses import Response

from duly.model.caller import Caller
from duly.web.console.menu import SECTIONS, allows
from duly.web.core.formatting import FILTERS
from duly.web.core.pages import Section, here, link
from duly.web.core.problems import for_operator, retry_after

_NOTICE, _NOTICE_SECONDS, _LONGEST_NOTICE = "duly_notice", 30, 300
MEDIA = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
FILES = {name: (resources.files(__package__) / "static" / name).read_bytes() for name in MEDIA}
_VERSION = hashlib.sha256(b"".join(FILES.values())).hexdigest()[:12]

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(FILTERS)
_templates.globals["mistakes"] = {}  # what is wrong with each filter


def refuse(request: Request, error: Exception) -> Response:
    """Draw the page that says why a request failed."""
    problem = for_operator(error)
    page = draw(request, "problem.html", {"problem": problem}, status=problem["status"])
    page.headers.update(retry_after(error))
    return page


def draw(
    request: Request,
    template: str,
    variables: Mapping[str, Any],
    section: Section | None = None,
    status: int = 200,
) -> Response:
    """Draw a page in the console's frame, with any notice that waits for it."""
    operator: Caller | None = getattr(request.state, "operator", None)
    home = link(request, "")

    def may(address: str, posted: bool = True) -> bool:
        path = address.partition("?")[0].removeprefix(home)
        return operator is not None and allows(operator, path, posted)

    text = _templates.get_template(template).render(
        url=functools.partial(link, request),
        here=here(request),
        query=dict(request.query_params),
        operator=operator,
        signed_in=hasattr(request.state, "session_cookie"),
        menu=[it for it in SECTIONS if operator and allows(operator, it.parts[0].path)],
        may=may,
        section=section,
        notice=unquote(request.cookies.get(_NOTICE, "")),
        version=_VERSION,
        **variables,
    )
    # Stored JSON may hold a lone surrogate, which has no UTF-8.
    response = Response(text.encode(errors="replace"), status, media_type="text/html")
    if _NOTICE in request.cookies:
        set_cookie(request, response, _NOTICE, "", 0)
    return response


def tell(request: Request, response: Response, notice: str) -> None:
    """Have the next page that the browser loads show a notice."""
    text = quote(notice[:_LONGEST_NOTICE], safe="")
    set_cookie(request, response, _NOTICE, text, _NOTICE_SECONDS)


def set_cookie(request: Request, response: Response, name: str, text: str, seconds: int) -> None:
    """Give the browser a cookie that no script reads, and that goes to the console alone.

    It comes along on a link from another site. No GET changes anything, and a POST's origin is checked.
    """
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    path = link(request, "")
    response.set_cookie(
        name, text, seconds, path=path, secure=secure, httponly=True, samesite="lax"
    )
