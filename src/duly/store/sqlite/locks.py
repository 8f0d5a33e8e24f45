"""Keeps a SQLite file locked when other code in this process opens and closes it.

Closing any descriptor of a file drops all of the process's POSIX locks on that file, so a handler
that archives the store's folder takes SQLite's locks away unnoticed. Another process could then
delete the write-ahead log as if it were the last user, or write over a commit that is under way.

Linux also has locks that belong to one descriptor. These outlive the closing of any other, and
they conflict with POSIX locks, so a copy of SQLite's locks holds off every other user of SQLite.
Elsewhere, Duly takes the POSIX locks again around each write, and refuses if the log has gone.
The offsets are those in https://sqlite.org/walformat.html.
"""

import contextlib
import ctypes
import fcntl
import functools
import os
import secrets
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from duly.model.errors import StoreError

_IN_USE = (0x40000002, 510)  # of the database: whoever can lock these alone deletes the log
_INDEX_IN_USE = (128, 1)  # of the -shm file: whoever can lock this alone empties that file
_WRITING = (120, 1)  # of the -shm file
_Header = ctypes.c_char * 48  # of the -shm file, which every commit changes
_HEADER_SPAN = ctypes.c_size_t(ctypes.sizeof(_Header)), ctypes.c_int64(0)
_OFD_GETLK, _OFD_SETLK = 36, 37
_LINUX = sys.platform == "linux"

# `fcntl.fcntl` lets go of the GIL, and a writer would wait to get it back with the file locked.
_libc = ctypes.PyDLL(None, use_errno=True)
_fcntl = getattr(_libc, "fcntl64", _libc.fcntl)
_pread = getattr(_libc, "pread64", _libc.pread)


