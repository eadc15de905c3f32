import itertools
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import StandardScaler
from torch.overrides import TorchFunctionMode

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


def test_the_probe_of_many_classes_with_a_long_tail_is_scikit_learns_too():
    rng = np.random.default_rng(0)
    labels = np.r_[np.arange(300), (rng.random(500) ** 3 * 300).astype(int)]
    points = (rng.normal(size=(300, 4))[labels] * 3 + rng.normal(size=(800, 4))).astype(np.float32)
    standard = StandardScaler().fit_transform(points.astype(float))
    theirs = LogisticRegression(C=1, solver="newton-cg", tol=1e-8).fit(standard, labels)
    ours = fit_probe(torch.tensor(points), torch.tensor(labels), 300)(torch.tensor(points))
    np.testing.assert_allclose(ours.softmax(1), theirs.predict_proba(standard), atol=0.005)


def test_the_probe_shares_no_op_among_threads_which_would_stall_on_busy_cores():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            threads.add(torch.get_num_threads())
            return func(*args, **kwargs or {})

    (points, labels), threads, before = blobs(200, 4), set(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with Watch():
            fit_probe(points, labels, 4)
        assert (threads, torch.get_num_threads()) == ({1}, 3)
    finally:
        torch.set_num_threads(before)


def test_a_slow_probe_logs_its_steps_and_a_quick_one_says_nothing(said, monkeypatch):
    fit_probe(*blobs(200, 4), 4)
    assert not said.text
    seconds = itertools.count(step=6.0)
    monkeypatch.setattr("fedquad_flwr.evaluation.heartbeat.time", Mock(monotonic=seconds.__next__))
    fit_probe(*blobs(200, 4), 4)
    assert "the probe, step 2" in said.text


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
