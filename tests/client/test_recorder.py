"""When a recorded step is reused, with a stand-in for CUDA's graphs."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from fake_cuda import Graph
from test_loop import SGD, train, visit_of

from fedquad_flwr.client.recorder import Recorder

IMAGES = torch.arange(10.0)


def serve(recorder, images=IMAGES, scale=1, held=(1.0,), rows=(1, 2), steps=3):
    """A client's total, as its steps add it up and as it should be, and its calls of Python."""
    recorder.begin(images)
    total, factors, calls = recorder.hold(torch.zeros(())), recorder.hold(torch.tensor(held)), []

    def step(packed):
        calls.append(packed)
        total.add_(scale * images[packed[0] % 10].sum() * factors.sum())

    run = recorder.replaying(step, scale)
    for _ in range(steps):
        run(torch.tensor([rows]))
    assert total == steps * scale * sum(held) * sum(images[row] for row in rows)
    return len(calls)


def test_a_step_is_run_then_recorded_then_replayed_for_other_clients(cuda):
    recorder = Recorder(None, "cpu")
    assert serve(recorder) == 2
    assert serve(recorder, held=(5.0,), rows=(7, 3)) == 0


@pytest.mark.parametrize(
    "other",
    [{"scale": 2}, {"held": (1.0, 2.0)}, {"held": (2,)}, {"images": -IMAGES}, {"rows": (1, 2, 3)}],
    ids=["settings", "held shape", "held type", "images", "batch size"],
)
def test_no_recording_is_reused_across(cuda, other):
    recorder = Recorder(None, "cpu")
    serve(recorder)
    assert serve(recorder, **other) == 2
    assert serve(recorder) == (2 if "images" in other else 0)


def test_recordings_do_not_pile_up(cuda, monkeypatch):
    monkeypatch.setattr("fedquad_flwr.client.recorder.MOST_RECORDINGS", 3)
    recorder = Recorder(None, "cpu")
    assert [serve(recorder, scale=each) for each in (1, 2, 3, 1, 4, 1)] == [2, 2, 2, 0, 2, 2]


def recorded_and_not(*visits):
    """Train each visit as it is, and again on one replica whose steps are recorded."""
    torch.set_num_threads(1)
    recorder, replica, store = Recorder(None, "cpu"), None, visits[0].store
    store.resident = torch.from_numpy(store.pixels)
    for plain in visits:
        replica = replica or type(plain.replica)(copy.deepcopy(plain.replica.network))
        given = {"replica": replica, "store": store, "state": dict(plain.state), "reported": {}}
        recorded = replace(plain, recorder=recorder, **given)
        train(plain)
        train(recorded)
        for part in ("state", "reported"):
            torch.testing.assert_close(vars(recorded)[part], vars(plain)[part], rtol=0, atol=0)
        torch.testing.assert_close(recorded.weights(), plain.weights(), rtol=0, atol=0)


@pytest.fixture
def plain_layers(monkeypatch):
    """The CPU's own kernels compute in NumPy, which no graph would record."""
    unchanged = staticmethod(lambda images, bf16: images)
    monkeypatch.setattr("fedquad_flwr.models.cnn.PaperCNN.prepare", unchanged)


def test_real_steps_replay_to_the_same_bits_as_the_settings_change(cuda, plain_layers):
    changes = [(), (), ("method.beta=2",), ("local.weight_decay=0.1",), ("model.bn_momentum=1",)]
    visits = [visit_of(*SGD, "local.batch_size=10", *each) for each in changes]
    for client, visit in enumerate(visits):
        visit.client, visit.index = client, np.roll(visit.index, client)
    recorded_and_not(*visits)
    assert Graph.replays == 4 * 5 - 4  # all but the first step of each of four settings


def test_a_replayed_step_trains_each_clients_own_local_layers(cuda, plain_layers):
    settings = ("method=moon", "+method.parameters.local=[BatchNorm]", "local.augment=flip", *SGD)
    first = visit_of(*settings, "local.epochs=1", "local.batch_size=10")
    train(first)
    visits = [visit_of(*settings, "local.batch_size=20", state=s) for s in ({}, dict(first.state))]
    recorded_and_not(*visits)
    assert Graph.replays == 3
    assert not visits[0].state["local/buffers"].equal(visits[1].state["local/buffers"])
