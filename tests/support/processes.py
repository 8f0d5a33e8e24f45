"""Real Python processes for a test, none of which outlives it."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.support.waiting import until


class Process(subprocess.Popen):
    """Leads a process group of its own, and writes both of its streams to one file."""

    def __init__(self, arguments, log, environment):
        self.log = log
        with log.open("wb") as stream:
            super().__init__(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                cwd=log.parent,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | environment,
                start_new_session=True,
            )

    @property
    def alive(self):
        return self.poll() is None

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    async def says(self, text):
        await until(lambda: text in self.output, f"{text!r} in {self.log.name}")

    async def exit_code(self):
        await until(lambda: not self.alive, f"the process of {self.log.name} to exit")
        return self.returncode

    async def stop(self):
        """Ask for a graceful shutdown, and return the exit code."""
        self.terminate()
        return await self.exit_code()

    def freeze(self):
        """Return once every thread has stopped. `backend.freeze` picks a harmless moment."""
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def destroy(self):
        """Kill it and its children, and return once it is gone."""
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()


class Processes(contextlib.AbstractContextManager):
    """On leaving, kills what still runs and prints all output, which pytest shows on failure."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def python(self, *arguments, **environment):
        log = self._folder / f"process-{len(self._started)}.log"
        self._started.append(Process(arguments, log, {k: str(v) for k, v in environment.items()}))
        return self._started[-1]

    def __exit__(self, *_):
        for process in self._started:
            process.destroy()
            print(f"--- {process.log.name}, exit {process.returncode}\n{process.output[-4000:]}")
