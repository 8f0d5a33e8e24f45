"""Marks as `quick` the tests that start no process, and so need no server and no browser.

It follows the names in a test, its parameters and its fixtures through the code under tests/, and
looks for a way to start a process. Where that misses one, the test fails as it starts it.
It also puts the `long` tests first and the quick ones last, so that parallel workers end together.
"""

import functools
import inspect
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

_TESTS = str(Path(__file__).parents[1])
_STARTERS = {"subprocess", "multiprocessing", "fork", "ProcessPoolExecutor"}
_STARTERS |= {"create_subprocess_exec", "create_subprocess_shell"}
_STARTERS |= {"async_playwright", "sync_playwright"}
# A parameter with such a name picks a server, through `request.getfixturevalue`.
_SERVERS = ("postgres", "redis", "etcd")
_STARTING = [(subprocess.Popen, "__init__"), (os, "fork"), (os, "posix_spawn"), (os, "system")]
_ADVICE = "this test counts as quick, but {}; mark it with @pytest.mark.starts_process"


def _is_ours(thing):
    module = sys.modules.get(thing.__module__) if inspect.isclass(thing) else thing
    scope = thing.__globals__ if inspect.isfunction(thing) else getattr(module, "__dict__", {})
    return (scope.get("__file__") or "").startswith(_TESTS)


def _names(code):
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


@functools.cache
def _mentions(thing):
    """The names in a function of the tests, and the functions and classes that they stand for."""
    if inspect.isclass(thing):
        return set(), [*thing.__bases__, *vars(thing).values()]
    names = _names(thing.__code__)
    found = [thing.__globals__[name] for name in names if name in thing.__globals__]
    modules = [each for each in found if type(each) is types.ModuleType and _is_ours(each)]
    return names, found + [vars(each).get(name) for each in modules for name in names]


def _starts_process(things):
    """It goes by `type`, since `isinstance` would wake lazy objects, such as Django's settings."""
    left, seen = list(things), set()
    while left:
        thing = left.pop()
        if type(thing) in (types.FunctionType, types.MethodType, staticmethod, classmethod):
            thing = inspect.unwrap(getattr(thing, "__func__", thing))
        elif type(thing) is functools._lru_cache_wrapper:
            thing = thing.__wrapped__
        is_code = issubclass(type(thing), (types.FunctionType, type))
        if is_code and thing not in seen and _is_ours(thing):
            seen.add(thing)
            names, more = _mentions(thing)
            if names & _STARTERS:
                return True
            left += more
    return False


@functools.cache
def _function_starts_process(function):
    return _starts_process([function])


def _fixture_starts_process(item, names):
    definitions = (item.session._fixturemanager.getfixturedefs(name, item) for name in names)
    return any(_function_starts_process(each[-1].func) for each in definitions if each)


def _picks_server(parameters):
    return any(isinstance(each, str) and each in _SERVERS for each in parameters)


def _is_quick(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return not (
        item.get_closest_marker("starts_process")
        or _picks_server(parameters)
        or _function_starts_process(item.function)
        or _starts_process(parameters)
        or _fixture_starts_process(item, _with_server_fixtures(item.fixturenames))
    )


def _with_server_fixtures(names):
    """`postgres_dsn` and `redis_url` ask for their server only if the environment names none."""
    servers = {"postgres_dsn": "postgres_server", "redis_url": "redis_server"}
    return [*names, *(servers[name] for name in names if name in servers)]


def _refuse_process(*_, **__):
    pytest.fail(_ADVICE.format("starts a process"))


def pytest_configure(config):
    for marker in (
        "quick: starts no process; set by tests/support/quick.py",
        "starts_process: is not quick, though its code does not show it",
        "long: takes ten seconds or more, and so goes first",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc):
    """Under `-m quick`, do not build the two thousand cases on servers only to drop them."""
    yield
    if metafunc.config.option.markexpr == "quick":
        cases = metafunc._calls
        metafunc._calls = [it for it in cases if not _picks_server(it.params.values())] or cases


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_quick(item):
            item.add_marker("quick")
    items.sort(key=_turn)


def _turn(item):
    """Going by a file's name mixes the folders that mostly wait with those that keep a core busy."""
    return not item.get_closest_marker("long"), _marked_quick(item), item.path.name


def _marked_quick(item):
    return item.get_closest_marker("quick") is not None


def _guarded(item):
    if not _marked_quick(item):
        return (yield)
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in _STARTING:
            patch.setattr(owner, name, _refuse_process)
        result = yield
    # A server that an earlier test has started comes without a new process.
    if _fixture_starts_process(item, item._request.fixturenames):
        pytest.fail(_ADVICE.format("asks for a server"))
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from _guarded(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _guarded(item))
