"""The `Idempotency-Key` header, and the header that marks a repeated answer."""

import re

from starlette.requests import Request
from starlette.responses import Response

from duly.model.errors import Misuse

HEADER = "Idempotency-Key"
REPLAYED = "Idempotency-Replayed"
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\])*)"')  # a string of RFC 8941


def read(request: Request) -> str | None:
    """Return the request's key without its quotes. The engine judges the key itself."""
    given = request.headers.getlist(HEADER)
    if not given:
        return None
    if request.method in ("GET", "HEAD"):
        raise Misuse(f"{request.method} takes no {HEADER}; leave the header out")
    if len(given) > 1:
        raise Misuse(f"{HEADER} is given more than once; send one")
    key = given[0].strip(" \t")
    if not key.startswith('"'):
        return key
    if quoted := _QUOTED.fullmatch(key):
        return re.sub(r"\\(.)", r"\1", quoted[1])
    raise Misuse(f'a quoted {HEADER} must end with its quote, and escape only " and \\')


def marked(response: Response, replayed: bool) -> Response:
    """Say so on an answer that an earlier request brought about."""
    if replayed:
        response.headers[REPLAYED] = "true"
    return response
