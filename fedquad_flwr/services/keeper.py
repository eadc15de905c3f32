"""`python -m fedquad_flwr.services.keeper GRACE COMMAND...` ties a program to its supervisor.

The keeper's standard input is a pipe from the supervisor, which closes even if that is killed.
The program then gets SIGTERM and GRACE seconds, and all that it started is killed. The same
happens to whatever it leaves behind when it ends by itself.
"""

import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil


def keep(grace: float, command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    program = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    # Flower gives some children a session of their own, so a process group would miss them.
    family = [psutil.Process(program.pid)]
    try:
        while program.poll() is None and not select.select([sys.stdin], [], [], 0.5)[0]:
            family = _with_descendants(family)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        family = _with_descendants(family)
        if grace:
            program.terminate()
            with suppress(subprocess.TimeoutExpired):
                program.wait(grace)
        for process in _with_descendants(family):
            with suppress(psutil.Error):
                process.kill()
    code = program.wait()
    return 128 - code if code < 0 else code


def _with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Those that still run and all below them, parents first."""
    found: list[psutil.Process] = []
    for process in processes:
        if process not in found and process.is_running():
            with suppress(psutil.Error):
                found += [process, *process.children(recursive=True)]
    return found


if __name__ == "__main__":
    sys.exit(keep(float(sys.argv[1]), sys.argv[2:]))
