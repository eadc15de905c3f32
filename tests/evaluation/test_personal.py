"""Scores on each client's own test images."""

import numpy as np
import pytest
import torch

from fedquad_flwr.evaluation.personal import personal_summary
from fedquad_flwr.simulation.own_tests import OwnTests

SKEWED = ("clients=12", "participation=0.5", "partition.alpha=0.1", "eval.scores=[head]")


def test_the_worst_tenth_by_hand():
    found = personal_summary([*range(30, 90, 5), None])  # a tenth of 12 is rounded up
    assert list(found.values()) == [57.5, 32.5, 12]
    assert list(personal_summary([]).values()) == [None, None, 0]


def test_own_test_images_have_the_true_class_mix_of_the_client(federation):
    split = federation(*SKEWED, "partition.label_noise=0.5").population.split
    tests = OwnTests(split, 0)
    for client in np.flatnonzero(split.sizes):
        test, held = tests.of(client), split.source.train.labels[split.clients[client]]
        mix = np.bincount(test.images.labels, test.weights, 10)
        assert mix == pytest.approx(np.bincount(held, minlength=10))
        assert len(set(test.rows)) == len(test.rows)
        assert np.array_equal(test.images.pixels, split.source.test.pixels[test.rows])


@pytest.mark.parametrize(
    "settings",
    [
        ("method=fedper",),
        ("method=fedavg", "eval.personal=true"),
        ("method=fedavg", "eval.personal=true", "partition.feature_skew=1"),
    ],
)
def test_the_scores_are_those_of_a_plain_loop(federation, settings):
    run = federation(*SKEWED, *settings, rounds=2)
    summary, split = run.final_model().evaluation.summary, run.population.split
    trained, scores = sorted({c for line in run.lines for c in line["clients"]}), []
    for client in trained:
        run.replica.load(run.state.weights | run.client_states.get(client, {}))
        network, test = run.replica.network.eval(), OwnTests(split, 0).of(client)
        network.bf16 = False
        said = network.head(network(torch.tensor(test.images.pixels))).argmax(1).numpy()
        labels, shares = test.images.labels, split.counts[client] / split.sizes[client]
        scores.append(sum(100 * shares[c] * (said[labels == c] == c).mean() for c in set(labels)))
        through_camera = (test.images.pixels != split.source.test.pixels[test.rows]).any()
        assert through_camera == ("partition.feature_skew=1" in settings)
    assert summary["personal_clients"] == len(trained) <= 10
    assert summary["personal_accuracy"] == pytest.approx(np.mean(scores))
    assert summary["personal_worst_tenth"] == pytest.approx(min(scores))


def test_a_shared_model_is_scored_so_only_on_request(federation):
    summary = federation(*SKEWED, "rounds=1", rounds=1).final_model().evaluation.summary
    assert "personal_accuracy" not in summary
    headless = federation(*SKEWED, "method=supcon", "eval.personal=true", "rounds=1", rounds=1)
    assert headless.final_model().evaluation.summary["personal_accuracy"] > 50
