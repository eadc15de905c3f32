"""A val split that comes with the data validates the model, at sites as in a simulation."""

import json

import numpy as np
import pytest
from site_images import SITES, simulate, write_site, write_sites

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load

QUICK = "method=fedavg rounds=4 local.epochs=1 eval.every=1 eval.untrained=false runtime.threads=1"
pytestmark = pytest.mark.usefixtures("no_page")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """West has no val split. Some val images are in the wrong folder, so no score is 100."""
    root = write_sites(tmp_path_factory.mktemp("sites"))
    for name, counts in SITES.items():
        write_site(root / name, dict.fromkeys(counts, 3), split="test")
    write_site(root / "east", {"cat": 9, "dog": 8}, split="val")
    write_site(root / "north", {"dog": 7, "owl": 7}, split="val")
    for i in range(3):
        (root / f"east/val/cat/patient-{i}.png").rename(root / f"east/val/dog/cat-{i}.png")
    return root


def test_it_is_scored_and_stops_a_run_without_costing_training_images(near, root, tmp_path):
    overrides = f"{QUICK} eval.patience=1"
    simulated = simulate(root, run := tmp_path / "simulated", overrides)
    files = sorted(root.glob("*/val/*/*"))
    right = [
        each.label == file.parent.name
        for each, file in zip(load(run).predict(files), files, strict=True)
    ]
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    assert simulated["validation"] == pytest.approx(100 * np.mean(right))
    assert simulated["validation"] == max(line["validation"] for line in lines)
    assert simulated["train_images"] == sum(sum(counts.values()) for counts in SITES.values())

    deployed = near.connect_all(root).run(overrides)
    assert [line["validation"] for line in near.lines()] == [line["validation"] for line in lines]
    assert deployed["best_round"] == simulated["best_round"]


def test_held_out_images_join_it(near, root, tmp_path):
    overrides = f"{QUICK} rounds=1 eval.validation=0.2"
    deployed = near.connect_all(root).run(overrides)
    scored = [reply for _, task, reply in near.computed if task.details.get("validation")]
    assert sum(int(reply.tensors["tested"]) for reply in scored) == 31 + 90 // 5
    assert deployed["validation"] == simulate(root, tmp_path / "simulated", overrides)["validation"]


def test_one_that_serves_as_the_test_split_chooses_nothing(tmp_path):
    for name, counts in SITES.items():
        write_site(write_site(tmp_path / "sites" / name, counts), counts, split="val")
    with pytest.raises(FedQuadError, match="a val split as well as a test split"):
        simulate(tmp_path / "sites", tmp_path / "run", f"{QUICK} eval.patience=1")
