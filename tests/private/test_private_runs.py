"""Whole runs under an epsilon: what they choose, learn, refuse and record."""

import copy
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from test_accounting import by_microsofts_accountant
from torch import nn

from fedquad_flwr.config.compose import command_line, compose
from fedquad_flwr.data.dataset import Images
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.inference.model import load
from fedquad_flwr.privacy import gaussian
from fedquad_flwr.runs.model_file import read_spec

METHODS = sorted(path.stem for path in (Path(__file__).parents[2] / "conf/method").glob("*.yaml"))
BY_CLIENT = "privacy.epsilon=3 privacy.unit=client clients=300 participation=0.02 local.epochs=1"


def test_one_key_is_enough(train, said):
    run = train("privacy.epsilon=3")
    summary, privacy = run.summary, run.summary["privacy"]
    assert summary["accuracy"]["head"] > 88 and summary["calibration_error"] < 12
    assert (privacy["unit"], privacy["delta"], privacy["form"]) == ("image", 1e-5, "fixed features")
    assert 2.98 < privacy["epsilon"] <= 3
    sums = [(each["noise"], each["rate"], each["count"]) for each in privacy["sums"].values()]
    low, high = by_microsofts_accountant(sums, 1e-5)
    assert low <= privacy["epsilon"] <= high + 0.01
    # The summary lists all that the clients were asked.
    asked = [task.details["statistic"] for task in train.tasks if task.kind != "hello"]
    assert {name: asked.count(name) for name in asked} == {
        name: each["count"] for name, each in privacy["sums"].items()
    }
    spec = read_spec(run.path / "model.safetensors")
    assert (spec.epsilon, spec.delta, spec.unit) == (privacy["epsilon"], 1e-5, "image")
    assert (spec.backbone, spec.mean) == ("scattering", (128.0,))  # not the pixels' own mean
    assert f"epsilon spent: {privacy['epsilon']:g}" in said.text
    test = load_dataset(compose(["privacy.epsilon=3"]).data).test
    predicted = np.array([int(each.label) for each in load(run.path).predict(test.pixels)])
    assert 100 * (predicted == test.labels).mean() == pytest.approx(summary["accuracy"]["head"])
    with pytest.raises(FedQuadError, match="must not give exact"):
        load(run.path).enrol({"new": test.pixels[:3]})
    with pytest.raises(FedQuadError, match="made from some of these images"):
        train(f"privacy.epsilon=3 model.init={run.path}")


def test_two_runs_with_one_seed_differ_and_keep_the_draw_secret(train):
    first, second = (train(f"{BY_CLIENT} method=fedavg rounds=4") for _ in range(2))
    assert first.model != second.model
    drawn = [task.clients for task in train.tasks if task.details.get("statistic") == "update"]
    assert drawn[:2] != drawn[-4:-2]
    for line in first.lines:
        assert (line["clients"], line["images"], line["loss"]) == ([], None, None)
        assert line["bytes"] == first.lines[0]["bytes"]
    assert first.summary["privacy"]["sums"]["update"]["rate"] == 0.02


def noiseless(line, monkeypatch, images=24):
    """A federation on a few digits, whose sums get no noise."""
    monkeypatch.setattr(gaussian, "with_noise", lambda total, noise: total)
    cfg = compose(f"{line} partition=iid runtime.device=cpu runtime.precision=fp32".split())
    data = load_dataset(compose(["privacy.epsilon=1"]).data)
    data = replace(data, train=Images(data.train.pixels[:images], data.train.labels[:images]))
    return Federation(cfg, data), data.train


