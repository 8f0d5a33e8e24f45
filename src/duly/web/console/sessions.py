"""Sign-ins, kept in the store so that every node knows them: a document for each token.

A browser is given a secret of its own and never keeps the token, so its cookie opens no API.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import replace

from duly.audit import tokens
from duly.engine.app import App
from duly.model.caller import Caller
from duly.model.time import SECOND
from duly.store.port import Document

SECONDS = 12 * 3600
MAX_PER_TOKEN = 50
_KIND = "console_sessions"
_SESSION = re.compile(r"([0-9a-f]{16})\.[0-9a-f]{64}")


async def begin(app: App, token: str) -> str:
    """Return the secret of a new session for a token that has been verified."""
    token_id = token.split("_")[1]
    secret = f"{token_id}.{secrets.token_hex(32)}"
    await _change(app, token_id, lambda held, now: held | {_digest(secret): now + SECONDS * SECOND})
    return secret


async def caller(app: App, secret: str) -> Caller | None:
    """Return who is signed in, unless the session or its token has ended."""
    store = (await app.session()).store
    if not (parts := _SESSION.fullmatch(secret)):
        return None
    found = await store.documents(_KIND, parts[1])
    if not found or json.loads(found[0].body).get(_digest(secret), 0) <= await store.now():
        return None
    token = await tokens.find(app, parts[1])
    return token.caller if token and token.state == "active" else None


async def end(app: App, secret: str) -> None:
    """End a session on every node."""
    if await caller(app, secret):
        await _change(app, secret.partition(".")[0], lambda held, _: held | {_digest(secret): 0})


async def _change(
    app: App, token_id: str, change: Callable[[dict[str, int], int], dict[str, int]]
) -> None:
    store = (await app.session()).store
    while True:
        [document] = await store.documents(_KIND, token_id) or [Document(_KIND, token_id, "{}")]
        now = await store.now()
        live = [pair for pair in change(json.loads(document.body), now).items() if pair[1] > now]
        body = json.dumps(dict(live[-MAX_PER_TOKEN:]))
        if await store.write_document(replace(document, body=body)):
            return


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
