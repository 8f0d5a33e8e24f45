"""The plugins that keep the suite fast change nothing that a test could see."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import atexit, os, sys, threading, time
atexit.register(print, "atexit")
threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
print(__name__, sys.argv, sys.path[:2], os.getcwd(), os.getppid(), os.environ["WORD"], input())
print("apart", file=sys.stderr)
sys.exit(7)
"""
UNTIDY = """
import os, sys
class Last:
    def __del__(self):
        print("dropped", os.sep)
last, file = Last(), open(os.dup(2), "w")
file.write("never closed")
print("buffered")
"""
HIDDEN = """
import importlib

def test_plain():
    pass

def test_hidden():
    importlib.import_module("subprocess").run(["true"])
"""


@pytest.mark.parametrize("how", [["-c", PROGRAM], ["-m", "program"], ["program.py"]])
def test_a_fork_does_what_a_new_interpreter_does(how, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(**more):
        done = subprocess.run(
            [sys.executable, *how, "word"],
            cwd=tmp_path,
            env=os.environ | {"WORD": "set", "PYTHONPATH": str(ROOT)} | more,
            input="typed\n",
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout, done.stderr

    assert run() == run(PYTHONHASHSEED="12345")
    assert run()[::2] == (7, "apart\n")


@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "sys.exit('why')", "os.close(1)"])
def test_a_fork_ends_as_a_new_interpreter_does(ending):
    def run(**more):
        env = os.environ | {"PYTHONUNBUFFERED": ""} | more
        command = [sys.executable, "-c", UNTIDY + ending]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    forked = run()
    assert forked == run(PYTHONHASHSEED="12345")
    assert "never closed" in forked[2]


def test_a_fork_takes_signals_as_a_child():
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]) as child:
        child.send_signal(signal.SIGSTOP)
        assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
        child.kill()
    assert child.returncode == -signal.SIGKILL


def test_a_fork_never_hides_another_copy_of_duly(tmp_path):
    (tmp_path / "duly.py").write_text("print('the other one')")
    output = subprocess.check_output([sys.executable, "-c", "import duly"], cwd=tmp_path)
    assert output == b"the other one\n"


def test_a_quick_test_that_starts_a_process_fails(tmp_path):
    (tmp_path / "test_it.py").write_text(HIDDEN)
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "-mquick", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout
    assert "counts as quick, but starts a process" in done.stdout
