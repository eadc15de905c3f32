"""What decides how clients share a GPU. tests/cuda/ has the tests that need one."""

import numpy as np
import pytest

from fedquad_flwr.client.executors import Replicas
from fedquad_flwr.client.streams import Streams, deal, streams_that_fit
from fedquad_flwr.config.compose import compose
from fedquad_flwr.methods import CrossEntropy
from fedquad_flwr.models.spec import ModelSpec


@pytest.mark.parametrize("seed", range(5))
def test_every_client_gets_one_stream_and_the_streams_about_equal_work(seed):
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


def test_large_clients_of_one_size_never_share_a_stream():
    assert all(len(queue) == 1 for queue in deal(dict.fromkeys(range(8), 5000), [{5000}] * 8, 128))


@pytest.mark.parametrize(
    ("backbone", "size", "streams"), [("cnn", 32, 16), ("cnn", 224, 1), ("timm/resnet18", 8, 1)]
)
def test_steps_that_fill_a_gpu_get_it_alone(backbone, size, streams):
    spec = ModelSpec(backbone, 16, True, False, ("a", "b"), size, 1, (0.0,), (1.0,))
    assert streams_that_fit(compose([]), spec, 5000) == streams


def test_a_subclass_must_itself_promise_that_it_can_be_replayed():
    assert CrossEntropy.replayable
    assert not type("Mine", (CrossEntropy,), {}).replayable
    assert type("Mine", (CrossEntropy,), {"replayable": True}).replayable


def served(cuda, streams, sizes, *overrides):
    """The stream, client and executor of each step, in the order of their launch."""
    steps = []

    def run(client, executor):
        for _ in range(sizes[client]):
            assert cuda.synchronised
            steps.append((cuda.current, client, executor))
            yield

    streams.serve(run, sizes, compose(list(overrides)))
    assert cuda.current == "default"
    return steps


def streams_of(size):
    spec = ModelSpec("cnn", 16, True, False, ("a", "b"), size, 1, (0.0,), (1.0,))
    return Streams(Replicas(spec, 0, "cpu", False))


def test_streams_take_turns_and_each_keeps_its_own_replica(cuda, monkeypatch):
    monkeypatch.setattr("fedquad_flwr.client.streams.MOST_STREAMS", 2)
    streams = streams_of(8)
    steps = served(cuda, streams, {7: 4, 8: 2, 9: 1})
    assert [step[:2] for step in steps] == [(0, 7), (1, 8), (0, 7), (1, 8), (0, 7), (1, 9), (0, 7)]
    steps += served(cuda, streams, {1: 2, 2: 4})
    assert [step[:2] for step in steps[7:9]] == [(0, 2), (1, 1)]  # where their sizes are recorded
    used = {(stream, id(each.replica), id(each.recorder)) for stream, _, each in steps}
    assert [len(set(column)) for column in zip(*used, strict=True)] == [len(used)] * 3 == [2] * 3


def test_a_step_that_fills_the_gpu_is_not_recorded(cuda):
    steps = served(cuda, streams_of(1024), {0: 2, 1: 2})
    assert [(s, client, each.recorder) for s, client, each in steps] == [
        (0, client, None) for client in (0, 0, 1, 1)
    ]
