"""No program outlives its supervisor, and the systemd units are sound."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fedquad_flwr.services.gate import account_of

DEPLOY = Path(__file__).parents[2] / "deploy"

# It ignores SIGTERM, and has a child in another session, as Flower's SuperLink does.
STUBBORN = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"], start_new_session=True)
print("started", flush=True)
time.sleep(600)
"""
SUPERVISOR = f"""
import sys, time
from fedquad_flwr.services.programs import Program
program = Program("It", [sys.executable, "-c", {STUBBORN!r}], grace=0.2)
program.start()
time.sleep(600)
"""


def test_nothing_outlives_a_killed_supervisor():
    with subprocess.Popen([sys.executable, "-c", SUPERVISOR], stdout=subprocess.PIPE) as supervisor:
        assert supervisor.stdout.readline() == b"started\n"
        assert len(psutil.Process(supervisor.pid).children(recursive=True)) == 3
        supervisor.send_signal(signal.SIGKILL)
        supervisor.communicate(timeout=60)  # the pipe ends when the last of them has


@pytest.mark.skipif(sys.platform != "linux", reason="the server needs Linux")
def test_a_connection_has_an_account_only_while_it_is_open():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = listener.getsockname()
        with socket.create_connection(server) as connection:
            client = connection.getsockname()
            assert account_of(client, server) == os.geteuid()
        assert account_of(client, server) is None


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_units_pass_systemds_check(tmp_path, command):
    units = [tmp_path / f"fedquad-{role}.service" for role in ("server", "site")]
    for unit in units:
        text = (DEPLOY / unit.name).read_text()
        unit.write_text(text.replace("/opt/fedquad/bin/fedquad", shutil.which("fedquad")))
    assert command("systemd-analyze", "verify", *units) == (0, "")
