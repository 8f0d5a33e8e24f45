"""Reads a PostgreSQL URL: the driver's part of it, Duly's schema, and a name that is safe to show."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, urlencode

from duly.model.errors import Misuse

_SCHEMA = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,49}")
# Options of other clients. The driver would send them to the server, which refuses them.
_IGNORED = re.compile(r"connect_timeout|keepalives\w*|prepared_statement_cache_size|pgbouncer")
_UNSUPPORTED = ("channel_binding", "gssencmode")
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}


@dataclass(frozen=True, slots=True)
class Address:
    """Where a store is. `label` leaves out the credentials."""

    dsn: str
    schema: str
    label: str

    @classmethod
    def parse(cls, location: str) -> "Address":
        """Read what follows `postgresql://`."""
        place, _, query = location.partition("?")
        options = _options(query)
        schema = options.pop("schema", "duly")
        if not _SCHEMA.fullmatch(schema):
            raise Misuse("schema in the store URL must be up to 50 letters, digits, _ and -")
        if "@" in query.partition("=")[0] or "#" in place or "/" in place.rpartition("@")[0]:
            raise Misuse("the store URL cannot be read; percent-encode any ? # / @ in its password")
        if "=" in place.rpartition("@")[2]:
            raise Misuse("the store URL cannot be read; put a ? before its first option")
        dsn = f"postgresql://{place}?{urlencode(options, quote_via=quote)}".removesuffix("?")
        where = options.get("host", "") + place.rpartition("@")[2]
        return cls(dsn, schema, f"the PostgreSQL store {where} (schema {schema})")

    def translate(self, sql: str) -> str:
        """Put this store's schema into a statement."""
        return sql.replace("duly.", f'"{self.schema}".')

    def __repr__(self) -> str:
        return self.label


def _options(query: str) -> dict[str, str]:
    given = parse_qsl(query.replace("+", "%2B"))
    options = {name: value for name, value in given if not _IGNORED.fullmatch(name)}
    if mode := options.pop("ssl", "").lower():
        options.setdefault("sslmode", _SSL_MODES.get(mode, mode))
    for name in _UNSUPPORTED:
        if options.pop(name, "prefer") not in ("prefer", "disable"):
            raise Misuse(
                f"{name} in the store URL can only be prefer or disable, since asyncpg lacks it; "
                "remove it, and use sslmode=verify-full to be sure of the server"
            )
    return options
