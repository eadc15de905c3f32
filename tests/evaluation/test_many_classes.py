"""Nothing may grow with classes squared, nor hold images times classes at once."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import accuracy_score, recall_score
from torch.overrides import TorchFunctionMode

from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation import metrics
from fedquad_flwr.evaluation.score import score
from fedquad_flwr.models.closed_form import discriminant
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.spec import ModelSpec


class LargestTensor(TorchFunctionMode):
    """Sees the calling thread alone."""

    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.fixture
def largest():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with LargestTensor() as watch:
        yield watch
    torch.set_num_threads(before)


def test_counts_of_10000_classes_are_small_add_up_and_give_scikit_learns_scores():
    rng = np.random.default_rng(0)
    labels = rng.permutation(30_000) % 10_000
    predicted = np.where(rng.random(30_000) < 0.6, labels, rng.integers(0, 10_000, 30_000))
    sites = [torch.tensor(np.stack([labels, predicted])[:, site::2]) for site in (0, 1)]
    counts = sum(metrics.confusion(*each, 10_000) for each in sites)
    assert counts.numel() <= 20_000
    assert metrics.accuracy(counts) == pytest.approx(100 * accuracy_score(labels, predicted))
    recall = recall_score(labels, predicted, average=None)
    np.testing.assert_allclose(metrics.per_class_accuracy(counts), 100 * recall)


def test_scoring_3000_classes_makes_nothing_of_classes_times_classes_or_images(
    largest, monkeypatch
):
    monkeypatch.setattr("fedquad_flwr.evaluation.lbfgs.MAX_STEPS", 2)
    names = tuple(map(str, range(3000)))
    pixels = np.random.default_rng(0).integers(0, 256, (3000, 4, 4, 1), np.uint8)
    images = Images(pixels, np.arange(3000))
    dataset = Dataset(Path(), names, (), images, images, np.ones((3, 1), np.int64))
    network = initial_network(ModelSpec("cnn", 8, True, False, names, 4, 1, (99.0,), (50.0,)), 0)
    found = score(network, dataset, None, full=True)
    assert found.summary()["accuracy"]["knn"] > 99  # each test image is its own nearest neighbour
    assert max(largest.size, *(each.size for each in found.analysis().values())) < 3000**2 / 2


def test_a_head_solved_for_more_classes_than_features_is_scikit_learns_discriminant(largest):
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 600
    points = rng.normal(size=(600, 6))[labels] * 4 + rng.normal(size=(3000, 6))
    rows = torch.tensor(points)
    sums = torch.zeros(600, 6).double().index_add(0, torch.tensor(labels), rows) / 3000
    layers = discriminant(sums, torch.full((600,), 1 / 600), rows.T @ rows / 3000, 3000)
    assert largest.size < 600**2
    embeddings = rows.float() @ layers["embedding.weight"].T + layers["embedding.bias"]
    ours = (embeddings @ layers["head.weight"].T + layers["head.bias"]).argmax(1).numpy()
    assert np.mean(ours == LinearDiscriminantAnalysis().fit(points, labels).predict(points)) > 0.99


def test_a_probe_too_large_for_memory_is_refused_before_training(drive, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2200, 4, 4), np.uint8)
    np.savez(tmp_path / "own.npz", train_images=pixels, train_labels=np.arange(2200) % 1100)
    with pytest.raises(FedQuadError, match=r"model\.embedding.*eval\.scores"):
        drive("data=custom", f"data.path={tmp_path / 'own.npz'}", "model.embedding=8192")
    assert not list(tmp_path.rglob("metrics.jsonl"))
