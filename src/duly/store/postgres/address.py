"""Reads a PostgreSQL URL: the driver's part of it, Duly's schema, and a name that is safe to show."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, urlencode

from duly.model.errors import Misuse

_SCHEMA = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,49}")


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
        options = dict(parse_qsl(query.replace("+", "%2B")))
        schema = options.pop("schema", "duly")
        options.pop("connect_timeout", None)  # libpq's; Duly bounds every call itself
        if not _SCHEMA.fullmatch(schema):
            raise Misuse("schema in the store URL must be up to 50 letters, digits, _ and -")
        if "@" in query.partition("=")[0] or "#" in place or "/" in place.rpartition("@")[0]:
            raise Misuse("the store URL cannot be read; percent-encode any ? # / @ in its password")
        dsn = f"postgresql://{place}?{urlencode(options, quote_via=quote)}".removesuffix("?")
        where = options.get("host", "") + place.rpartition("@")[2]
        return cls(dsn, schema, f"the PostgreSQL store {where} (schema {schema})")

    def translate(self, sql: str) -> str:
        """Put this store's schema into a statement."""
        return sql.replace("duly.", f'"{self.schema}".')

    def __repr__(self) -> str:
        return self.label
