"""What both moves share: the reader's terminal, and applications that run in the background."""

import os
import signal
import subprocess
import threading
import time
from abc import ABC, abstractmethod

import pages

# MirrorMaker's own timers take two minutes of this.
DEADLINE_S = 360


def until(what, read, is_right=bool):
    """Returns the first right value of `read()`."""
    deadline = time.monotonic() + DEADLINE_S
    while not is_right(value := read()):
        assert time.monotonic() < deadline, f"waited for {what}, and last saw {value!r:.1000}"
        time.sleep(0.5)
    return value


def crash_and_restart(cluster, node):
    node.check_alive()
    node.stop(signal.SIGKILL)
    cluster.await_leaders(cluster.others(node))
    cluster.start()


class Terminal:
    """Runs a page's commands, with the test's addresses in place of the examples'."""

    def __init__(self, directory, binary):
        self.directory, self.programs = directory, directory / "bin"
        self.programs.mkdir(parents=True)
        (self.programs / "geminga").symlink_to(binary)
        self.variables = {"PATH": f"{self.programs}:{os.environ['PATH']}"}
        self.addresses = {}

    def log_in(self, node):
        """Aims the `geminga` command at a broker, with the broker's token."""
        self.variables |= node.variables() | {"GEMINGA_TOKEN": node.token}

    def run(self, script):
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", pages.filled_in(script, self.addresses)],
            cwd=self.directory,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE_S,
            check=False,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout


class Application(ABC):
    """A client in a thread, which can be stopped, and started again at another broker."""

    def __init__(self):
        self.stopping = threading.Event()
        self._thread = self._failure = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @abstractmethod
    def run(self, *settings):
        """Works until `stopping` is set, and then closes its client."""

    def start(self, *settings):
        def run():
            try:
                self.run(*settings)
            except Exception as failure:  # noqa: BLE001 - `check` raises it in the test's thread.
                self._failure = failure

        self.stop()
        self.stopping.clear()
        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def stop(self):
        if self._thread:
            self.stopping.set()
            self._thread.join(DEADLINE_S)
            assert not self._thread.is_alive()
            self._thread = None
        self.check()

    def check(self):
        if self._failure:
            raise self._failure

    def await_more(self, values, count):
        """Waits until one of the application's lists has grown by `count`."""
        goal = len(values) + count
        until(f"{count} more messages", lambda: self.check() or len(values) >= goal)
