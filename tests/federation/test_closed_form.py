"""The whitened first layer and the solved classifier, against pooled data."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn.functional import conv2d

from fedquad_flwr.federation.closed_form import ask_for_features, whiten
from fedquad_flwr.inference import load
from fedquad_flwr.models.closed_form import discriminant
from fedquad_flwr.participation import select
from fedquad_flwr.queries.statistics import unpack_symmetric


def test_the_discriminant_is_scikit_learns():
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 3], 4000, p=[0.6, 0.3, 0.1])  # nobody has class 2
    x = rng.normal(size=(4000, 6)) @ rng.normal(size=(6, 6)) + rng.normal(size=(4, 6))[labels] + 3
    rows, one_hot = torch.tensor(x), torch.eye(4, dtype=torch.float64)[labels]
    layers = discriminant(one_hot.T @ rows / 4000, one_hot.mean(0), rows.T @ rows / 4000, 4000)
    embeddings = rows.float() @ layers["embedding.weight"].T + layers["embedding.bias"]
    chances = (embeddings @ layers["head.weight"].T + layers["head.bias"]).softmax(1)
    theirs = LinearDiscriminantAnalysis().fit(x, labels).predict_proba(x)
    assert np.abs(chances[:, [0, 1, 3]].numpy() - theirs).mean() < 0.003
    assert not chances[:, 2].any()


@pytest.mark.parametrize("least", [0, 5])
def test_feature_sums_are_the_pooled_images_less_the_small_classes(federation, least):
    built = federation(
        "model.readout=mirrored",
        "runtime.precision=fp32",
        f"privacy.min_class_count={least}",
        "local.batch_size=16",
    )
    population, clients = built.population, [1, 2, 3]
    mean = ask_for_features(population, built.replica, clients).mean
    train, held = population.dataset.train, [population.split.clients[c] for c in clients]
    index = [
        i for own in held for i in own if (train.labels[own] == train.labels[i]).sum() >= least
    ]
    total = sum(map(len, held))
    assert (len(index) < total) == bool(least)
    with torch.no_grad():
        rows = built.replica.network.read_out(torch.tensor(train.pixels[index]), "mirrored")
    one_hot = torch.eye(10)[train.labels[index]]
    torch.testing.assert_close(mean["class_sums"], one_hot.T @ rows / total)
    torch.testing.assert_close(unpack_symmetric(mean["products"], 1792), rows.T @ rows / total)


def test_the_first_layer_gives_every_direction_of_a_patch_the_same_weight(federation):
    built = federation()
    population, network = built.population, built.replica.network
    index = np.concatenate(
        [population.split.clients[c] for c in select(population.cfg, population.sizes, 1)]
    )
    images = network.normalised(torch.tensor(population.dataset.train.pixels[index]))

    def unevenness():
        outputs = conv2d(images, network.backbone.conv1.weight).transpose(0, 1).flatten(1)
        spectrum = torch.linalg.eigvalsh(outputs.cov())[-9:]
        return spectrum[-1] / spectrum[0]

    before = unevenness()
    whiten(population, built.replica)
    assert unevenness() < 10 < 30 < before


def test_the_recipe_ships_its_solved_classifier_and_counts_its_bytes(drive, federation):
    plain, plus = drive(), drive("method=fedquad_plus")
    assert plus.summary["accuracy"]["head"] > 90 > plain.summary["accuracy"]["head"]
    assert plus.lines[-1]["accuracy"] == plus.summary["accuracy"]
    assert plus.model == drive("method=fedquad_plus", "runtime.nodes=40").model
    test = federation().population.dataset.test
    network = load(plus.path).network
    right = network.head(network(torch.tensor(test.pixels))).argmax(1).numpy() == test.labels
    assert 100 * right.mean() == pytest.approx(plus.summary["accuracy"]["head"])
    trained = len({client for line in plus.lines for client in line["clients"]})
    extra = 4 * (trained * (1792 * 1793 // 2 + 10 * 1793) + 4 * (81 + 9 + 1))
    assert plus.summary["bytes"]["up"] == plain.summary["bytes"]["up"] + extra
