import numpy as np
import pytest
import torch
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN

from fedquad_flwr.evaluation import retrieval as module
from fedquad_flwr.evaluation.retrieval import retrieval


def by_the_library(embeddings, labels):
    names = {"recall_at_1": "precision_at_1", "map_at_r": "mean_average_precision_at_r"}
    knn = CustomKNN(LpDistance(normalize_embeddings=False))
    calculator = AccuracyCalculator(tuple(names.values()), knn_func=knn, device=torch.device("cpu"))
    found = calculator.get_accuracy(embeddings, labels)
    return {ours: 100 * found[theirs] for ours, theirs in names.items()}


def clusters(seed, count, classes):
    """Overlapping classes of very different sizes, some of one image and some of none."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, count, p=rng.dirichlet([0.5] * classes))
    points = rng.normal(size=(classes, 8))[labels] + rng.normal(size=(count, 8))
    return torch.tensor(points).float(), torch.tensor(labels)


def test_by_hand():
    # From 0, 1, 3 and 7 the two nearest are: (hit, miss), (hit, miss), none, and (miss, hit).
    found = retrieval(torch.tensor([[0.0], [1], [3], [7]]), torch.tensor([0, 0, 1, 0]))
    assert found == pytest.approx({"recall_at_1": 200 / 3, "map_at_r": 100 * 1.25 / 3})


@pytest.mark.parametrize("seed", range(8))
def test_matches_pytorch_metric_learning(seed, monkeypatch):
    monkeypatch.setattr(module, "DISTANCES", 1)  # many pieces
    points, labels = clusters(seed, 40 + 60 * seed, 2 + 5 * seed)
    expected = pytest.approx(by_the_library(points, labels), abs=0.01)
    assert retrieval(points, labels) == expected
    assert retrieval(points + 1000, labels) == expected


def test_a_collapsed_embedding_gains_nothing_from_the_order_of_the_images():
    labels = torch.arange(4).repeat_interleave(10)
    assert retrieval(torch.ones(40, 3), labels) == {"recall_at_1": 0, "map_at_r": 0}


def test_no_score_where_no_class_has_two_images():
    assert retrieval(torch.randn(3, 2), torch.arange(3)) == {"recall_at_1": None, "map_at_r": None}


def test_a_sample_of_queries_searches_all_the_images(monkeypatch):
    monkeypatch.setattr(module, "MOST_QUERIES", 10)
    pairs = torch.arange(500).repeat(2)  # a sampled gallery would lack the partners
    found = retrieval(torch.randn(500, 8)[pairs], pairs)
    assert found == {"recall_at_1": 100, "map_at_r": 100}
