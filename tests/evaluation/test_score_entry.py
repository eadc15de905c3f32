import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.score import score
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.spec import ModelSpec


def problem(classes=3, head=True, absent=0):
    """Brighter images for later classes; the last `absent` classes have none."""
    rng = np.random.default_rng(0)

    def images(count):
        labels = np.arange(count) % (classes - absent)
        pixels = rng.integers(0, 60, (count, 8, 8, 1)) + 60 * labels[:, None, None, None]
        return Images(pixels.astype(np.uint8), labels)

    names = tuple("abcd"[:classes])
    spec = ModelSpec("cnn", 16, head, False, names, 8, 1, (100.0,), (50.0,))
    dataset = Dataset(Path(), names, (), images(90), images(30), np.ones((3, 1), np.int64))
    return initial_network(spec, 0), dataset


def test_a_full_score_has_every_protocol_and_is_plain_json():
    network, dataset = problem(classes=4, absent=1)
    scores = score(network, dataset, np.arange(90), full=True)
    summary = json.loads(json.dumps(scores.summary(), allow_nan=False))
    assert summary["accuracy"]["knn"] == summary["accuracy"]["probe"] == 100
    assert summary["per_class_accuracy"]["knn"] == [100, 100, 100, None]
    assert scores.train_centres[3].isnan().all()
    assert scores.analysis()["confusion_probe"].trace() == 30
    assert "binary" not in summary


def test_a_light_score_needs_no_training_images_and_no_head_scores_none():
    network, dataset = problem(head=False)
    scores = score(network, dataset, np.array([10**9]), full=False)
    assert scores.summary()["accuracy"] == {"head": None, "knn": None, "probe": None}
    assert scores.summary()["separation"] > 1
    assert scores.summary(scores.test_centres + 1)["embedding"]["centre_shift"] == pytest.approx(4)


@pytest.mark.parametrize("asked", [["knn"], ["head", "probe"], []])
def test_only_the_scores_asked_for_are_computed(asked):
    network, dataset = problem()
    everything = score(network, dataset, None, full=True).summary()["accuracy"]
    scores = score(network, dataset, None, full=True, scores=asked)
    assert scores.predictions.keys() - {"head", "centres"} == set(asked) - {"head"}
    assert scores.summary()["accuracy"] == {
        name: value if name in asked else None for name, value in everything.items()
    }


def test_the_head_alone_needs_no_training_images_and_no_head_still_gets_centres():
    assert score(*problem(), np.array([10**9]), full=True, scores=["head"]).train_centres is None
    assert score(*problem(head=False), None, full=True, scores=[]).predictions.keys() == {"centres"}


def test_large_images_go_through_the_network_one_by_one():
    network, _ = problem()
    batches = []
    network.forward = lambda images: batches.append(len(images)) or images[:, 0, :16, 0].float()
    pixels = np.random.default_rng(0).integers(0, 256, (9, 1024, 1024, 1), np.uint8)
    assert embed(network, pixels).tolist() == pixels[:, 0, :16, 0].tolist()
    assert batches == [1] * 9


def test_only_the_given_training_images_vote():
    network, dataset = problem()
    scores = score(network, dataset, np.flatnonzero(dataset.train.labels == 2), full=True)
    for protocol in ("knn", "probe", "centres"):
        assert scores.predictions[protocol].tolist() == [2] * 30


def test_the_final_labels_come_from_fp32_and_the_network_is_left_as_it_was():
    network, dataset = problem()
    exact = embed(network, dataset.test.pixels)
    network.bf16 = True
    assert torch.equal(score(network, dataset, None, full=True).embeddings, exact)
    assert network.bf16 and network.training
    assert network.backbone.norm1.num_batches_tracked == 0


@pytest.mark.parametrize("positive", [0, 1])
def test_two_classes_get_the_auroc_of_the_head(positive):
    network, dataset = problem(classes=2)
    scores = score(network, dataset, None, full=False, positive=positive)
    chances = network.head(scores.embeddings).softmax(1)[:, positive].detach()
    assert scores.summary()["binary"]["positive"] == "ab"[positive]
    assert scores.summary()["binary"]["auroc"] == roc_auc_score(
        dataset.test.labels == positive, chances
    )


def test_a_diverged_model_is_an_error_not_a_score():
    network, dataset = problem()
    network.embedding.bias.data[0] = torch.nan
    with pytest.raises(FedQuadError, match="not finite"):
        score(network, dataset, None, full=True)


def test_embeddings_have_the_same_bits_on_any_number_of_threads():
    network, _ = problem()
    pixels = np.random.default_rng(0).integers(0, 256, (70, 32, 32, 1), np.uint8)
    index = np.arange(70)[::-1]
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(embed(network, pixels, index))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], network.eval()(torch.from_numpy(pixels[index])))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_scores_as_the_cpu_does():
    network, dataset = problem()
    here = score(network, dataset, None, full=True).summary()
    there = score(network.cuda(), dataset, None, full=True).summary()
    assert there["accuracy"] == here["accuracy"]
    assert there["separation"] == pytest.approx(here["separation"], rel=1e-2)
