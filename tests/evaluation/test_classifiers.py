from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import StandardScaler

from fedquad_flwr.evaluation import classifiers
from fedquad_flwr.evaluation.probe import fit_probe


def blobs(count, classes, width=12, spread=1.0, seed=0):
    """Classes of unequal size, with axes whose scales span three orders of magnitude."""
    rng = np.random.default_rng(seed)
    labels = np.maximum(np.arange(count) % (classes + 2) - 2, 0)
    points = rng.normal(size=(classes, width))[labels] * spread + rng.normal(size=(count, width))
    points = points * np.logspace(0, -3, width) @ rng.normal(size=(width, width)) + 30
    return torch.tensor(points, dtype=torch.float32), torch.tensor(labels)


@pytest.mark.parametrize("count", [4, 70, 1500])
def test_knn_is_the_vote_of_ten_with_ties_to_the_nearest(count, monkeypatch):
    monkeypatch.setattr(classifiers, "DISTANCES", 1)
    points, labels = blobs(count + 150, 5)
    train, queries = points[:count], points[count:]
    expected = []
    for query in queries.double():
        nearest = (train - query).norm(dim=1).argsort()[:10]
        expected.append(Counter(labels[nearest].tolist()).most_common(1)[0][0])
    assert classifiers.knn(train, labels[:count], queries).tolist() == expected


@pytest.mark.parametrize(
    ("count", "classes", "spread"), [(300, 2, 1), (5000, 7, 1), (8, 3, 1), (400, 4, 30)]
)
def test_the_probe_is_scikit_learns_logistic_regression(count, classes, spread):
    points, labels = blobs(count, classes, spread=spread)
    points[:, 0] = 0.1
    standard = StandardScaler().fit_transform(points.double())
    theirs = LogisticRegression(C=1, solver="newton-cholesky", tol=1e-10).fit(standard, labels)
    ours = fit_probe(points, labels, classes)(points).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(standard), atol=0.01)


def test_the_probe_on_collapsed_embeddings_gives_the_commonest_class():
    labels = torch.tensor([0, 2, 2, 2, 3])
    assert classifiers.probe(torch.ones(5, 4), labels, torch.ones(2, 4), 5).tolist() == [2, 2]


def test_the_nearest_centre_is_scikit_learns_and_never_an_absent_class():
    points, labels = blobs(200, 4)
    centres = classifiers.class_centres(points, labels + 1, 5)
    theirs = NearestCentroid().fit(points.double(), labels + 1)
    assert centres[0].isnan().all()
    np.testing.assert_allclose(centres[1:], theirs.centroids_, rtol=1e-6)
    ours = classifiers.centre_logits(points, centres).argmax(1)
    assert ours.tolist() == theirs.predict(points.double()).tolist()
