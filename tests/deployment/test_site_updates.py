"""Aggregators and transforms at real sites."""

import pytest
import torch
from site_images import simulate

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.tensors import size_in_bytes

QUICK = "rounds=2 local.epochs=1 eval.untrained=false transforms=[top_k,quantise] "


def test_compressed_and_robust_it_equals_its_simulation(near, root, tmp_path, no_page):
    near.connect_all(root, single_updates=True).run(QUICK + "aggregator=median")
    simulate(root, tmp_path / "simulated", QUICK + "aggregator=median")
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()
    sent = [size_in_bytes(reply.tensors) for _, task, reply in near.traffic if task.kind == "train"]
    counted = near.lines()[0]["bytes"]
    assert counted["up"] == pytest.approx(sum(sent[:3]), abs=3 * 8)  # the tickets
    assert sum(sent[:3]) < counted["down"] / 4


def test_single_updates_need_every_sites_word(near, root):
    near.connect_all(root, single_updates=True).connect(root / "north")
    with pytest.raises(FedQuadError, match="'north' send theirs only into a sum"):
        near.run(QUICK + "aggregator=median")
    assert "train" not in {task.kind for _, task, _ in near.traffic}


def test_a_server_that_passes_over_that_gets_no_update(near, root, no_page, monkeypatch):
    monkeypatch.setattr("fedquad_flwr.deployment.population.check_sums_can_open", lambda *_: None)
    with pytest.raises(FedQuadError, match="sends its update only into a sum"):
        near.connect_all(root).run(QUICK + "aggregator=median")
    assert not any(reply.tensors for _, task, reply in near.traffic if task.kind == "train")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("encoded/0/mask", 255, "cannot be decoded"),
        ("encoded/1/scales", torch.nan, "diverged"),
    ],
)
def test_a_site_whose_update_makes_no_sense_is_left_out(near, root, no_page, name, value, words):
    def spoil(task, reply):
        if task.kind == "train":
            reply.tensors[f"update/{name}"] = reply.tensors[f"update/{name}"].clone().fill_(value)

    near.connect_all(root).nodes["north"].tamper = spoil
    near.run(QUICK + "rounds=1")
    [(client, reason)] = near.lines()[0]["missing"].items()
    assert client == "1" and words in reason


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("faults.poisoned=0.3", "faults.poisoned .* only a simulation"),
        ("partition.label_noise=0.2", "label_noise are only for a simulation"),
        ("aggregator=median method=scaffold", "aggregator=median .*method.terms.control"),
        ("aggregator=krum method=fedproc", "aggregator=krum .*method.terms"),
        ("aggregator=median method=fedquad_plus", "model.whiten=false.*model.readout=none"),
        ("aggregator=trimmed_mean method=supcon", "class centres"),
    ],
)
def test_refused_before_a_site_is_asked(near, root, overrides, words):
    with pytest.raises(FedQuadError, match=words):
        near.connect_all(root).run(overrides)
    assert not near.traffic
