"""The programs that tests need, fetched from conda-forge when the machine lacks them."""

import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path


class NotInstalled(Exception):
    """A program cannot be had. The message says how to get it."""


@functools.cache
def program(name, package=None):
    """The path of a program. Its conda-forge package has the same name, unless one is given."""
    package = package or name
    if found := shutil.which(name):
        return Path(found)
    with installing():
        output = "" if fetched(package, name) else fetch(package)
        if found := fetched(package, name):
            return found
    raise NotInstalled(f"no {name}: put it on PATH, or install micromamba to fetch it\n{output}")


@contextlib.contextmanager
def installing():
    """Parallel test processes take turns, so none installs twice or finds half a package."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def fetched(package, name):
    """The path of a program that this user has fetched, or None."""
    prefix = _prefix(package)
    path = prefix / "bin" / name
    return path if path.exists() and prefix.stat().st_uid == os.getuid() else None


def fetch(package):
    """Try to install a package, and return the end of what the installer said."""
    if not shutil.which("micromamba"):
        return ""
    command = ("micromamba", "create", "-y", "-p", _prefix(package), "-c", "conda-forge", package)
    return run(*command).stdout[-1000:]


def run(*command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def _prefix(package):
    # Not in the checkout, which `nobody` may be unable to enter.
    return Path(tempfile.gettempdir(), f"duly-{package}-{os.getuid()}")
