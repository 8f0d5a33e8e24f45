"""Signatures as Standard Webhooks specifies them, over bytes, since a payload need not be text."""

import base64
import hmac
from collections.abc import Iterable

MIN_KEY = 16
MAX_KEY = 256


def key_of(secret: str) -> bytes:
    """The key that a secret spells. Raises ValueError, which does not quote it."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if not MIN_KEY <= len(key) <= MAX_KEY:
        raise ValueError(
            f'a secret is "whsec_" and then {MIN_KEY} to {MAX_KEY} bytes in base64; '
            "make one with: echo whsec_$(openssl rand -base64 32)"
        )
    return key


def sign(secrets: Iterable[str], message_id: str, timestamp: str, body: bytes) -> str:
    """The value of `webhook-signature`: one signature for each secret."""
    content = f"{message_id}.{timestamp}.".encode() + body
    digests = (hmac.digest(key_of(secret), content, "sha256") for secret in secrets)
    return " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests)
