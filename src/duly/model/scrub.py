"""Takes sensitive data out of free text, such as an exception's message."""

import json
import re
from collections.abc import Iterable
from itertools import groupby
from urllib.parse import quote, quote_plus

REDACTED = "[redacted]"
MAX_TEXT = 8192
_GAP = " [...] "
# Messages often quote a part: any run of this many characters from a secret counts as the secret.
_RUN = 8
# Below this length a secret is matched as a whole word, or "1" would riddle every message.
_WORD = 4


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Return `text` without the secrets, within `MAX_TEXT`, and fit for any store."""
    if len(text) > 2 * MAX_TEXT:  # bounds the work; the last cut comes after the secrets are out
        text = text[:MAX_TEXT] + _GAP + text[-MAX_TEXT:]
    spellings = {spelling for secret in set(secrets) if secret for spelling in _spellings(secret)}
    hidden = bytearray(len(text))
    if spellings:
        for start, end in _matches(text, spellings):
            hidden[start:end] = b"\1" * (end - start)
        text = "".join(
            REDACTED if is_hidden else "".join(character for character, _ in run)
            for is_hidden, run in groupby(zip(text, hidden, strict=True), key=lambda pair: pair[1])
        )
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    half = (MAX_TEXT - len(_GAP)) // 2
    return text if len(text) <= MAX_TEXT else text[:half] + _GAP + text[-half:]


def printable(text: str) -> str:
    """Escape line breaks and control characters, so that text cannot forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _spellings(secret: str) -> set[str]:
    raw = secret.encode(errors="backslashreplace")
    escaped = (repr(secret)[1:-1], repr(raw)[2:-1], json.dumps(secret)[1:-1])
    return {secret, secret.upper(), secret.lower(), *escaped, quote(raw), quote_plus(raw)}


def _matches(text: str, spellings: set[str]) -> Iterable[tuple[int, int]]:
    runs = {text[at : at + _RUN] for at in range(len(text) - _RUN + 1)}
    shared: set[str] = set()
    for spelling in spellings:
        if len(spelling) >= _RUN:
            shared |= runs.intersection(
                spelling[at : at + _RUN] for at in range(len(spelling) - _RUN + 1)
            )
        elif spelling in text:
            pattern = re.escape(spelling)
            pattern = pattern if len(spelling) >= _WORD else rf"(?<![^\W_]){pattern}(?![^\W_])"
            yield from (match.span() for match in re.finditer(pattern, text))
    yield from ((at, at + _RUN) for at in range(len(text)) if text[at : at + _RUN] in shared)
