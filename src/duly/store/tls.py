"""Reads a client's TLS files, and says which of them cannot be used."""

import ssl

from duly.model.errors import Misuse


def client_context(
    ca: str | None, cert: str | None, key: str | None, *, ca_setting: str, cert_setting: str
) -> ssl.SSLContext:
    """Return a context that verifies servers. A refusal begins with the setting at fault."""
    reading = ca_setting
    try:
        context = ssl.create_default_context(cafile=ca)
        if cert or key:
            reading = cert_setting
            context.load_cert_chain(cert or "", key, password="")  # or OpenSSL would prompt for one
    except (OSError, ValueError) as error:
        raise Misuse(
            f"{reading} cannot be used ({error}); name a readable PEM file that has no passphrase"
        ) from None
    return context
