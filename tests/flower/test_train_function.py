"""`fedquad_flwr.train`, as scripts and notebooks call it."""

import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedquad_flwr
from fedquad_flwr import FedQuadError

# It has no main guard.
SCRIPT = """
import sys, fedquad_flwr
print("the script began", flush=True)
try:
    fedquad_flwr.train(sys.argv[1:])
except KeyboardInterrupt:
    print("the script goes on")
"""
NETWORK = """
from torch import nn
class Net(nn.Sequential):
    def __init__(self, channels, size):
        super().__init__(nn.Flatten(), nn.Linear(channels * size * size, 32))
"""


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "fedquad_flwr", "flwr", "ray")]
    return (
        [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        dict(os.environ),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    )


def test_a_run_from_a_thread_is_the_commands_and_changes_nothing(
    tmp_path, monkeypatch, quick, drive, read_run, capsys
):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/callers_own.py").write_text(NETWORK)
    monkeypatch.syspath_prepend(tmp_path / "code")
    own = "model.backbone=callers_own.Net"
    monkeypatch.chdir(tmp_path)
    before = process_state()
    with ThreadPoolExecutor() as threads:
        run = threads.submit(fedquad_flwr.train, [*quick, own, "output=my run é"]).result()
    assert process_state() == before and "round 2/2" in capsys.readouterr().err
    stored = read_run(tmp_path / "my run é")
    assert (run.path, run.summary, run.metrics) == (stored.path, stored.summary, stored.lines)
    assert stored.model == drive(own).model
    assert run.model.predict([np.zeros((8, 8), np.uint8)])[0].label in run.summary["classes"]

    assert fedquad_flwr.train(["resume=my run é", own]) == run
    with pytest.raises(FedQuadError, match="already holds a run"):
        fedquad_flwr.train([*quick, "output=my run é"])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["roundz=3"], "there is no setting .*roundz"),
        ("rounds=3", "takes a list of overrides"),
        ([3], "takes a list of overrides"),
    ],
)
def test_bad_overrides_raise(overrides, words):
    with pytest.raises(FedQuadError, match=words):
        fedquad_flwr.train(overrides)


def test_a_process_that_dies_raises(monkeypatch):
    monkeypatch.setattr("fedquad_flwr.api._PROGRAM", "input(); raise SystemExit(9)")
    with pytest.raises(FedQuadError, match="exit code 9"):
        fedquad_flwr.train([])


def test_a_script_needs_no_main_guard(tmp_path, command):
    (tmp_path / "script.py").write_text(SCRIPT)
    _, log = command(sys.executable, "script.py", "rounds=-1", cwd=tmp_path)
    assert log.count("the script began") == 1 and "FedQuadError: rounds" in log, log


@pytest.mark.slow
def test_ctrl_c_stops_the_run_and_reaches_the_script(tmp_path, quick, read_run, offspring):
    (tmp_path / "script.py").write_text(SCRIPT)
    process = subprocess.Popen(
        [sys.executable, "script.py", *quick, "rounds=5000", "output=run"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    log = ""
    for line in process.stdout:
        log += line
        if line.startswith("round    2/"):
            os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 0 and log.endswith("the script goes on\n"), log
    assert "can be resumed" in log and "Traceback" not in log
    assert read_run(tmp_path / "run").summary["status"] == "failed"


def test_importing_the_package_loads_no_library(command):
    loaded = "print(*{'torch', 'numpy', 'flwr', 'ray', 'hydra'} & set(sys.modules))"
    program = f"import sys, fedquad_flwr.flower; fedquad_flwr.train; {loaded}"
    assert command(sys.executable, "-c", program) == (0, "\n")
