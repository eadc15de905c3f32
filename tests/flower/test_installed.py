"""Installed outside the checkout, two runs at once, with every Python process watched."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

WATCH = """
import os, sys

def watch(event, args):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(args[1], tuple)):
        host = args[0] if event == "socket.getaddrinfo" else args[1][0]
        if host not in (None, "", "localhost", "127.0.0.1", "::1", os.uname().nodename):
            print(host, file=open(os.environ["CALLS"], "a"), flush=True)
            raise OSError("refused by the test")

sys.addaudithook(watch)
print("watching", file=open(os.environ["CALLS"], "a"), flush=True)
"""


def test_a_wheel_runs_anywhere_twice_at_once_and_calls_nobody(tmp_path, command, read_run, quick):
    site, root = tmp_path / "site", Path(__file__).parents[2]
    code, log = command(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=root
    )
    assert code == 0, log
    [wheel] = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, site, "zip")
    (site / "sitecustomize.py").write_text(WATCH)
    quiet = ("FLWR_TELEMETRY_ENABLED", "FLWR_DISABLE_UPDATE_CHECK", "RAY_USAGE_STATS_ENABLED")
    env = {key: value for key, value in os.environ.items() if key not in quiet}
    env |= {"PYTHONPATH": str(site), "CALLS": str(tmp_path / "calls")}
    env |= {"FEDQUAD_CACHE": str(tmp_path / "cache")}
    where = "from fedquad_flwr.config.compose import CONF; print(CONF)"
    assert str(site) in command(sys.executable, "-c", where, env=env, cwd=tmp_path)[1]

    both = [subprocess.Popen(["fedquad", "train", *quick], env=env, cwd=tmp_path) for _ in range(2)]
    assert [process.wait(300) for process in both] == [0, 0]
    one, other = map(read_run, (tmp_path / "outputs").iterdir())
    assert one.model == other.model
    calls = (tmp_path / "calls").read_text().split()
    assert set(calls) == {"watching"} and len(calls) > 5
