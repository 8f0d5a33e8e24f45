import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = """
import time
from tests.support import clock_steps

runs = []

async def test_stepped():
    runs.append("stepped")
    clock_steps.time = lambda: time.time() + 12
    assert runs.count("stepped") == 2

async def test_plain():
    runs.append("plain")
    assert runs.count("plain") == 2
"""


def test_only_a_failure_across_a_step_of_the_clock_is_run_again(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1 failed, 1 passed, 1 rerun" in done.stdout
    assert "::test_plain - " in done.stdout
