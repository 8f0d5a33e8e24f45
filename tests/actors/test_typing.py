import subprocess
import sys


def test_mypy_knows_an_actors_messages_and_answers(pytestconfig):
    command = ["mypy", "--strict", "--follow-imports=silent", "--explicit-package-bases"]
    cache = f"--cache-dir={pytestconfig.cache.mkdir('mypy')}"
    done = subprocess.run(
        [sys.executable, "-m", *command, cache, "tests/actors/typed_usage.py"],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
