"""The command line loads only the command that is asked for."""

import subprocess
import sys

from duly.cli.program import GROUPS, load
from tests.support.commands import run_duly


def test_the_table_names_every_command_of_each_group():
    assert {group: tuple(load(group)) for group in GROUPS} == {
        group: tuple(words) for group, words in GROUPS.items()
    }


def test_a_mistyped_command_is_matched_to_one_that_is_not_loaded():
    done = run_duly("inspct")
    assert done.returncode == 2
    assert "'inspect'" in done.stderr


def imported_by(*arguments):
    """What the command prints, and the modules that it has imported when it ends."""
    source = (
        "import atexit, sys; from duly.cli import main; "
        "atexit.register(lambda: print(*sys.modules)); main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", source, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    output, _, modules = done.stdout.rstrip().rpartition("\n")
    return output, set(modules.split())


def test_help_lists_every_command_without_importing_the_engine():
    output, loaded = imported_by("--help")
    assert [word for words in GROUPS.values() for word in words if f" {word} " not in output] == []
    assert loaded & {"duly.engine", "duly.store", "asyncio", "opentelemetry"} == set()


def test_a_command_imports_no_other_group_and_nothing_heavy(tmp_path):
    store = f"sqlite:///{tmp_path}/empty.db"
    assert run_duly("migrate", "--store", store).returncode == 0
    _, loaded = imported_by("list", "--store", store)
    groups = {f"duly.cli.{group.partition(':')[0]}" for group in GROUPS}
    assert loaded & groups == {"duly.cli.operations.find"}
    libraries = {
        "aiohttp",
        "asyncpg",
        "cryptography",
        "redis",
        "rich.console",
        "starlette",
        "uvicorn",
    }
    assert loaded & {"duly.engine.app", "duly.engine.declare.spec", "duly.model.codec"} == set()
    assert loaded & {*libraries, "duly.delivery", "duly.manifest", "duly.seasons"} == set()
