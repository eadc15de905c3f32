"""No stop makes a run draw a sum twice, or spend more than its epsilon."""

import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.privacy import gaussian
from fedquad_flwr.runs.checkpoint import Checkpoint

RUNS = [
    "privacy.epsilon=8 rounds=3 eval.every=2",
    "privacy.epsilon=8 rounds=2 method=scaffold privacy.unit=client clients=400 participation=0.02 "
    "local.epochs=1",
]


class Stop(BaseException):
    pass


def fixed_draws(monkeypatch):
    """Noise and samples that follow from what they are for, so that two runs can be compared."""
    drawn, with_noise = [], gaussian.with_noise

    def counted(total, noise):
        drawn.append(len(total))
        return with_noise(total, noise)

    monkeypatch.setattr(gaussian, "with_noise", counted)

    def words(count):
        return np.random.default_rng(count).integers(2**64, size=count, dtype=np.uint64)

    monkeypatch.setattr(gaussian, "secret_bits", words)
    return drawn


@pytest.mark.parametrize("line", RUNS)
def test_stopped_after_every_write_it_ends_as_if_it_never_was(train, tmp_path, monkeypatch, line):
    drawn = fixed_draws(monkeypatch)
    whole, at_once = train(f"{line} runtime.threads=1"), Counter(drawn)
    drawn.clear()
    save, seen = Checkpoint.save, set()

    def save_and_stop(checkpoint, folder):
        save(checkpoint, folder)
        if (
            state := (
                checkpoint.state.round,
                repr(checkpoint.notes["privacy"]["sent"]),
                "unscored" in checkpoint.notes,
            )
        ) not in seen:
            seen.add(state)
            raise Stop

    monkeypatch.setattr(Checkpoint, "save", save_and_stop)
    for life in count():
        with suppress(Stop):
            run = train(
                f"resume={tmp_path}/run"
                if life
                else f"{line} runtime.threads=1 output={tmp_path}/run"
            )
            break
    assert life > len(drawn) and Counter(drawn) == at_once
    assert run.model == whole.model and run.summary["privacy"] == whole.summary["privacy"]
    assert [each["round"] for each in run.lines] == [each["round"] for each in whole.lines]


def test_a_killed_run_has_shown_nothing_that_it_has_not_stored(train, tmp_path):
    """It is killed between the noise of round 2 and the checkpoint."""
    program = f"""
import os, signal
from fedquad_flwr.config.compose import compose
from fedquad_flwr.queries.messages import DirectLink
from fedquad_flwr.runs.checkpoint import Checkpoint
from fedquad_flwr.runs.driver import drive
from fedquad_flwr.simulation.worker import SimulatedWorker
save = Checkpoint.save
def die(checkpoint, folder):
    if checkpoint.notes["privacy"]["sent"].get("head_gradient") == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    save(checkpoint, folder)
Checkpoint.save = die
cfg = compose({[*RUNS[0].split(), f"output={tmp_path}/run"]})
drive(cfg, DirectLink(SimulatedWorker(1).handle))
"""
    ended = subprocess.run([sys.executable, "-c", program], env=os.environ, check=False)
    assert ended.returncode == -signal.SIGKILL
    shown = (tmp_path / "run/metrics.jsonl").read_text()
    run = train(f"resume={tmp_path}/run")
    asked = [
        (t.details["statistic"], t.details["number"]) for t in train.tasks if t.kind != "hello"
    ]
    assert asked == [("head_gradient", 2), ("head_gradient", 3), ("confidence", 1)]
    assert shown.count("\n") == 1 and (run.path / "metrics.jsonl").read_text().startswith(shown)
    assert 7.9 < run.summary["privacy"]["epsilon"] <= 8


def test_it_cannot_be_extended_or_go_on_from_an_older_checkpoint(train, tmp_path):
    folder, old = tmp_path / "run", tmp_path / "old.safetensors"

    def meddle(task):
        if task.round == 1:
            shutil.copy(folder / "checkpoint.safetensors", old)
        if task.round == 3:
            raise Stop

    train.before_task = meddle
    with pytest.raises(Stop):
        train(f"{RUNS[0]} output={folder}")
    train.before_task = lambda task: None
    spent = Checkpoint.load(folder).notes["privacy"]["sent"]
    assert spent["head_gradient"] == 2
    with pytest.raises(FedQuadError, match="divided among 3 rounds"):
        train(f"resume={folder} rounds=4")
    (folder / "checkpoint.safetensors").rename(latest := tmp_path / "latest.safetensors")
    with pytest.raises(FedQuadError, match="missing, so going on would spend"):
        train(f"resume={folder}")
    shutil.copy(old, folder / "checkpoint.safetensors")
    with pytest.raises(FedQuadError, match="out of date, so going on would spend"):
        train(f"resume={folder}")
    shutil.copy(latest, folder / "checkpoint.safetensors")
    model, tasks = train(f"resume={folder}").model, train.tasks
    (folder / "model.safetensors").unlink()
    tasks.clear()
    assert train(f"resume={folder}").model == model and all(t.kind == "hello" for t in tasks)
