"""A sweep knows its runs by their data too, and a sweeper gets their validation accuracy."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from hydra.core.plugins import Plugins

from fedquad_flwr.cli import main
from fedquad_flwr.config.compose import command_line
from fedquad_flwr.queries.messages import DirectLink
from fedquad_flwr.runs import driver
from fedquad_flwr.runs.folder import RunFolder
from fedquad_flwr.runs.jobs import place_sweep
from fedquad_flwr.simulation.worker import SimulatedWorker


def save_images(path, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (60, 8, 8), np.uint8)
    np.savez(path, train_images=pixels, train_labels=np.arange(60) % 3)


def placed(root, *overrides):
    [cfg] = place_sweep(command_line(["-m", *overrides, f"output={root}"]), root)[1]
    return cfg


def test_a_moved_copy_is_the_same_run_and_changed_images_are_not(drive, quick, tmp_path):
    settings, root = ("data=custom", "clients=2", "rounds=1"), tmp_path / "sweep"
    save_images(tmp_path / "a.npz", 0)
    run = drive(*settings, f"data.path={tmp_path}/a.npz", f"output={root}/run")
    shutil.copy(tmp_path / "a.npz", tmp_path / "b.npz")
    save_images(tmp_path / "a.npz", 1)
    changed, moved = (
        placed(root, *quick, *settings, f"data.path={tmp_path}/{name}.npz") for name in "ab"
    )
    assert not changed.resume and changed.output != str(run.path)
    assert moved.resume == str(run.path)


def test_a_changed_saved_split_is_other_data_and_a_moved_one_is_not(drive, quick, tmp_path):
    for seed, name in enumerate("ab"):
        assert main(["partition", "clients=40", f"seed={seed}", f"output={tmp_path}/{name}"]) == 0
    settings, root = ("partition=saved", "rounds=0", "eval.scores=[head]"), tmp_path / "sweep"
    run = drive(*settings, f"partition.path={tmp_path}/a", f"output={root}/run")
    (tmp_path / "a").rename(tmp_path / "moved")
    (tmp_path / "b").rename(tmp_path / "a")
    changed, moved = (
        placed(root, *quick, *settings, f"partition.path={tmp_path}/{x}") for x in ("a", "moved")
    )
    assert not changed.resume and moved.resume == str(run.path)
    other = drive(*settings, f"partition.path={tmp_path}/a")
    assert other.summary["data_id"] != run.summary["data_id"]


def test_runs_of_format_1_are_found_where_they_are_the_same(drive, quick, tmp_path):
    for method in ("fedavg", "moon"):
        run = drive(f"method={method}", "rounds=0", f"output={tmp_path}/sweep/{method}")
        stored = yaml.safe_load((run.path / "config.yaml").read_text())
        del stored["data"]["rules"]
        (run.path / "config.yaml").write_text(yaml.safe_dump(stored))

    def found(*overrides):
        return placed(tmp_path / "sweep", *quick, "rounds=0", *overrides).resume

    assert found("method=fedavg") and found("method=moon", "method.first_visit=none")
    assert not found("method=moon") and not found("method=fedavg", "eval.calibrate=true")


def test_a_run_that_failed_on_its_settings_does_not_block_its_sweep(tmp_path):
    cfg, failed = placed(tmp_path, "seed=0"), RunFolder(tmp_path / "failed")
    failed.path.mkdir()
    cfg.data.size = 2
    failed.write_config(cfg)
    failed.write_summary({"status": "failed"})
    assert placed(tmp_path, "seed=0").output == cfg.output


def test_a_sweep_keeps_the_folder_that_the_first_release_gave_it():
    root, _ = place_sweep(command_line(["-m", "method=moon,fedquad_plus"]), Path("nowhere"))
    assert root.name == "sweep_f0eed053"


@pytest.mark.parametrize("given", [False, True])
def test_a_sweeper_gets_validation_accuracy_from_one_simulation(
    quick, read_run, tmp_path, monkeypatch, given
):
    """With a `given` val split, it holds no training images out."""
    if given:
        rng, arrays = np.random.default_rng(0), {}
        for split, count in {"train": 200, "val": 31, "test": 29}.items():
            arrays[f"{split}_images"] = rng.integers(256, size=(count, 8, 8), dtype=np.uint8)
            arrays[f"{split}_labels"] = np.arange(count) % 2
        np.savez(tmp_path / "own.npz", **arrays)
        quick = [*quick, "data=custom", f"data.path={tmp_path}/own.npz"]
    scores, simulations, link = {}, [], DirectLink(SimulatedWorker(2).handle)
    real = Plugins.instantiate_sweeper

    class OneByOne:
        def __init__(self, plugins, **given):
            self.launcher = real(plugins, **given).launcher

        def sweep(self, arguments):
            for lr in (0.01, 0.0001, 0.01):
                [job] = self.launcher.launch([[*arguments, f"local.lr={lr}"]], initial_job_idx=0)
                scores[lr] = float(job.return_value)

    def simulate(runs, more):
        simulations.append([])
        while runs:
            simulations[-1] += runs
            runs = more([driver.drive(cfg, link)["status"] for cfg in runs])

    monkeypatch.setattr(Plugins, "instantiate_sweeper", lambda self, **kw: OneByOne(self, **kw))
    monkeypatch.setattr("fedquad_flwr.config.compose.is_grid", lambda sweeper: False)
    monkeypatch.setattr("fedquad_flwr.cli.sweeper.simulate", simulate)
    monkeypatch.setattr("fedquad_flwr.report.run_page.write_run_page", lambda path: None)
    assert main(["train", "-m", *quick, f"output={tmp_path}"]) == 0
    assert [len(runs) for runs in simulations] == [2]
    for lr, score in scores.items():
        last = read_run(tmp_path / f"local.lr={lr}").lines[-1]
        assert score == last["validation"] != last["accuracy"]["head"]
    assert {cfg.eval.validation for cfg in simulations[0]} == {0 if given else 0.1}