def test_a_step_of_dp_sgd_is_opacus_step(monkeypatch):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    line = "privacy.epsilon=3 method=fedavg clients=3 local.optimizer=sgd local.lr=0.5"
    federation, images = noiseless(f"{line} local.augment=none privacy.clip=2", monkeypatch)
    network = copy.deepcopy(federation.replica.network).train()
    network.to(memory_format=torch.contiguous_format)  # which Opacus takes for granted
    conv1, norm1, conv2, norm2, conv3, norm3 = network.backbone.children()
    layers = [conv1, norm1, nn.ReLU(), nn.MaxPool2d(2), conv2, norm2, nn.ReLU(), nn.MaxPool2d(2)]
    layers += [conv3, norm3, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = GradSampleModule(nn.Sequential(*layers, network.embedding, network.head))
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), 0.5),
        noise_multiplier=0,
        max_grad_norm=2,
        expected_batch_size=24,
    )
    logits = model(torch.empty(24, 1, 8, 8).copy_(network.normalised(torch.tensor(images.pixels))))
    torch.nn.functional.cross_entropy(logits, torch.tensor(images.labels)).backward()
    optimizer.step()
    federation.play()
    ours = federation.model(federation.state.weights).network
    for found, expected in zip(ours.parameters(), network.parameters(), strict=True):
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("method", ["fedavg", "scaffold", "fedproc"])
def test_without_noise_or_clipping_a_round_by_client_is_the_usual_one(method, monkeypatch):
    monkeypatch.setattr("fedquad_flwr.federation.private.updates.Updates._follow", loose_bounds)
    line = f"method={method} clients=3 local.epochs=1 local.optimizer=sgd local.lr=0.01"
    private, _ = noiseless(f"{line} privacy.epsilon=100 privacy.unit=client", monkeypatch)
    monkeypatch.setattr(
        "fedquad_flwr.federation.model.normalisation", lambda _: ((128.0,), (64.0,))
    )
    usual, _ = noiseless(line, monkeypatch)
    monkeypatch.setattr("fedquad_flwr.federation.private.updates.VARIANCE_FALL", 0)
    private.private.releases.notes["prepared"] = private.private.form.prepare(
        private.private.releases
    )
    monkeypatch.setattr("fedquad_flwr.federation.private.releases.Released.__new__", sharp)
    private.play(), usual.play()
    for kind in ("parameters", "buffers"):
        found, expected = private.state.weights[kind], usual.state.weights[kind]
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(private.state.shared, usual.state.shared, atol=1e-3, rtol=1e-3)


def loose_bounds(_self, releases, parts, *_, **__):
    releases.notes["parts"] = [part._replace(bound=10 * part.bound) for part in parts]


def sharp(cls, mean, _deviation, share):
    return tuple.__new__(cls, (mean, 0.0, share))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_by_client_or_says_why_not(method, monkeypatch):
    line = f"privacy.epsilon=8 privacy.unit=client method={method} rounds=1 clients=2"
    if method in ("fedquad_pretrained", "fedpcl"):  # so that nothing is downloaded
        line += " model.backbone=cnn data.size=8"
    with_noise = gaussian.with_noise
    if method in ("ccvr", "fedpcl"):
        with pytest.raises(FedQuadError, match=r"can't have .* which it needs"):
            noiseless(line, monkeypatch)
        return
    federation, _ = noiseless(f"{line} local.epochs=1", monkeypatch, images=12)
    monkeypatch.setattr(gaussian, "with_noise", with_noise)
    federation.play()
    model, centres = federation.private.model()
    assert all(each.isfinite().all() for each in model.weights().values())
    assert (centres is None) == model.network.spec.head
    sent = federation.private.summary()["sums"]
    assert all(each["count"] == 1 for each in sent.values()) and len(sent) >= 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("method=supcon", "ties a client's images together"),
        ("method=fedlc", "ties a client's images together"),
        ("method=fedavg model.backbone=resnet18", "can't have BatchNorm"),
        ("method=fedbn", "needs privacy.unit=client"),
        ("method=fedquad_semi", "unlabelled images need"),
        ("privacy.unit=group", "the data names none"),
        ("eval.validation=0.1 eval.patience=2", "exact scores"),
        ("eval.local_only=true", "had no noise"),
        ("aggregator=median", "is no sum"),
        ("privacy.min_class_count=5", "lets one image bring in others"),
        ("data.private=false", "holds images out by what the others are"),
        ("local.epochs=3", "would have no effect"),
        ("privacy.epsilon=0", "must be from 0.01 to 100"),
        ("privacy.epsilon=null privacy.unit=client", "it is for privacy.epsilon"),
    ],
)
def test_what_would_not_be_private_is_refused(train, line, cause):
    with pytest.raises(FedQuadError, match=cause):
        train(f"privacy.epsilon=3 {line}")
    assert all(task.kind == "hello" for task in train.tasks)


