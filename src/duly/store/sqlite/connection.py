"""One connection to a SQLite file: its settings, its waits for the write lock, and `fork`."""

import contextlib
import os
import random
import sqlite3
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import TypeVar

from duly.model.errors import StoreError, StoreUnavailable
from duly.store.clear_text import REFUSAL, ClearTextRefused
from duly.store.formats import Outdated
from duly.store.own_write import own_write
from duly.store.sql.script import Rows, Script, Statement, drive
from duly.store.sqlite.dialect import execute
from duly.store.sqlite.locks import FileLocks, WriteLockLost, hold

T = TypeVar("T")

BUSY_SECONDS = 10
LONGEST_WAIT = 0.002  # between two tries for the write lock
_MOST_BEGINS = 100
_BEGIN, _COMMIT = Statement("BEGIN IMMEDIATE"), Statement("COMMIT")
_REMEDIES = {
    sqlite3.SQLITE_BUSY: f"another connection has held its write lock for {BUSY_SECONDS} s; "
    "end that transaction",
    sqlite3.SQLITE_FULL: "free some disk space",
    sqlite3.SQLITE_IOERR: "check the disk and its free space",
    sqlite3.SQLITE_READONLY: "make the file and its directory writable",
    sqlite3.SQLITE_CANTOPEN: "check that its directory exists and is writable",
    sqlite3.SQLITE_PERM: "make the file and its directory writable",
    sqlite3.SQLITE_PROTOCOL: "keep the file on a local disk",
}


class Connection:
    """Opens on first use, and again after an error or a `fork`. One thread uses it at a time."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self.lock = threading.RLock()
        self._create = create
        self._writing = False
        self._raw: sqlite3.Connection | None = None
        self.locks: FileLocks | None = None
        with _registry_lock:
            _connections.add(self)

    def run(self, script: Script[T], *, write: bool) -> T:
        """Run a script; one that writes gets a transaction."""
        with self.lock:
            try:
                self._writing = write
                return self._write(script) if write else drive(script, self.execute)
            except BaseException as error:
                self.close()  # which rolls back
                if isinstance(error, sqlite3.Error):
                    raise explain(error, self.path) from error
                raise
            finally:
                self._writing = False

    def write_if_free(self, script: Script[T]) -> T | None:
        """Write from any thread, unless this connection is closed or is writing already."""
        if self._writing:
            return None
        own_write.refuse_amid()
        try:
            own_write.under_way = True
            with self.lock:
                return self.run(script, write=True) if self._raw else None
        finally:
            own_write.under_way = False

    def _write(self, script: Script[T]) -> T:
        tries = _MOST_BEGINS
        while True:
            self.execute(_BEGIN)
            try:
                with self.locks.writing() if self.locks else contextlib.nullcontext():
                    tries = 0  # a script cannot be started twice
                    result = drive(script, self.execute)
                    self.execute(_COMMIT)
                    return result
            except WriteLockLost:  # in the instant since BEGIN, so nothing is written yet
                if (tries := tries - 1) <= 0:
                    raise
                self.execute(Statement("ROLLBACK"))

    def execute(self, statement: Statement) -> Rows:
        """Run a statement, waiting for the file's lock.

        SQLite's own busy handler backs off to 100 ms, and so starves behind a steady writer.
        Short random waits give every process, and every heartbeat, a chance.
        """
        deadline, longest = None, 0.0002
        while True:
            try:
                return execute((self._raw or self._open()).cursor(), statement)
            except sqlite3.OperationalError as error:
                deadline = deadline or time.monotonic() + BUSY_SECONDS
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(random.uniform(0, longest))
            longest = min(longest * 1.1, LONGEST_WAIT)

    def close(self) -> None:
        """Close the file, which rolls back an open transaction."""
        with self.lock:
            raw, self._raw = self._raw, None
            locks, self.locks = self.locks, None
            if raw is not None:
                # SQLite puts off closing while a traceback holds a cursor, and keeps its lock.
                with contextlib.suppress(sqlite3.Error):
                    raw.rollback()
                if locks:
                    locks.release()
                raw.close()

    def _open(self) -> sqlite3.Connection:
        self._raw, self.locks = connect(self.path, create=self._create)
        return self._raw


def connect(path: Path, *, create: bool) -> tuple[sqlite3.Connection, FileLocks | None]:
    """Open the file for durable commits. The connection never waits for a lock by itself.

    A file in WAL mode comes with locks, which must be released just before it is closed.
    """
    if create:
        create_private(path)
    uri = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
    raw = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        if create:
            raw.execute("PRAGMA journal_mode = WAL")
        raw.execute("PRAGMA synchronous = FULL")
        raw.execute("PRAGMA fullfsync = ON")  # macOS flushes the drive's cache only with this
        raw.execute("PRAGMA secure_delete = ON")  # so that a purge leaves no copy in a free page
        raw.execute("PRAGMA temp_store = MEMORY")
        raw.execute("PRAGMA cache_size = -16384")  # holds the ranks of 200,000 accounts
        # Commits keep rewriting the same few pages, which a checkpoint copies only once.
        raw.execute("PRAGMA wal_autocheckpoint = 4000")
        raw.execute("PRAGMA schema_version").fetchall()  # the first read opens the log
        logged = raw.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
        return raw, hold(path) if logged else None
    except BaseException as error:
        raw.close()
        if isinstance(error, OSError):
            raise StoreUnavailable(
                f"the SQLite store {path} cannot be locked ({error.strerror}): check that it is "
                "on a local disk, and that this process may open two more files"
            ) from error
        raise


def explain(error: Exception, path: Path) -> StoreError:
    """Return Duly's error for one of SQLite's."""
    if REFUSAL in str(error):
        return ClearTextRefused(str(path))
    if "this store bars format" in str(error):  # from the clock in schema.sql
        return Outdated(str(path))
    if _code(error) == sqlite3.SQLITE_CANTOPEN and not path.parent.is_dir():  # no wait mends that
        return StoreError(f"{path} cannot be opened: check that its directory exists")
    if remedy := _REMEDIES.get(_code(error)):
        return StoreUnavailable(f"the SQLite store {path} is unavailable ({error}): {remedy}")
    if _code(error) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
        return StoreError(f"{path} cannot be read ({error}): check the path, or restore a backup")
    return StoreError(f"the SQLite store {path} refused a statement: {error}")


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


# A child inherits SQLite's record of the file's locks but not the locks, so the parent could then
# delete the write-ahead log under it. No connection stays open across a fork.
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
_registry_lock = threading.RLock()
_paused: list[Connection] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for connection in list(_connections):
        connection.lock.acquire()
        _paused.append(connection)
        connection.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop().lock.release()
    _registry_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def create_private(path: Path) -> None:
    """Make an empty file that only its owner can read, unless there is one.

    SQLite gives -wal and -shm its mode. Any error is left for SQLite to meet and report.

    Closing a descriptor drops all of this process's locks on its file. So the file is made and
    closed under another name, before any connection can have locked it.
    """
    with contextlib.suppress(OSError):
        if path.exists():
            return
        target = os.path.realpath(path)
        descriptor, draft = tempfile.mkstemp(dir=Path(target).parent, prefix=".duly-")
        os.close(descriptor)
        try:
            os.link(draft, target)
        except OSError:  # another has made it, and then this fails too, or there are no hard links
            Path(target).touch(0o600, exist_ok=False)
        finally:
            Path(draft).unlink()
