"""Images with several labels each, in a simulation and at sites, against scikit-learn."""

import numpy as np
import pytest
import torch
from findings import FINDINGS, of_the_test_split, write_manifest, write_scans
from site_images import simulate
from sklearn.metrics import accuracy_score, roc_auc_score

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.inference import load

QUICK = "rounds=2 local.epochs=2 local.batch_size=16 eval.untrained=false runtime.threads=1 "
pytestmark = pytest.mark.usefixtures("no_page")


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """East lists its findings, and west has a column for each. No image of north has two."""
    root, truth = tmp_path_factory.mktemp("scans"), {}
    for name in ("east", "north", "west"):
        own = write_scans(root / "sites" / name, 90, single=name == "north")
        write_manifest(root / "sites" / name / "scans.csv", own, columns=name == "west")
        truth |= own
    write_manifest(root / "all.csv", truth)
    return root, of_the_test_split(truth)


def by_scikit_learn(run, truth):
    model, rows = load(run), np.array(list(truth.values()))
    logits = model.logits(torch.from_numpy(model.embed(list(truth))[1])).numpy()
    return roc_auc_score(rows, logits, average=None), 100 * accuracy_score(rows, logits > 0)


def aurocs(summary):
    return [summary["auroc"]["labels"][name]["auroc"] for name in FINDINGS]


@pytest.mark.parametrize("method", ["fedquad", "fedquad_plus", "fedquad_pretrained"])
@pytest.mark.usefixtures("no_noise")
def test_sites_and_their_simulation_score_as_scikit_learn_does(
    near, scans, tmp_path, vit_weights, method
):
    (root, truth), overrides = scans, f"{QUICK} eval.validation=0.3 method={method}"
    if method == "fedquad_pretrained":
        overrides += f" model.backbone=timm/test_vit data.size=16 model.weights={vit_weights(0)}"
        near.connect_all(root / "sites", weights=str(vit_weights(0)))
    else:
        near.connect_all(root / "sites")
    simulated = simulate(root / "all.csv", tmp_path / "simulated", overrides)
    expected, accuracy = by_scikit_learn(tmp_path / "simulated", truth)
    assert aurocs(simulated) == pytest.approx(expected, abs=1e-9)
    assert simulated["auroc"]["mean"] == pytest.approx(expected.mean()) and expected.mean() > 0.8
    assert simulated["accuracy"] == {"head": pytest.approx(accuracy), "knn": None, "probe": None}

    deployed = near.run(overrides)
    assert near.model() == (tmp_path / "simulated/model.safetensors").read_bytes()
    assert deployed["classes"] == FINDINGS and deployed["accuracy"]["head"] == pytest.approx(
        accuracy
    )
    assert aurocs(deployed) == pytest.approx(expected, abs=0.003)  # the histograms have bins


def test_a_label_with_few_test_images_at_a_site_is_not_counted(near, tmp_path):
    tested = []
    for name, chances in (("east", (0.5, 0.5, 0.5)), ("west", (0.5, 0.5, 0.07))):
        truth = write_scans(tmp_path / "sites" / name, 90, chances)
        write_manifest(tmp_path / "sites" / name / "scans.csv", truth)
        tested.append(np.sum(list(of_the_test_split(truth).values()), 0))
    east, west = tested
    assert 0 < west[2] < 5
    found = near.connect_all(tmp_path / "sites").run(f"{QUICK} rounds=1 method=fedavg")
    present = [row["present"] for row in found["auroc"]["labels"].values()]
    assert present == [east[0] + west[0], east[1] + west[1], east[2]]


def test_cover_admits_a_rare_finding_but_not_a_lone_uncertain_one(near, tmp_path):
    """All less those with a label and those without would be the uncertain image's features."""
    for name, chance in (("east", 0.5), ("north", 0.5), ("west", 0)):
        truth = write_scans(tmp_path / "sites" / name, 60, (0.5, 0.5, chance))
        if name == "west":
            _, rare, uncertain, *_ = truth.values()
            rare[2], uncertain[0] = 1, -1
        write_manifest(tmp_path / "sites" / name / "scans.csv", truth, columns=True)
    found = near.connect_all(tmp_path / "sites").run(f"{QUICK} rounds=1 method=fedquad_plus")
    assert found["rare_classes"] == {"covered": [FINDINGS[2]], "left_out": {}}
    [counts] = (
        (reply.tensors["update/class_counts"][:, 0] * 40).round()
        for node, task, reply in near.computed
        if (node.name, task.kind) == ("west", "read_out")
    )
    present, absent = counts[:-1].view(2, 3)
    assert present[2] == 1 and (present + absent).tolist() == [39] * 3 == [counts[-1]] * 3


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("method=fedproc", r"term \w+ \(Prototypes\) of fedproc"),
        ("method=fedquad_no_ce", "fedquad_no_ce has no head"),
        ("partition=classes", "partition=classes"),
        ("data.unseen_classes=0.5", "data.unseen_classes needs one label"),
    ],
)
def test_what_needs_one_class_is_refused_by_name(scans, tmp_path, overrides, cause):
    with pytest.raises(FedQuadError, match=cause):
        simulate(scans[0] / "all.csv", tmp_path / "run", overrides)
