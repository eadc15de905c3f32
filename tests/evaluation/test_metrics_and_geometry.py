import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn

from fedquad_flwr.evaluation import geometry, metrics
from fedquad_flwr.models.spec import ModelSpec

SPEC = ModelSpec("cnn", 2, True, False, ("ill", "well"), 8, 1, (0.0,), (1.0,))


@pytest.mark.parametrize("seed", range(3))
def test_accuracies_match_scikit_learn(seed):
    labels, predicted = np.random.default_rng(seed).integers(0, 4, (2, 90))
    matrix = metrics.confusion(torch.tensor(labels), torch.tensor(predicted), 5)
    assert matrix.tolist() == sklearn.confusion_matrix(labels, predicted, labels=range(5)).tolist()
    assert metrics.accuracy(matrix) == pytest.approx(100 * np.mean(labels == predicted))
    balanced = sklearn.balanced_accuracy_score(labels, predicted)
    assert metrics.balanced_accuracy(matrix) == pytest.approx(100 * balanced)
    assert metrics.per_class_accuracy(matrix)[4] is None


def test_sensitivity_is_the_recall_of_the_positive_class():
    counts = {"confusion": [[3, 1], [5, 5]], "histograms": [[4, 0], [6, 4]]}
    binary = metrics.summarise({k: torch.tensor(v) for k, v in counts.items()}, SPEC, 0)["binary"]
    assert binary == {"positive": "ill", "auroc": 0.7, "sensitivity": 75, "specificity": 50}


@pytest.mark.parametrize("scale", [0.5, 3, 30])
def test_auroc_with_ties_and_from_the_histograms_of_two_sites(scale):
    rng = np.random.default_rng(0)
    truth = torch.tensor(rng.random(600) < 0.3)
    odds = (torch.tensor(rng.normal(size=600)) + truth).round(decimals=1) * scale
    expected = sklearn.roc_auc_score(truth, odds)
    logits, labels = torch.stack([0 * odds, odds], 1), truth.long()
    assert metrics.auroc(metrics.histograms(logits, labels, exact=True)) == pytest.approx(expected)
    summed = sum(metrics.histograms(logits[site::2], labels[site::2]) for site in (0, 1))
    assert metrics.auroc(summed) == pytest.approx(expected, abs=0.002)
    assert metrics.auroc(metrics.histograms(logits[truth], labels[truth], exact=True)) is None


@pytest.mark.parametrize("seed", range(3))
def test_the_counts_of_sites_add_up_to_those_of_their_pooled_images(seed):
    rng = np.random.default_rng(seed)
    logits, labels = torch.tensor(rng.normal(size=(80, 2))), torch.tensor(rng.integers(0, 2, 80))
    sites = rng.integers(0, 3, 80)
    pooled, *parts = (
        metrics.count(torch.nn.Identity(), SPEC, logits[rows], labels[rows], final=True)
        for rows in (sites >= 0, sites == 0, sites == 1, sites == 2)
    )
    assert pooled.keys() == {"confusion", "images", "gaps", "histograms"}
    assert all(torch.equal(sum(part[name] for part in parts), pooled[name]) for name in pooled)
    expected = 100 * sklearn.accuracy_score(labels, logits.argmax(1))
    assert metrics.summarise(pooled, SPEC)["accuracy"]["head"] == pytest.approx(expected)


def test_distances_match_all_pairs_taken_plainly():
    rng = np.random.default_rng(0)
    labels = torch.tensor(rng.choice([0, 1, 3], 700, p=[0.6, 0.3, 0.1]))
    points = (torch.tensor(rng.normal(size=(700, 6))) + labels[:, None] + 100).float()
    distances = (points[:, None] - points).double().norm(dim=2)
    same = labels[:, None] == labels
    intra, inter = distances[same & ~torch.eye(700).bool()].mean(), distances[~same].mean()
    found = geometry.geometry(points, labels)
    assert (found.intra, found.inter) == pytest.approx((float(intra), float(inter)), rel=1e-5)
    assert found.separation == pytest.approx(float(inter / intra), rel=1e-5)


def test_effective_rank_counts_equal_directions():
    axes = torch.eye(8)[:3]
    assert geometry.effective_rank(torch.cat([axes, -axes]) + 5) == pytest.approx(3, abs=1e-4)


def test_what_has_no_meaning_is_none():
    collapsed = geometry.geometry(torch.ones(4, 3), torch.tensor([0, 0, 1, 1]))
    assert collapsed == geometry.Geometry(0, 0, None, None)
    assert geometry.geometry(torch.eye(3), torch.zeros(3).long()).inter is None
    assert geometry.geometry(torch.eye(3), torch.arange(3)).intra is None


def test_centre_shift_skips_absent_classes():
    after = torch.tensor([[3.0, 4.0], [0.0, 1.0], [torch.nan, torch.nan]])
    assert geometry.centre_shift(torch.zeros(3, 2), after) == 3
