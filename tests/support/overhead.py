"""Cuts what every test pays: for syncs to disk, for compiling, and for collecting garbage."""

import contextlib
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from _pytest.assertion import rewrite
from _pytest.unraisableexception import gc_collect_iterations_key

from duly.engine.support.garbage import lasting
from tests.support.postgres import Daemon, PostgresServer

_MEMORY = Path("/dev/shm")
_ROOM = 6 * 2**30
# Each connection to PostgreSQL is a process, whose heap would grow and shrink in small steps.
_ROOMY_HEAP = "glibc.malloc.top_pad=4194304:glibc.malloc.trim_threshold=67108864"
_ROOT = Path(__file__).parents[2]


def _memory_serves():
    """A container's is often small, or may not hold programs."""
    if sys.platform != "linux" or not os.access(_MEMORY, os.W_OK):
        return False
    return shutil.disk_usage(_MEMORY).free > _ROOM and not os.statvfs(_MEMORY).f_flag & os.ST_NOEXEC


def pytest_addoption(parser):
    parser.addoption("--on-disk", action="store_true", help="keep temporary files out of memory")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    PostgresServer.variables = {"GLIBC_TUNABLES": _ROOMY_HEAP}
    if _memory_serves() and not config.option.on_disk:
        Daemon.parent = _MEMORY
        if not config.option.basetemp:
            folder = config.option.basetemp = tempfile.mkdtemp(prefix="duly-", dir=_MEMORY)
            config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    config.stash[gc_collect_iterations_key] = 1  # at the end, where pytest would collect five times
    if hasattr(config, "workerinput") and sys.platform == "linux":
        # A thread that wakes waits its turn, which saves a third of the switches between them.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _compile_share(config):
    """In a new checkout, each worker would compile every test file. This has it do a share."""
    worker = config.workerinput
    first, step = int(worker["workerid"].removeprefix("gw")), worker["workercount"]
    for source in sorted(_ROOT.glob("tests/**/test_*.py"))[first::step]:
        cached = rewrite.get_cache_dir(source) / (source.stem + rewrite.PYC_TAIL)
        if rewrite.try_makedirs(cached.parent) and not cached.exists():
            with contextlib.suppress(SyntaxError):  # collecting the file reports it
                stamp, code = rewrite._rewrite_test(source, config)
                rewrite._write_pyc(config.stash[rewrite.assertstate_key], code, stamp, cached)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Keep all that the tests import out of the collector's rounds."""
    gc.set_threshold(20_000, 10, 50)
    with lasting():
        if hasattr(session.config, "workerinput"):
            _compile_share(session.config)
        return (yield)
