import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fedquad_flwr.errors import FedQuadError

MOON = ("method=moon", "server=momentum", "clients=12", "participation=0.25", "local.epochs=1")


def timeless(run):
    return [{k: v for k, v in line.items() if "seconds" not in k} for line in run.lines]


@pytest.mark.parametrize("settings", [MOON, ("method=scaffold", "server=adam")])
def test_going_on_to_more_rounds_gives_the_unbroken_runs_bits(drive, tiny, settings):
    settings = [*tiny, *settings]
    short = drive(*settings, "rounds=2")
    longer = drive(f"resume={short.path}", "rounds=5", "runtime.nodes=3")
    whole = drive(*settings, "rounds=5")
    assert longer.model == whole.model and longer.summary["rounds"] == 5
    assert [line["loss"] for line in longer.lines] == [line["loss"] for line in whole.lines]
    trained = {client for line in whole.lines for client in line["clients"]}
    assert len(list((longer.path / "clients").iterdir())) == len(trained)


@pytest.mark.parametrize(
    ("override", "said"),
    [("seed=3", "seed is 0"), ("method=fedavg", "method.name"), ("rounds=1", "2 are done")],
)
def test_what_would_mix_two_runs_is_refused(drive, tiny, override, said):
    run = drive(*tiny)
    with pytest.raises(FedQuadError, match=said):
        drive(f"resume={run.path}", override)
    assert run.summary["status"] == "finished" and len(run.lines) == 2


def test_a_full_disk_at_any_write_loses_nothing(drive, tiny, monkeypatch, tmp_path):
    settings, fsync = (*tiny, *MOON, "rounds=3"), os.fsync
    whole = drive(*settings)
    for writes in (3, 4, 7, 8, 12, 13, 18, 19, 20):
        left = iter(range(writes))

        def filling(descriptor, left=left):
            if next(left, None) is None:
                os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 9))
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "fsync", filling)
            drive(*settings, f"output={tmp_path}/{writes}")
        resumed = drive(f"resume={tmp_path}/{writes}")
        assert resumed.model == whole.model and timeless(resumed) == timeless(whole), writes


@pytest.mark.parametrize("settings", [("method=fedquad",), MOON])
def test_kill_9_at_twenty_random_moments(drive, quick, tiny, tmp_path, settings):
    settings = [*tiny, *settings, "rounds=41", "eval.every=4"]
    script = Path(__file__).with_name("killed_runs.py")
    done = subprocess.run(
        [sys.executable, script, tmp_path / "run", *quick, *settings],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rounds_at_kills = json.loads(done.stdout)
    assert len(rounds_at_kills) == 20 and len(set(rounds_at_kills)) > 5
    whole, resumed = drive(*settings), drive(f"resume={tmp_path}/run")
    assert resumed.model == whole.model and timeless(resumed) == timeless(whole)
