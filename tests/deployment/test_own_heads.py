"""`model.own_heads`: a site keeps a head of its own where that does better."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file
from scipy.stats import binomtest
from site_images import simulate, write_site

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load
from fedquad_flwr.queries.messages import DirectLink
from fedquad_flwr.report.site_table import site_tables
from fedquad_flwr.report.study import Study
from fedquad_flwr.runs.driver import drive
from fedquad_flwr.runs.folder import RunFolder
from fedquad_flwr.runs.model_file import read_spec
from fedquad_flwr.simulation.worker import SimulatedWorker

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = (
    "rounds=1 local.epochs=2 local.batch_size=8 eval.untrained=false eval.scores=[head] "
    "runtime.precision=fp32 model.embedding=8 model.own_heads=true "
)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """The small site calls cats dogs, and dogs cats. Another has only one class."""
    root = tmp_path_factory.mktemp("swapped")
    for split, count in {"train": 10, "val": 10, "test": 6}.items():
        many = count * 4 if split == "train" else count
        write_site(root / "large", {"cat": many, "dog": many}, 8, split=split)
        write_site(root / "single", {"dog": count}, 8, split=split)
        folder = write_site(root / "odd: 猫", {"cat": count, "dog": count}, 8, split=split) / split
        for old, new in (("cat", "x"), ("dog", "cat"), ("x", "dog")):
            (folder / old).rename(folder / new)
    return root


def accuracy(model, folder):
    return 100 * np.mean([f"/{each.label}/" in each.path for each in load(model).predict(folder)])


@pytest.mark.parametrize("method", ["model.readout=head", "method=fedquad_no_ce method.m1=100"])
def test_a_site_that_labels_otherwise_keeps_its_own(near, images, tmp_path, caplog, method):
    caplog.set_level("INFO")
    runs = {
        tmp_path / "odd: 猫/run/personal.safetensors": near.connect_all(images).run(QUICK + method),
        tmp_path / "simulated/personal-odd_ 猫~2.safetensors": simulate(
            images, tmp_path / "simulated", QUICK + method
        ),
    }
    assert sorted(tmp_path.rglob("personal*")) == sorted(runs)
    for own, summary in runs.items():
        large, odd, single = summary["sites"].values()
        shared = own.with_name("model.safetensors")
        for model, on_validation, on_test in (
            (own, odd["own_head"]["own"], odd["personal_accuracy"]),
            (shared, odd["own_head"]["federated"], odd["accuracy"]),
        ):
            assert on_validation == pytest.approx(accuracy(model, images / "odd: 猫/val"))
            assert on_test == pytest.approx(accuracy(model, images / "odd: 猫/test"))
        assert odd["personal_accuracy"] > 90 and odd["accuracy"] < 50
        assert [row["own_head"]["kept"] for row in (large, odd, single)] == [False, True, False]
        chosen = (large["accuracy"], odd["personal_accuracy"], single["accuracy"])
        assert summary["personal_accuracy"] == pytest.approx(np.mean(chosen))
        wilson = binomtest(round(large["accuracy"] * 0.12), 12).proportion_ci(method="wilson")
        assert large["interval"] == pytest.approx(100 * np.array(wilson))
        ours, theirs = load_file(own), load_file(shared)
        assert all(ours[key].equal(theirs[key]) for key in ours if not key.startswith("head."))
        assert read_spec(own).temperature not in (None, read_spec(shared).temperature)
    replies = [reply for _, task, reply in near.traffic if task.kind == "own_head"]
    assert len(replies) == 3 and not any(t.ndim for each in replies for t in each.tensors.values())
    assert caplog.text.count("so it keeps its own") == 2
    [table] = site_tables(Study([near.output]))
    assert [row[-1] for row in table.rows] == ["federated", "own", "federated"]


def test_a_head_that_is_no_longer_kept_is_removed(near, images, tmp_path, monkeypatch):
    near.connect_all(images).run(QUICK)
    simulate(images, tmp_path / "simulated", QUICK)
    assert len([*tmp_path.rglob("personal*")]) >= 2
    monkeypatch.setattr("fedquad_flwr.client.own_head.size_of", lambda validation: 0)
    near.resume("rounds=2")
    folder = tmp_path / "simulated"
    cfg = replace(RunFolder(folder).config(), resume=str(folder), rounds=2)
    drive(cfg, DirectLink(SimulatedWorker(1).handle))
    assert not [*tmp_path.rglob("personal*")]


@pytest.mark.parametrize(
    ("more", "error"), [("partition=iid", "the data's sites"), ("method=fedper", "own model")]
)
def test_it_is_refused_where_it_means_nothing(images, tmp_path, more, error):
    with pytest.raises(FedQuadError, match=error):
        simulate(images, tmp_path / "simulated", QUICK + more)
