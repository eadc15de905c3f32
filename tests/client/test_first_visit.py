"""MOON on a client that has no previous model."""

import copy

import pytest
import torch
from torch.nn.functional import cosine_similarity, cross_entropy

from fedquad_flwr.models.replica import Replica
from tests.client.test_loop import train, visit_of

ONE_STEP = ("method=moon", "local.epochs=1", "local.batch_size=64")


@pytest.mark.parametrize("first_visit", ["untrained", "none"])
def test_the_loss_of_a_first_step(first_visit):
    visit = visit_of(*ONE_STEP, f"method.first_visit={first_visit}")
    local, toward = (copy.deepcopy(visit.replica.network) for _ in range(2))
    own = Replica(copy.deepcopy(local))
    own.load(visit.untrained())
    pixels = torch.from_numpy(visit.store.pixels)
    z = local.train()(pixels)
    alike = [cosine_similarity(z, each.eval()(pixels)) for each in (toward, own.network)]
    contrast = cross_entropy(torch.stack(alike, 1) / 0.5, torch.zeros(len(z), dtype=int))
    expected = cross_entropy(local.head(z), visit.labels) + contrast * (first_visit == "untrained")
    train(visit)
    assert visit.reported["loss"].item() == pytest.approx(expected.item(), rel=1e-4)


def test_each_client_has_an_untrained_network_of_its_own():
    visit = visit_of(*ONE_STEP)
    own = visit.untrained()["parameters"]
    visit.round = 7
    assert torch.equal(own, visit.untrained()["parameters"])
    visit.client = 1
    for other in (visit.untrained(), visit.received):
        assert abs(torch.corrcoef(torch.stack([own, other["parameters"]])[:, -4000:])[0, 1]) < 0.1
