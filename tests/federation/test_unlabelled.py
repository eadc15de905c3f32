"""Whole runs in which images have no label."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load

from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.runs.model_file import model_bytes

SEMI = ("method=fedquad_semi", "method.warm_up=0.1", "data.labelled=0.2")


def result(cfg, dataset):
    run = Federation(cfg, dataset)
    while not run.done:
        run.play()
    final = run.final_model()
    return model_bytes(final.network, final.centres, "fp32"), final.evaluation.summary, run


@pytest.mark.parametrize(
    "settings",
    [
        SEMI,
        ("method=fedquad", "data.labelled=0.2"),
        ("method=fedmoco", "data.labelled=0.2", "model.whiten=true"),
        ("method=fedsimclr", "data.labelled=0"),
    ],
)
def test_hidden_labels_change_nothing(quick, settings):
    cfg = compose([*quick, "partition=iid", *settings])
    data = load_dataset(cfg.data)
    model, summary, run = result(cfg, data)
    hidden, labels = run.population.split.hidden, data.train.labels.copy()
    labels[hidden] = np.random.default_rng(0).integers(10, size=hidden.sum())
    other = result(cfg, replace(data, train=replace(data.train, labels=labels)))
    assert other[0] == model
    if cfg.data.labelled:
        assert other[1] == summary
    else:  # they are what kNN goes by, and the model has no classifier
        assert summary["accuracy"]["knn"] > 50 > other[1]["accuracy"]["knn"]
        assert "centres" not in load(model)


def test_without_unlabelled_images_fedquad_semi_is_fedquad_plus(federation):
    def parameters(*settings):
        return federation(*settings, "local.epochs=2", rounds=2).state.weights["parameters"]

    alone = parameters(*SEMI, "data.unlabelled=false")
    local = [f"local.{key}={value}" for key, value in vars(compose([*SEMI]).local).items()]
    assert alone.equal(parameters("method=fedquad_plus", "data.labelled=0.2", *local))
    assert not alone.equal(parameters(*SEMI))


def test_the_teacher_is_a_moving_average_of_the_global_models(federation):
    run, models = federation(*SEMI, "method.momentum=0.6"), []
    for _ in range(3):
        run.play()
        models.append(run.state.weights["parameters"])
    expected = 0.6 * (models[0] + models[1]) / 2 + 0.4 * models[2]
    torch.testing.assert_close(run.state.shared["teacher/parameters"], expected)


def test_clients_without_a_label_train_once_there_is_a_teacher(federation):
    run = federation(*SEMI, "data.labelled=0.015", "participation=0.2", rounds=2)
    without = set(np.flatnonzero(run.population.split.sizes == 0))
    assert [bool(without & set(line["clients"])) for line in run.lines] == [False, True]
    assert not any(line["missing"] for line in run.lines)
    assert run.final_model().network.head.weight.isfinite().all()


@pytest.mark.parametrize("settings", [SEMI, ("method=fedsimclr",), ("method=fedmoco",)])
def test_a_resumed_run_has_the_same_bits(drive, settings):
    settings = (*settings, "local.schedule=constant", "eval.scores=[head]", "eval.every=0")
    whole, cut = drive(*settings, "rounds=3"), drive(*settings, "rounds=2", "seed=0")
    assert whole.model != cut.model
    assert drive(f"resume={cut.path}", "rounds=3").model == whole.model


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (("method=fedavg", "data.unlabelled=true"), "fedavg can't use images without a label"),
        (("method=fedquad_semi", "data.labelled=0"), "fedquad_semi needs some labels"),
        (
            ("method=fedsimclr", "data.labelled=0", "model.embedding=8", "model.readout=head"),
            "model.readout needs",
        ),
        (("method=fedmoco", "eval.local_only=true"), "eval.local_only needs each client's labels"),
        (("data.labelled=1e-5",), "images is none"),
    ],
)
def test_bad_pairings_are_refused(federation, settings, cause):
    with pytest.raises(FedQuadError, match=cause):
        federation(*settings)
