"""A backbone from the user's own package, from training to prediction."""

import json
import re
import sys
import threading
from pathlib import Path

import numpy as np
import odd_nets
import pytest
import torch
from safetensors.torch import load_file

from fedquad_flwr.cli import evaluate, export, report
from fedquad_flwr.client.randomness import passes_that_draw
from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Job
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load
from fedquad_flwr.models.network import Network, initial_network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.runs.preflight import preflight

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
CODE, COMMANDS = re.findall(r"```\w+\n(.*?)```", PAGE.split("## Your own backbone")[1], re.S)[:2]
SMALL = ("model.backbone=odd_nets.Plain", "eval.scores=[head]")


def test_the_documented_lenet(tmp_path, command, drive, read_run, monkeypatch):
    """On Ray's workers, and with the same bits in this process."""
    (tmp_path / "my_nets.py").write_text(CODE)
    settings = ["rounds=4", "local.lr=0.005", "runtime.threads=1", "runtime.device=cpu"]
    script = COMMANDS.replace("output=", " ".join([*settings, "runtime.nodes=3", "output="]))
    script = script.replace("PYTHONPATH=.", "PYTHONPATH=.:$PYTHONPATH")
    code, log = command("bash", "-ec", script, cwd=tmp_path)
    assert code == 0, log
    run = read_run(tmp_path / "lenet")
    scored = json.loads(log[log.index("{\n") :])
    assert scored["accuracy"]["head"] == run.summary["accuracy"]["head"] > 70
    monkeypatch.syspath_prepend(tmp_path)
    usual = ("clients=10", "participation=1", "local.epochs=5", "eval.scores=[head]")
    assert drive(*usual, *settings, "model.backbone=my_nets.LeNet").model == run.model


@pytest.mark.parametrize(
    "drawing",
    [
        "model.backbone=odd_nets.Checkpointed",
        "model.backbone=odd_nets.NoisyGradient",
        "+method.terms.jitter.type=odd_nets.Jitter",
    ],
)
def test_draws_follow_the_seed_alone(federation, monkeypatch, drawing):
    def trained(cores, *more):
        monkeypatch.setattr("fedquad_flwr.federation.in_process.cores", lambda: cores)
        torch.manual_seed(cores)
        before = torch.get_rng_state()
        state = federation(*SMALL, drawing, "local.batch_size=8", *more, rounds=2).state
        assert "Jitter" in drawing or before.equal(torch.get_rng_state())
        return torch.cat([state.weights["parameters"], *state.shared.values()])

    assert trained(1).equal(trained(4))
    assert trained(2, "runtime.nodes=3").equal(trained(1))


def test_each_step_client_and_round_has_its_own_dropout(federation, monkeypatch):
    draws = []

    def forward(self, images):
        if self.training and len(images) > 3:  # not the trials before training
            draws.append(torch.rand((), dtype=torch.float64).item())
        return plain(self, images)

    plain = odd_nets.Plain.forward
    monkeypatch.setattr(odd_nets.Plain, "forward", forward)
    federation(*SMALL, "partition=iid", rounds=2)
    assert len(set(draws)) == len(draws) == 2 * 4 * 2


def test_clients_with_dropout_still_train_side_by_side(federation, monkeypatch):
    """Two convolutions meet, and two backward passes, so neither keeps the generator."""
    meeting, plain = threading.Barrier(2, timeout=60), torch.nn.Conv2d.forward

    def forward(self, images):
        rows = plain(self, images)
        if rows.requires_grad and len(images) > 3:
            meeting.wait()
            rows.register_hook(lambda gradient: gradient + 0 * meeting.wait())
        return rows

    monkeypatch.setattr(torch.nn.Conv2d, "forward", forward)
    monkeypatch.setattr("fedquad_flwr.federation.in_process.cores", lambda: 2)
    [line] = federation(*SMALL, "partition=iid", "participation=0.05", rounds=1).lines
    assert len(line["clients"]) == 2


def test_a_timm_model_waits_for_the_generator_only_if_it_draws():
    spec = ModelSpec("timm/test_resnet", 4, True, False, ("a", "b"), 32, 1, (0.0,), (1.0,))
    plain, dropping = (Network(spec, pretrained=False) for _ in range(2))
    dropping.backbone.drop_rate = 0.5
    assert (passes_that_draw(plain), passes_that_draw(dropping)) == (set(), {"forward"})


