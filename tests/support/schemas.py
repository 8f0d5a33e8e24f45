"""Hands one PostgreSQL store from test to test, since emptying it costs far less than making it.

A store goes on only if it is exactly as new again, and if nobody is left who could write to it.
"""

import threading
import time
from contextlib import AbstractContextManager, contextmanager, nullcontext
from urllib.parse import urlsplit

import psycopg

from tests.support.backends import PostgresBackend, make_store
from tests.support.warm_connections import SPARE, WarmConnections

_MOST_BYTES = 2**20  # of deleted rows, which scans would have to pass
_TABLES = "SELECT relname FROM pg_class WHERE relnamespace = %s::regnamespace AND relkind = 'r'"
# Any change to a definition, a grant or the planner's statistics shows in this.
_SHAPE = """
WITH n AS (SELECT oid, xmin FROM pg_namespace WHERE nspname = %s),
     c AS (SELECT c.oid, c.xmin, reltuples FROM pg_class c JOIN n ON n.oid = relnamespace),
     ids AS (SELECT array_agg(oid) AS ids FROM c)
SELECT n::text FROM n
UNION SELECT c::text FROM c
UNION SELECT (oid, hashtext(p::text))::text FROM pg_proc p
      WHERE pronamespace = (SELECT oid FROM n) AND oid >= 16384  -- above the built-in ones
UNION SELECT xmin::text FROM pg_attribute WHERE attrelid = ANY((TABLE ids)::oid[])
UNION SELECT (oid, xmin)::text FROM pg_constraint WHERE conrelid = ANY((TABLE ids)::oid[])
UNION SELECT (oid, xmin)::text FROM pg_trigger WHERE tgrelid = ANY((TABLE ids)::oid[])
UNION SELECT (oid, xmin)::text FROM pg_rewrite WHERE ev_class = ANY((TABLE ids)::oid[])
ORDER BY 1
"""
_SIZE = "SELECT sum(pg_relation_size(oid)) FROM pg_class WHERE relnamespace = %s::regnamespace"
_REWIND = """
SELECT setval(seqrelid, seqstart, false) FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid
WHERE relnamespace = current_schema::regnamespace
"""
_CLIENTS = f"""
SELECT FROM pg_stat_activity
WHERE backend_type = 'client backend' AND greatest(backend_start, state_change) > %s
  AND pid <> pg_backend_pid() AND application_name <> '{SPARE}'
"""


class Schemas(AbstractContextManager):
    """For a server that only this process's tests use, one at a time."""

    def __init__(self, dsn):
        self.dsn = dsn
        self._connection = None
        self._spares = {}
        self.warm = WarmConnections((urlsplit(dsn).hostname, urlsplit(dsn).port))

    def __exit__(self, *_):
        self.warm.close()
        if self._connection:
            self._connection.close()

    def connection(self):
        """The same one for as long as no test ends it, so that its caches are warm."""
        if self._connection:
            try:
                self._connection.execute("DISCARD ALL")
            except psycopg.Error:
                self._connection.close()
            else:
                return self._connection
        self._connection = psycopg.connect(self.dsn, autocommit=True, prepare_threshold=None)
        return self._connection

    @contextmanager
    def lend(self, *, seasons):
        """Yield a backend whose store exists, and is empty. It may have the tables of seasons."""
        template = self._spares.pop(seasons, None) or _Template(self, seasons)
        backend = _Lent(self, template.schema)
        [(since,)] = backend.sql("SELECT now()")
        yield backend
        if self._is_deserted(since) and template.restore(backend):
            self._spares[seasons] = template
        else:
            backend.drop()

    def _is_deserted(self, since):
        """A server takes a moment to see that a client has left."""
        for pause in (0, 0.002, 0.01, 0.05, 0.1):
            time.sleep(pause)
            if not self.connection().execute(_CLIENTS, [since]).rowcount:
                return True
        return False


class _Lent(PostgresBackend):
    def __init__(self, schemas, schema=None):
        super().__init__(schemas.dsn, schema)
        self._schemas = schemas

    def connect(self):
        if threading.current_thread() is not threading.main_thread():  # it may mean to block
            return super().connect()
        return nullcontext(self._schemas.connection())

    async def make(self):
        """It exists already."""


class _Template:
    """Makes a store, and remembers how it was."""

    def __init__(self, schemas, seasons):
        backend = _Lent(schemas)
        self.schema = backend.schema
        make_store(backend.url, seasons=seasons)
        [(self._size,)] = backend.sql(_SIZE, self.schema)
        self._shape = backend.sql(_SHAPE, self.schema)
        self._tables = {name for (name,) in backend.sql(_TABLES, self.schema)}
        steps = [_REWIND]
        for name in self._tables:
            steps.append(f"DELETE FROM {name}")
            [(rows,)] = backend.sql(f"SELECT quote_literal(json_agg(t)) FROM {name} t")
            if rows:
                steps.append(
                    f"INSERT INTO {name} SELECT * FROM json_populate_recordset(NULL::{name}, {rows})"
                )
        self._emptying = "; ".join(["SET session_replication_role = replica", *steps])

    def restore(self, backend):
        """Say whether the store could be made as new."""
        try:
            backend.reset_clock()
            if added := {name for (name,) in backend.sql(_TABLES, self.schema)} - self._tables:
                backend.sql(f"SET lock_timeout = '1s'; DROP TABLE {', '.join(added)} CASCADE")
            if backend.sql(_SHAPE, self.schema) != self._shape:
                return False
            backend.sql(f"SET lock_timeout = '1s'; {self._emptying}")
            return backend.sql(_SIZE, self.schema)[0][0] < self._size + _MOST_BYTES
        except psycopg.Error:
            return False