def test_what_is_typed_wins_and_a_sweep_keeps_its_plain_runs():
    cfg = compose(["privacy.epsilon=3", "method=fedavg", "rounds=7"])
    assert (cfg.rounds, cfg.model.backbone, cfg.privacy.clip) == (7, "cnn_gn", 1.0)
    plain, private = (job.cfg for job in command_line(["-m", "privacy.epsilon=null,1"]))
    assert (plain.method["name"], plain.model.backbone) == ("fedquad_plus", "cnn")
    assert (private.method["name"], private.model.backbone) == ("fedquad_plus", "scattering")


def test_an_earlier_model_of_the_same_images_is_refused(train, tmp_path):
    digits = load_dataset(compose([]).data).train

    def store(rows):
        pixels, labels = digits.pixels[rows], digits.labels[rows]
        np.savez(tmp_path / "own.npz", train_images=pixels, train_labels=labels)

    store(slice(80))
    data = f"data=custom data.path={tmp_path}/own.npz"
    earlier = train(f"{data} method=fedavg rounds=1 local.epochs=1 eval.scores=[head]")
    with pytest.raises(FedQuadError, match="made from some of these images"):
        train(f"{data} privacy.epsilon=3 model.init={earlier.path}")
    store(slice(80, 300))
    later = train(f"{data} privacy.epsilon=3 model.init={earlier.path} rounds=2")
    assert later.summary["privacy"]["form"] == "fixed features"
    assert read_spec(later.path / "model.safetensors").backbone == "cnn"


@pytest.mark.parametrize("line", ["", "method=fedavg rounds=2 local.batch_size=16"])
def test_several_labels(train, tmp_path, line):
    digits = load_dataset(compose([]).data).train
    findings = np.stack([digits.labels % 2, digits.labels > 4, digits.labels == 0], 1).astype(int)
    np.savez(tmp_path / "own.npz", train_images=digits.pixels, train_labels=findings)
    summary = train(f"privacy.epsilon=8 data=custom data.path={tmp_path}/own.npz {line}").summary
    assert len(summary["classes"]) == 3 and summary["calibration"]["temperature"]
    assert line or summary["auroc"]["mean"] > 0.95


def test_an_earlier_models_read_out_does_not_change_the_form(train, tmp_path):
    digits = load_dataset(compose([]).data).train
    others = 255 - digits.pixels[:80]
    np.savez(tmp_path / "own.npz", train_images=others, train_labels=digits.labels[:80])
    earlier = train(f"data=custom data.path={tmp_path}/own.npz privacy.epsilon=8 rounds=1")
    later = train(f"privacy.epsilon=3 method=fedavg model.init={earlier.path} rounds=1")
    assert later.summary["privacy"]["form"] == "DP-SGD"


def test_the_log_does_not_tell_how_many_were_drawn(train, said, monkeypatch):
    def say(_self, line, *_):
        logging.getLogger("fedquad_flwr").info(line)

    monkeypatch.setattr("fedquad_flwr.evaluation.heartbeat.Heartbeat.say", say)
    monkeypatch.setattr("fedquad_flwr.federation.private.updates.group_size", lambda *_: 1)
    train(f"{BY_CLIENT} method=fedavg rounds=2")
    assert "round 2/2" in said.text and "have delivered" not in said.text
