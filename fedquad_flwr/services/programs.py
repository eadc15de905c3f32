"""The programs that a server or a site keeps running."""

import logging
import os
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress

log = logging.getLogger(__name__)

LONGEST_PAUSE = 15.0  # seconds between starts of a program that keeps ending
SETTLED_AFTER = 30.0  # seconds of running, after which the pauses begin anew


def python_module(name: str, *arguments: object) -> list[str]:
    """With -P, no file in the working directory stands in for an installed module."""
    return [sys.executable, "-P", "-m", name, *map(str, arguments)]


def prepare_environment() -> None:
    """For this process and the programs that it starts. Flower reads it on import."""
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    # Flower starts its helpers by name, and a service manager activates no virtual environment.
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), path])
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [exempt, "127.0.0.1", "localhost"]))


def exit_on_sigterm() -> None:
    """A service manager's request to stop is no failure."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


class Program:
    """`name` is for the log. On `stop`, the program has `grace` seconds before it is killed."""

    def __init__(self, name: str, command: list[str], grace: float) -> None:
        self.name, self.has_run = name, False
        self._command = python_module("fedquad_flwr.services.keeper", grace, *command)
        self._keeper: subprocess.Popen[bytes] | None = None
        self._pause = self._started = self._next_start = 0.0

    def is_running(self) -> bool:
        if self._keeper and (code := self._keeper.poll()) is not None:
            self.stop()
            settled = time.monotonic() - self._started > SETTLED_AFTER
            self._pause = 0.0 if settled else min(2 * self._pause or 1, LONGEST_PAUSE)
            self._next_start = time.monotonic() + self._pause
            log.warning("%s has ended with status %d, and will be started again", self.name, code)
        return self._keeper is not None

    def is_due(self) -> bool:
        return not self.is_running() and time.monotonic() >= self._next_start

    def start(self) -> None:
        # In a session of its own, Ctrl-C reaches only the supervisor, which stops things in order.
        self._keeper = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, start_new_session=True
        )
        self._started, self.has_run = time.monotonic(), True

    def stop(self) -> None:
        if keeper := self._keeper:
            keeper.communicate()  # closes the pipe, and waits
            with suppress(ProcessLookupError, PermissionError):  # unless the keeper was killed
                os.killpg(keeper.pid, signal.SIGKILL)
            self._keeper = None
