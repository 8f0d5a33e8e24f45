"""Marks a failure during which the machine's clock was set, so that pytest runs that test again.

A virtual machine that is paused, as for a snapshot, wakes with its clock many seconds ahead. The
stores' clocks follow, so every lease ends and every wait is over: Duly is then right to repeat an
attempt that a test expects once. No other failure is ever run again; see `--only-rerun`.
"""

from time import monotonic, time

import pytest

_LEAST_STEP = 0.5
_OFFSET = pytest.StashKey[float]()


class ClockWasSet(Exception):
    """The cause is the failure itself."""


def _offset():
    return time() - monotonic()


def _watching(item):
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as failure:
        if abs(step := _offset() - item.stash[_OFFSET]) >= _LEAST_STEP:
            raise ClockWasSet(f"the machine's clock moved by {step:+.1f} s") from failure
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    item.stash[_OFFSET] = _offset()
    return (yield from _watching(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _watching(item))