def test_a_resumed_run_has_the_same_dropout(drive):
    first = drive(*SMALL, "rounds=1")
    assert drive(f"resume={first.path}", "rounds=2").model == drive(*SMALL).model


@pytest.mark.parametrize(
    "more", [("method=moon",), ("runtime.precision=bf16", "model.readout=plain")]
)
def test_unusual_layers_and_buffers(drive, more):
    name = "odd_nets.Everything"
    run = drive(*SMALL, f"model.backbone={name}", "seed=5", "partition=iid", *more)
    model = load(run.path, "cpu", name)
    ours, start = model.network.backbone, initial_network(model.network.spec, 5).backbone
    assert ours.first.weight is ours.second.weight
    for key in ("fixed", "mask", "order", "floor", "large", "gain"):
        torch.testing.assert_close(getattr(ours, key), getattr(start, key), rtol=0, atol=0)
    assert not ours.lazy.weight.equal(start.lazy.weight)
    assert (ours.seen.dtype, ours.seen.item()) == (torch.float64, pytest.approx(4))
    assert len(model.predict(np.zeros((1, 8, 8), np.uint8))) == 1


def test_a_client_of_one_image_trains_batch_norm_1d(federation):
    lone = ("clients=1438", "partition=iid", "participation=0.002")
    [line] = federation("model.backbone=odd_nets.Everything", *lone, rounds=1).lines
    assert line["images"] == len(line["clients"]) > 0 and np.isfinite(line["loss"])


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ("no_such.Net", "finds no no_such.*PYTHONPATH"),
        ("odd_nets.Nothing", "has no attribute 'Nothing'"),
        ("odd_nets.mistaken", "not a subclass of torch.nn.*Module"),
        ("odd_nets.NoArguments", "must take the arguments `channels` and `size`"),
        ("__main__.Net", "workers can't import"),
        ("odd_nets.Maps", r"row of features .* \(2, 16, 1\)"),
        ("odd_nets.Pair", "returns tuple"),
        ("odd_nets.Squeezed", "batch of 1.*squeeze"),
        ("odd_nets.WrongSize", r"fails on images of shape \(2, 1, 8, 8\).*cannot be multiplied"),
        ("odd_nets.AlwaysDropping", "in evaluation mode"),
        ("odd_nets.FromNumPy", "draw random numbers with PyTorch"),
        ("odd_nets.Reassigning", "change in place"),
        ("odd_nets.Unsaved", "register_buffer"),
        ("odd_nets.InPlace", "fails in training.*inplace"),
        ("odd_nets.NoBf16 runtime.precision=bf16", "runtime.precision=fp32"),
        ("odd_nets.Everything local.batch_size=1", "BatchNorm1d"),
    ],
)
def test_mistakes_are_named_before_ray_starts(overrides, error):
    overrides = f"model.backbone={overrides}".split()
    with pytest.raises(FedQuadError, match=error):
        preflight(Job(compose(overrides), overrides))


def test_only_the_user_makes_a_model_import_its_class(drive, monkeypatch, capsys):
    run = drive(*SMALL)
    monkeypatch.delitem(sys.modules, "odd_nets")
    with pytest.raises(FedQuadError, match=r"add --backbone odd_nets\.Plain") as refusal:
        load(run.path)
    report.main([str(run.path)])
    assert "odd_nets" not in sys.modules
    typed = re.search(r"add (\S+ \S+)", str(refusal.value))[1].split()
    capsys.readouterr()
    evaluate.main([str(run.path), *typed])
    assert json.loads(capsys.readouterr().out)["accuracy"] == run.summary["accuracy"]
    moved = load(run.path, backbone="odd_nets.Checkpointed").network.state_dict()
    stored = load_file(run.path / "model.safetensors")
    torch.testing.assert_close(dict(moved), {k: t for k, t in stored.items() if k != "centres"})
    with pytest.raises(FedQuadError, match=r"doesn't fit odd_nets\.Everything"):
        load(run.path, backbone="odd_nets.Everything")


def test_export(drive):
    import onnxruntime

    run, pixels = drive(*SMALL), np.arange(5 * 64).astype(np.uint8).reshape(5, 8, 8, 1)
    export.main([str(run.path), "--backbone", "odd_nets.Plain"])
    session = onnxruntime.InferenceSession(run.path / "model.onnx")
    expected = load(run.path, backbone="odd_nets.Plain").embed(pixels)[1]
    assert np.allclose(session.run(["embedding"], {"pixels": pixels})[0], expected, atol=1e-4)
