"""Nothing that fails later costs a finished run its results, and no result is a false one."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from fedquad_flwr.client import answers
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.simulation.scorer import PooledScorer

SMALL = ("method=scaffold", "participation=0.025", "local.epochs=1")
RESULTS = ("model.safetensors", "summary.json", "config.yaml", "analysis.npz")


def contents(folder, names=None):
    paths = [folder / name for name in names] if names else folder.rglob("*")
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_an_extension_that_fails_at_any_write_leaves_the_finished_run(
    drive, tiny, monkeypatch, tmp_path, call
):
    finished, whole = drive(*tiny, *SMALL, "rounds=1"), drive(*tiny, *SMALL, "rounds=2")
    before, real = contents(finished.path, RESULTS), getattr(os, call)
    for failing in count():
        copy, calls = shutil.copytree(finished.path, tmp_path / f"copy{failing}"), count()

        def full_disk(*args, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(*args)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, call, full_disk)
                drive(f"resume={copy}", "rounds=2")
            break
        except OSError:
            assert contents(copy, RESULTS) == before
        if failing % 3 == 0:
            assert drive(f"resume={copy}", "rounds=2").model == whole.model
    assert failing >= 8


def test_a_damaged_or_missing_file_is_named_and_nothing_is_touched(drive, tmp_path):
    run = drive(*SMALL)
    client = next((run.path / "clients").iterdir()).relative_to(run.path)
    names = ("checkpoint.safetensors", "metrics.jsonl", "config.yaml", client)
    cases = [*((name, cut) for name in names for cut in (False, True)), ("summary.json", True)]
    for number, (name, cut) in enumerate(cases):
        copy = shutil.copytree(run.path, tmp_path / f"copy{number}")
        path = copy / name
        os.truncate(path, path.stat().st_size * 3 // 4) if cut else path.unlink()
        before = contents(copy)
        with pytest.raises(FedQuadError, match=path.name):
            drive(f"resume={copy}", "rounds=3")
        assert contents(copy) == before


def test_a_lost_model_or_summary_is_made_again(drive):
    run = drive(*SMALL)
    model, accuracy = run.model, run.summary["accuracy"]
    for name in ("model.safetensors", "summary.json"):
        (run.path / name).unlink()
        drive(f"resume={run.path}")
        assert (run.model, run.summary["accuracy"]) == (model, accuracy)


def test_the_last_round_is_saved_before_it_is_scored(drive, monkeypatch, tmp_path):
    whole = drive(*SMALL)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PooledScorer, "evaluate", lambda *_, **__: 1 / 0)
        drive(*SMALL, f"output={tmp_path}/run")
    monkeypatch.setattr(answers, "train", lambda visit: 1 / 0)
    resumed = drive(f"resume={tmp_path}/run")
    assert resumed.model == whole.model
    assert [x.get("accuracy") for x in resumed.lines] == [x.get("accuracy") for x in whole.lines]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("method=triplet partition=classes partition.classes_per_client=1", "loss was 0"),
        ("method=fedquad_no_ce method.beta=0", "weight 0"),
        ("faults.dropout=0.999999", "no client trained"),
    ],
)
def test_a_run_that_learns_nothing_fails(drive, read_run, tmp_path, settings, cause):
    with pytest.raises(FedQuadError, match=cause):
        drive(*settings.split(), "local.epochs=1", f"output={tmp_path}/run")
    assert read_run(tmp_path / "run").summary["status"] == "failed"
    assert not (tmp_path / "run/model.safetensors").exists()


def test_threads_can_write_one_file(tmp_path):
    texts = [str(number % 10) * 50_000 for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda text: write_atomically(tmp_path / "file", text), texts))
    assert [path.read_text() in texts for path in tmp_path.iterdir()] == [True]
