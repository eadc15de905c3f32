import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load

from fedquad_flwr.client import answers
from fedquad_flwr.config.compose import command_line
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.runs.folder import RunFolder
from fedquad_flwr.runs.jobs import place_sweep


def test_what_a_run_writes(drive):
    run = drive("rounds=3", "eval.every=2", "eval.untrained=true", "eval.local_models=true")
    summary, lines = run.summary, run.lines
    assert (summary["status"], summary["format"], summary["train_images"]) == ("finished", 2, 1438)
    assert summary["classes"] == list("0123456789") and summary["device"] == "cpu"
    assert [line["round"] for line in lines] == [1, 2, 3]
    assert ["accuracy" in line for line in lines] == [False, True, True]
    assert lines[2]["accuracy"] == summary["accuracy"] and summary["accuracy"]["knn"] > 90
    assert lines[2]["embedding"]["centre_shift"] > 0 and lines[2]["local_embedding"]["intra"] > 0
    split = np.load(run.path / "analysis.npz")["split"]
    assert all(line["images"] == split[line["clients"]].sum() for line in lines)
    assert summary["untrained"]["accuracy"] == drive("rounds=0").summary["accuracy"]
    stored = yaml.safe_load((run.path / "config.yaml").read_text())
    assert stored["runtime"]["precision"] == summary["precision"] != "auto"
    assert load(run.model)["backbone.norm1.num_batches_tracked"].dtype == torch.int64


def test_a_method_without_a_head_reports_none(drive):
    summary = drive("method=triplet", "eval.untrained=true").summary
    assert summary["accuracy"]["head"] is summary["untrained"]["accuracy"]["head"] is None
    assert summary["centres_accuracy"] > 30


def test_a_run_is_never_overwritten(drive):
    run = drive("rounds=1")
    before = {path: path.read_bytes() for path in run.path.iterdir()}
    with pytest.raises(FedQuadError, match="already holds a run"):
        drive(f"output={run.path}")
    with RunFolder(run.path).held(), pytest.raises(FedQuadError, match="still going"):
        drive(f"resume={run.path}", "rounds=2")
    assert before == {path: path.read_bytes() for path in before}


def test_when_every_client_fails_the_run_stops_with_their_error(
    drive, read_run, monkeypatch, tmp_path
):
    train = answers.train
    monkeypatch.setattr(answers, "train", lambda visit: 1 / (2 - visit.round) and train(visit))
    with pytest.raises(FedQuadError, match=r"round 2: 0 of 4 .* ZeroDivisionError"):
        drive("rounds=3", f"output={tmp_path}/run")
    run = read_run(tmp_path / "run")
    assert run.summary["status"] == "failed" and "ZeroDivisionError" in run.summary["error"]
    assert len(run.lines) == 1


@pytest.mark.parametrize("nodes", [1, 40])
def test_an_update_that_is_not_finite_is_left_out_and_named(drive, monkeypatch, said, nodes):
    victim, train = drive("rounds=1").lines[0]["clients"][1], answers.train

    def poisoned(visit):
        yield from train(visit)
        visit.replica.parameters[7] = torch.nan if visit.client == victim else 0

    monkeypatch.setattr(answers, "train", poisoned)
    run = drive("rounds=1", f"runtime.nodes={nodes}")
    assert list(run.lines[0]["missing"]) == [str(victim)] and len(run.lines[0]["clients"]) == 3
    assert f"round 1: client {victim} is left out" in said.text
    assert all(tensor.isfinite().all() for tensor in load(run.model).values())


def test_early_stopping_keeps_the_best_round_by_validation(drive):
    settings = ("eval.validation=0.2", "eval.every=1", "local.lr=0.02")
    run = drive("rounds=50", "eval.patience=2", *settings)
    scores = [line["validation"] for line in run.lines]
    best = run.summary["best_round"]
    assert best == np.argmax(scores) + 1 == len(scores) - 2
    assert run.summary["train_images"] == pytest.approx(0.8 * 1438, abs=5)
    assert run.model == drive(f"rounds={best}", *settings).model


def test_each_client_alone_is_scored_beside_the_federation(drive):
    split = ("clients=3", "participation=1", "partition=classes", "partition.classes_per_client=4")
    summary = drive(*split, "eval.local_only=true").summary
    alone = [site["local_only"]["all"] for site in summary["sites"].values()]
    assert len(alone) == 3 and all(25 < each < 43 for each in alone)  # each knows 4 classes of 10


def test_a_client_that_cannot_train_alone_is_named(drive, tiny, monkeypatch, said):
    monkeypatch.setattr("fedquad_flwr.client.alone.train", lambda v: 1 / (v.client != 1) and [])
    summary = drive(*tiny, "clients=3", "participation=1", "eval.local_only=true").summary
    assert list(summary["sites"]) == ["0", "2"]
    assert "client 1 could not train alone" in said.text and "ZeroDivisionError" in said.text


def test_tensorboard(drive):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = drive("tensorboard=true")
    logged = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [each.value for each in logged] == pytest.approx([line["loss"] for line in run.lines])


def test_a_stored_configuration_can_call_nothing_but_a_term(drive, tmp_path):
    run = drive("rounds=1")
    stored = yaml.safe_load((run.path / "config.yaml").read_text())
    stored["method"]["terms"]["x"] = {"type": "os.mkdir", "path": str(tmp_path / "made")}
    (run.path / "config.yaml").write_text(yaml.safe_dump(stored))
    with pytest.raises(FedQuadError, match=r"cannot build os\.mkdir"):
        drive(f"resume={run.path}", "rounds=2")
    assert not (tmp_path / "made").exists() and run.summary["status"] == "finished"


def test_a_sweep_finds_its_runs_again_by_their_settings(drive, quick, tmp_path):
    def placed(*overrides):
        jobs = command_line(["-m", *quick, f"output={tmp_path}/sweep", *overrides])
        return {(cfg.seed, cfg.rounds): cfg for cfg in place_sweep(jobs, tmp_path)[1]}

    first = placed("seed=0,1")
    drive("seed=1", f"output='{first[1, 2].output}'")
    wider = placed("seed=1,2", "method=fedquad,fedquad")
    assert [cfg.resume for cfg in wider.values()] == [first[1, 2].output, None]
    exact = placed("seed=3", "runtime.precision=fp32")[3, 2]
    drive("seed=3", "runtime.precision=fp32", f"output='{exact.output}'")
    assert not placed("seed=3")[3, 2].resume  # `auto` may well mean bf16
    other = placed("seed=0,1", "local.lr=0.1")
    assert not any(cfg.resume for cfg in other.values())
    assert other[1, 2].output != first[1, 2].output