class WriteLockLost(StoreError):
    """Another process may have written since this transaction began, so it must not commit."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"this process opened and closed {path}-shm during the transaction, which dropped "
            "SQLite's write lock, so it cannot commit safely; roll it back and try again, and "
            "leave the store's files out of what you copy or archive"
        )


class _Lock(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_short),
        ("whence", ctypes.c_short),
        ("start", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("pid", ctypes.c_int),
    )


class FileLocks:
    """This process's hold on one file in WAL mode, shared by Duly's connections to it.

    Closing these descriptors would drop the locks of the user's own connections, so they stay
    open until nobody uses the file.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._database = os.open(path, os.O_RDONLY)
        self._index = -1
        self._users = 0
        self._lasting = False  # whether locks that belong to a descriptor work here
        self._log_was_deleted = False

    def release(self) -> None:
        """Call this just before closing a connection, so that the last one can remove the log."""
        with _registry_lock:
            if self._users:  # a forked child has none
                self._users -= 1
                if not self._users and self._lasting:
                    with contextlib.suppress(OSError):
                        self._restore()
                    self._set_lasting(fcntl.F_UNLCK)

    def check_log(self) -> None:
        """Refuse if the log may have been deleted while this process was using it."""
        if self._lasting:
            return
        with contextlib.suppress(OSError):  # another process is about to delete it
            self._restore()
            if self._index_is_current() and not self._log_was_deleted:
                return
        self._log_was_deleted = True
        raise self._deleted()

    def check_write_lock(self) -> None:
        """Refuse if an open write transaction has lost its lock."""
        self.check_log()
        if self._lasting and not self._holds(fcntl.F_WRLCK, _WRITING):
            raise WriteLockLost(self._path)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Keep other writers out until the end of the block, which commits an open transaction."""
        if not self._lasting:
            self.check_log()
            yield
            self.check_log()
            return
        header = self._header()
        self.check_write_lock()
        # SQLite's write lock would conflict with the copy. Two read locks keep writers out as well.
        try:
            try:
                _control(self._index, fcntl.F_SETLK, fcntl.F_RDLCK, _WRITING)
                _control(self._index, _OFD_SETLK, fcntl.F_RDLCK, _WRITING)
            except OSError:
                raise WriteLockLost(self._path) from None
            if self._header() != header:
                raise WriteLockLost(self._path)
            yield
        finally:
            _control(self._index, _OFD_SETLK, fcntl.F_UNLCK, _WRITING)

    def _acquire(self) -> None:
        if self._log_was_deleted:
            raise self._deleted()
        if not self._users:
            if not self._index_is_current():
                stale, self._index = self._index, os.open(f"{self._path}-shm", os.O_RDONLY)
                if stale >= 0:
                    os.close(stale)
            self._lasting = _LINUX and self._can_last()
            if self._lasting:
                self._set_lasting(fcntl.F_RDLCK)
        self._users += 1

    def _can_last(self) -> bool:
        """Some file systems and sandboxes lack such locks, or misreport who holds one."""
        spare = (2**20 + secrets.randbits(30), 1)
        try:
            _control(self._index, fcntl.F_SETLK, fcntl.F_RDLCK, spare)
            works = self._holds(fcntl.F_RDLCK, spare)
            _control(self._index, fcntl.F_SETLK, fcntl.F_UNLCK, spare)
        except OSError:
            return False
        return works

    def _set_lasting(self, kind: int) -> None:
        _control(self._index, _OFD_SETLK, kind, _INDEX_IN_USE)
        _control(self._database, _OFD_SETLK, kind, _IN_USE)

    def _restore(self) -> None:
        """Take again the POSIX locks that SQLite believes an open connection to have."""
        for descriptor, (start, length) in (self._database, _IN_USE), (self._index, _INDEX_IN_USE):
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, length, start)

    def _holds(self, kind: int, span: tuple[int, int]) -> bool:
        found = _control(self._index, _OFD_GETLK, fcntl.F_WRLCK, span)
        return bool(found.kind == kind and found.pid == os.getpid())

    def _header(self) -> bytes:
        header = _Header()
        _pread(self._index, header, *_HEADER_SPAN)
        return header.raw

    def _index_is_current(self) -> bool:
        try:
            named = Path(f"{self._path}-shm").stat()
        except FileNotFoundError:
            return False
        return self._index >= 0 and os.path.samestat(os.fstat(self._index), named)

    def _is_unused(self) -> bool:
        """The last connection of any process removes the -shm file."""
        return not (self._users or self._log_was_deleted or os.path.lexists(f"{self._path}-shm"))

    def _close(self) -> None:
        self._users = 0
        for descriptor in (self._database, self._index):
            with contextlib.suppress(OSError):
                os.close(descriptor)
        self._database = self._index = -1

    def _deleted(self) -> StoreError:
        return StoreError(
            f"the write-ahead log of {self._path} was deleted while this process used it, as "
            "happens after the process has opened and closed that file itself; restart the "
            "process, and leave the store's files out of what it copies or archives"
        )


@functools.lru_cache(maxsize=16)  # each commit asks for the same few
def _lock(kind: int, span: tuple[int, int]) -> _Lock:
    return _Lock(kind, os.SEEK_SET, *span)


def _control(descriptor: int, command: int, kind: int, span: tuple[int, int]) -> _Lock:
    lock = _lock(kind, span)
    if command == _OFD_GETLK:  # which writes its answer there
        lock = _Lock.from_buffer_copy(lock)
    if _fcntl(descriptor, command, ctypes.byref(lock)) < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return lock


_files: dict[tuple[int, int], FileLocks] = {}
_registry_lock = threading.RLock()


def hold(path: Path) -> FileLocks:
    """Keep the locks of a connection that has just read this file, until `release`."""
    found = path.stat()
    key = found.st_dev, found.st_ino
    with _registry_lock:
        for other in [each for each in _files if each != key and _files[each]._is_unused()]:
            _files.pop(other)._close()
        if key not in _files:
            _files[key] = FileLocks(os.path.realpath(path))
        locks = _files[key]
        locks._path = os.path.realpath(path)  # it may have been moved since it was last used
        locks._acquire()
        return locks


def _forget_in_child() -> None:
    """A child that kept the descriptors would keep its parent's locks after the parent's death."""
    global _registry_lock
    _registry_lock = threading.RLock()
    while _files:
        _files.popitem()[1]._close()


os.register_at_fork(after_in_child=_forget_in_child)
