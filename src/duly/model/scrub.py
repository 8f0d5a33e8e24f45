"""Takes sensitive data out of free text, such as an exception's message."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus

from duly.model.credentials import Span, in_error

REDACTED = "[redacted]"
MAX_TEXT = 8192
_GAP = " [...] "
# Messages often quote a part: any run of this many characters from a secret counts as the secret.
_RUN = 8
# Below this length a secret is matched as a whole word, or "1" would riddle every message.
_WORD = 4
_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?:T(\d\d):(\d\d):(\d\d))?")


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Return `text` without the secrets or any credential, within `MAX_TEXT`, fit for any store."""
    return scrub_all([text], secrets)[0]


def scrub_all(texts: Iterable[str], secrets: Iterable[str]) -> list[str]:
    """Scrub many texts in one pass over the secrets."""
    # This cut bounds the work; the last one comes after the secrets are out.
    bounded = [_cut(text, 2 * MAX_TEXT) for text in texts]
    spellings = {spelling for secret in set(secrets) if secret for spelling in _spellings(secret)}
    shared: set[str] = set()
    short: list[str] = []
    if spellings:
        runs = {run for text in bounded for run in _runs(text)}
        shared = {run for spelling in spellings for run in runs.intersection(_runs(spelling))}
        everything = "\n".join(bounded)
        short = [each for each in spellings if len(each) < _RUN and each in everything]
    bounded = [redact(t, [*in_error(t), *_found(t, shared, short)]) for t in bounded]
    storable = (
        t.encode(errors="backslashreplace").decode().replace("\0", "\\x00") for t in bounded
    )
    return [_cut(text, MAX_TEXT) for text in storable]


def screened(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored error, or a record's data, without the credentials that format 1 kept."""
    found = {key: scrub(stored[key], ()) for key in ("message", "traceback") if stored.get(key)}
    return stored | found | ({"error": screened(stored["error"])} if stored.get("error") else {})


def redact(text: str, spans: Iterable[Span]) -> str:
    """Replace the spans, which may be empty or overlap."""
    parts: list[str] = []
    done = 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start > done or not parts:
            parts += text[done:start], REDACTED
        done = max(done, end)
    return "".join(parts) + text[done:]


def printable(text: str) -> str:
    """Escape line breaks and control characters, so that text cannot forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _spellings(secret: str) -> set[str]:
    raw = secret.encode(errors="backslashreplace")
    escaped = (repr(secret)[1:-1], repr(raw)[2:-1], json.dumps(secret)[1:-1])
    spellings = {secret, secret.upper(), secret.lower(), *escaped, quote(raw), quote_plus(raw)}
    if date := _DATE.match(secret):  # as `repr` spells it
        spellings.add(", ".join(str(int(part)) for part in date.groups() if part))
    return spellings


def _runs(text: str) -> Iterator[str]:
    return (text[at : at + _RUN] for at in range(len(text) - _RUN + 1))


def _found(text: str, runs: set[str], short: list[str]) -> list[Span]:
    spans = [(at, at + _RUN) for at, run in enumerate(_runs(text)) if run in runs] if runs else []
    for spelling in short:
        if spelling in text:
            pattern = re.escape(spelling)
            pattern = pattern if len(spelling) >= _WORD else rf"(?<![^\W_]){pattern}(?![^\W_])"
            spans += (match.span() for match in re.finditer(pattern, text))
    return spans


def _cut(text: str, most: int) -> str:
    half = (most - len(_GAP)) // 2
    return text if len(text) <= most else text[:half] + _GAP + text[-half:]
