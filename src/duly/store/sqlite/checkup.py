"""The checks that only a SQLite store can make."""

import contextlib
import re
import shutil
import sqlite3
from functools import partial
from pathlib import Path

from duly.store.checkup import CheckResult, Checkup, ok, problem, spell_bytes, warning
from duly.store.sqlite.store import SqliteStore

_MOUNTS = Path("/proc/self/mounts")
_IN_MEMORY = ("tmpfs", "ramfs")
_REMOTE = ("nfs", "cifs", "smb", "9p", "ceph", "lustre", "fuse.sshfs", "fuse.glusterfs")
_LONGEST_LOG = 256 * 10**6


async def checkup(store: SqliteStore) -> Checkup:
    """Describe the file."""
    path = store.path.resolve()
    checks = {
        "durability": partial(_durability, store, path),
        "rights": partial(_rights, path),
        "transactions": partial(_transactions, path),
    }
    room = shutil.disk_usage(path.parent).free
    return Checkup(f"SQLite {sqlite3.sqlite_version}", None, room, checks)


async def _durability(store: SqliteStore, path: Path) -> CheckResult:
    system = _file_system(path)
    if system in _IN_MEMORY:
        return problem(f"the file is on {system}, which a restart empties", "move it to a disk")
    if system.startswith(_REMOTE):
        return problem(
            f"the file is on {system}, where SQLite's locks do not hold",
            "move it to a local disk, or use PostgreSQL",
        )
    [(mode,)] = await store.select("PRAGMA journal_mode")
    if mode != "wal":
        return problem(f"journal_mode is {mode}, so readers stop commits", "run `duly migrate`")
    return ok("every commit is synced")


def _file_system(path: Path) -> str:
    """The kind that a file is on, or "" where the system does not list its mounts."""
    kinds: dict[Path, str] = {}
    with contextlib.suppress(OSError):
        for line in _MOUNTS.read_text(errors="surrogateescape").splitlines():
            _, place, kind, *_ = line.split(" ")
            kinds[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place))] = kind
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), "")


async def _rights(path: Path) -> CheckResult:
    if path.stat().st_mode & 0o006:
        return warning("any user of this machine can open the file", f"run `chmod o-rw {path}*`")
    return ok("the file is closed to other users")


async def _transactions(path: Path) -> CheckResult:
    size = 0
    with contextlib.suppress(FileNotFoundError):
        size = Path(f"{path}-wal").stat().st_size
    found = f"the write-ahead log has {spell_bytes(size)}"
    if size > _LONGEST_LOG:
        return warning(
            f"{found}, as when a reader keeps a transaction open",
            "end that one, and run `PRAGMA wal_checkpoint(TRUNCATE)`",
        )
    return ok(found)
