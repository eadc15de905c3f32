"""What decides how clients share a GPU. tests/cuda/ has the tests that need one."""

import numpy as np
import pytest

from fedquad_flwr.config.compose import compose
from fedquad_flwr.methods import CrossEntropy
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.training.streams import deal, lanes_that_fit


@pytest.mark.parametrize("seed", range(5))
def test_every_client_gets_one_lane_and_the_lanes_about_equal_work(seed):
    rng, met = np.random.default_rng(seed), [set() for _ in range(8)]
    for _ in range(5):
        sizes = dict(enumerate(rng.integers(1, 300, 100).tolist()))
        queues = deal(sizes, met, 128)
        assert sorted(client for queue in queues for client in queue) == list(sizes)
        loads = [sum(sizes[client] for client in queue) for queue in queues]
        assert max(loads) < 1.1 * np.mean(loads)


def test_small_clients_go_where_their_size_is_recorded():
    rng, met = np.random.default_rng(0), [set() for _ in range(16)]
    for _ in range(20):
        deal(dict(enumerate(rng.integers(10, 40, 20).tolist())), met, 128)
    assert sum(map(len, met)) < 100  # dealt blindly, 400 clients would make about 270


def test_large_clients_of_one_size_never_share_a_lane():
    assert all(len(queue) == 1 for queue in deal(dict.fromkeys(range(8), 5000), [{5000}] * 8, 128))


@pytest.mark.parametrize(
    ("backbone", "size", "lanes"), [("cnn", 32, 16), ("cnn", 224, 1), ("timm/resnet18", 8, 1)]
)
def test_steps_that_fill_a_gpu_get_it_alone(backbone, size, lanes):
    spec = ModelSpec(backbone, 16, True, False, ("a", "b"), size, 1, (0.0,), (1.0,))
    assert lanes_that_fit(compose([]), spec, 5000) == lanes


def test_a_subclass_must_itself_promise_that_it_can_be_replayed():
    assert CrossEntropy.replayable
    assert not type("Mine", (CrossEntropy,), {}).replayable
    assert type("Mine", (CrossEntropy,), {"replayable": True}).replayable
