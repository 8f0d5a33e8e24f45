import subprocess
import sys

import pytest


@pytest.mark.long
def test_mypy_knows_the_types_that_go_in_and_come_out(pytestconfig):
    """Most of its time goes to reading Duly, so one run checks every file, in the linter's cache."""
    files = pytestconfig.rootpath.glob("tests/*/typed_*.py")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--explicit-package-bases", *files],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
