"""Faults of a simulation on real Ray."""

import os
import random
import re
import signal
import subprocess
import time

import pytest


def all_end(offspring, seconds):
    deadline = time.monotonic() + seconds
    while offspring() and time.monotonic() < deadline:
        time.sleep(0.1)
    return not offspring()


def test_a_killed_worker_then_ctrl_c_then_resume(
    tmp_path, command, read_run, drive, quick, offspring
):
    settings = [*quick, "method=moon", "server=momentum", "participation=0.2", "rounds=25"]
    process = subprocess.Popen(
        ["fedquad", "train", *settings, "runtime.nodes=40", "output=run"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background jobs ignore Ctrl-C, and hand that down.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    log = ""
    for line in process.stderr:
        log += line
        if line.startswith("round  2/"):
            workers = [each for each in offspring() if "ClientAppActor" in "".join(each.cmdline())]
            workers[0].kill()
        if line.startswith("round  6/"):
            os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 130 and "Traceback" not in log, log
    assert "a Ray worker died" in log and "can be resumed" in log
    assert all_end(offspring, 20)
    run = read_run(tmp_path / "run")
    assert run.summary["status"] == "failed" and len(run.lines) < 25

    code, log = command("fedquad", "resume", "run", cwd=tmp_path)
    assert code == 0, log
    assert run.model == drive(*settings).model
    assert [line["round"] for line in run.lines] == list(range(1, 26))
    assert not any(line["missing"] for line in run.lines)


@pytest.mark.slow
@pytest.mark.parametrize("method", [("method=fedquad",), ("method=moon", "server=momentum")])
def test_kill_9_of_the_real_command(tmp_path, command, read_run, drive, quick, offspring, method):
    """Each kill comes at a random moment after a life's first round."""
    settings, rng = [*quick, *method, "rounds=150"], random.Random(1)
    words, run = ["fedquad", "train", *settings, "output=run"], read_run(tmp_path / "run")
    for _ in range(20):
        process = subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        assert any(line.startswith("round") for line in process.stderr)
        time.sleep(rng.uniform(0, 0.12))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        words = ["fedquad", "resume", "run"]
    assert command(*words, cwd=tmp_path)[0] == 0
    assert run.model == drive(*settings).model
    assert [line["round"] for line in run.lines] == list(range(1, 151))
    assert all_end(offspring, 120)  # two of Ray's agents first try to report the death


def test_sigterm_on_one_core_with_long_paths(tmp_path, read_run, quick, offspring):
    """As a cluster's scheduler runs a job and ends it. One test, since Ray is slow to start."""
    scratch, home = (tmp_path / f"{name} é,{'x' * 120}" for name in ("scratch", "home"))
    scratch.mkdir(), home.mkdir()
    core = min(os.sched_getaffinity(0))
    process = subprocess.Popen(
        ["fedquad", "train", *quick, "rounds=5000", "eval.every=0", "output=run"],
        cwd=home,
        env=os.environ | {"TMPDIR": str(scratch), "HOME": str(home)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
    )
    log, commands = [], []
    for line in process.stderr:
        log.append(line)
        if line.startswith("round") and not commands:
            commands = [word for each in offspring() for word in each.cmdline()]
            process.terminate()
    assert process.wait(60) == 143, log
    assert "interrupted" in log[-1] and "can be resumed" in log[-1]
    assert not re.search("SIGTERM|Traceback|PC: @", "".join(log).replace(str(tmp_path), "")), log
    assert read_run(home / "run").summary["status"] == "failed" and all_end(offspring, 20)
    [resources] = (word for word in commands if word.startswith("--static_resource_list"))
    assert re.search(r"CPU,(\d+)", resources)[1] == "1"
    assert list(scratch.glob("ray/session_*/logs/raylet.out"))
