"""A step that cannot fit is refused, and a long round says how far it is."""

import re
import subprocess
import sys

import pytest

from fedquad_flwr.client.loop import train
from fedquad_flwr.client.memory import bytes_per_image, clients_that_fit
from fedquad_flwr.config.compose import compose
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec

PEAK = """
import resource, sys, torch
from tests.client.test_memory import network
model, pixels = network(sys.argv[1], 128), torch.zeros(32, 128, 128, 3, dtype=torch.uint8)
model(pixels[:2, :16, :16]).sum().backward()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
model(pixels).sum().backward()
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""


def network(backbone, size, frozen=False):
    spec = ModelSpec(backbone, 128, True, frozen, ("a", "b"), size, 3, (128.0,) * 3, (64.0,) * 3)
    return Network(spec)


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
@pytest.mark.parametrize("backbone", ["cnn", "resnet18"])
def test_the_estimate_is_near_what_the_system_measures(backbone, request):
    # Through a shell, since a process inherits the peak of the one that it replaces.
    words = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", PEAK, backbone]
    measured = int(subprocess.check_output(words, cwd=request.config.rootpath))
    assert 0.7 < 32 * bytes_per_image(network(backbone, 128)) / measured < 2


def test_the_batch_size_that_a_refusal_names_fits_and_the_next_does_not():
    model = network("cnn", 224)

    def fit(*overrides, images=400):
        return clients_that_fit(compose(["runtime.memory=8", *overrides]), model, images)

    with pytest.raises(FedQuadError, match=r"128 images of 224 pixels .*data\.size") as refusal:
        fit()
    most = int(re.search(r"local.batch_size=(\d+)", str(refusal.value))[1])
    assert fit(f"local.batch_size={most}") == fit(images=most) == 1
    assert fit(f"local.batch_size={most // 3}") in (2, 3)
    for overrides in (
        [f"local.batch_size={most + 1}"],
        [f"local.batch_size={most}", "method.sampler=offline"],
    ):
        with pytest.raises(FedQuadError):
            fit(*overrides)


def test_a_long_round_logs_its_progress(federation, said, monkeypatch):
    monkeypatch.setattr("fedquad_flwr.client.progress.SECONDS", -1)
    federation("clients=1", "participation=1", "local.batch_size=719", rounds=1)
    shares = re.findall(r"round 1: (\d+)% of 1 clients' work, about (\S+) to go", said.text)
    assert [share for share, _ in shares] == ["25", "50", "75", "100"]  # 1,438 images, two epochs
    assert shares[-1][1] == "0:00:00"


def test_a_round_of_many_short_tasks_logs_its_progress(federation, said, monkeypatch):
    monkeypatch.setattr("fedquad_flwr.evaluation.heartbeat.SECONDS", 0)
    federation("runtime.nodes=4", rounds=1)
    pattern = r"round 1: (\d) of 4 clients have delivered, after \d+ s, with about \d+ s to go"
    assert re.findall(pattern, said.text) == ["1", "2", "3"]


def test_a_run_trains_one_client_at_a_time_where_two_would_not_fit(federation, monkeypatch):
    at_once, training = [], set()

    def watched(visit):
        training.add(visit.client)
        for _ in train(visit):
            at_once.append(len(training))
            yield
        training.remove(visit.client)

    monkeypatch.setattr("fedquad_flwr.client.answers.train", watched)
    monkeypatch.setattr("fedquad_flwr.client.memory.room", lambda *_: 20e6)  # a step needs 18 MB
    federation("partition=iid", "local.epochs=4", rounds=1)
    assert at_once == [1] * 16
    monkeypatch.setattr("fedquad_flwr.client.memory.room", lambda *_: 10e6)
    with pytest.raises(FedQuadError, match="a step on 36 images of 8 pixels"):
        federation("partition=iid")
