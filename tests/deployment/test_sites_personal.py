"""Local layers at real sites."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load as tensors_of
from site_images import SITES, simulate, write_site

from fedquad_flwr.inference import load
from fedquad_flwr.report.site_table import site_tables
from fedquad_flwr.report.study import Study

QUICK = "rounds=2 local.epochs=2 local.lr=0.003 eval.untrained=false "
FEDPER = QUICK + "method=fedper runtime.precision=fp32"


def test_a_site_keeps_its_own_head_and_is_scored_with_it(near, tmp_path, no_page):
    root = tmp_path / "images"
    for name, counts in SITES.items():
        write_site(root / name, counts)
        write_site(root / name, dict.fromkeys(counts, 6), split="test")
    summary = near.connect_all(root).run(FEDPER)
    simulated = simulate(root, tmp_path / "simulated", FEDPER)
    assert (
        near.model()
        == near.model("east")
        == (tmp_path / "simulated/model.safetensors").read_bytes()
    )

    shared, heads, scores = tensors_of(near.model()), [], []
    for name, row in summary["sites"].items():
        path = tmp_path / name / "run/personal.safetensors"
        own = tensors_of(path.read_bytes())
        assert {key for key in own if not own[key].equal(shared[key])} == {
            "head.weight",
            "head.bias",
        }
        heads.append(own["head.weight"] * row["train_images"] / summary["train_images"])
        predictions = load(path).predict(root / name / "test")
        scores.append(100 * np.mean([f"/{each.label}/" in each.path for each in predictions]))
        assert row["personal_accuracy"] == pytest.approx(scores[-1])
        assert simulated["sites"][name]["personal_accuracy"] == row["personal_accuracy"]
    assert summary["personal_accuracy"] == pytest.approx(np.mean(scores))
    assert summary["personal_accuracy"] > summary["accuracy"]["head"]
    [table] = site_tables(Study([near.output]))
    assert "personal, own test images" in table.header
    torch.testing.assert_close(sum(heads), shared["head.weight"])

    size = sum(
        each.numel() for key, each in shared.items() if not key.startswith(("head.", "centres"))
    )
    for _, task, reply in near.computed:
        if task.kind == "train":  # the shared layers, the loss and a ticket
            assert sum(map(torch.numel, reply.tensors.values())) == size + 2
    assert [task.kind for _, task, _ in near.traffic].count("local_layers") == len(SITES)


def test_lost_local_layers_are_never_replaced_by_untrained_ones(
    near, root, tmp_path, no_page, said
):
    def lose(task, reply):
        if task.kind == "train" and task.round == 2:
            shutil.rmtree(tmp_path / "east/.state")

    near.connect_all(root).nodes["east"].tamper = lose
    sites = near.run(FEDPER)["sites"]
    assert "site 'east'" in said.text and "lost its local layers" in said.text
    assert [name for name, row in sites.items() if row["personal_accuracy"] is None] == ["east"]
    assert not (tmp_path / "east/run/personal.safetensors").exists()


@pytest.mark.usefixtures("no_noise")
def test_an_own_backbone_with_dropout_equals_its_simulation(
    near, root, tmp_path, no_page, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "networks")
    overrides = QUICK + "method=fedbn model.backbone=odd_nets.Everything model.readout=plain seed=4"
    near.connect_all(root).run(overrides)
    simulate(root, tmp_path / "simulated", overrides)
    assert near.model("west") == (tmp_path / "simulated/model.safetensors").read_bytes()
