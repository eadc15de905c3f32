"""How many workers there are, where, and how many messages they get at once. Ray never starts."""

import logging
import os
import random
import threading
from itertools import count
from types import SimpleNamespace

import pytest
from flwr.app import Message, RecordDict

from fedquad_flwr.config.compose import compose
from fedquad_flwr.flower import actors, engine, launch, session
from fedquad_flwr.flower.actors import ActorPool, Needs, place
from fedquad_flwr.flower.transport import Transport


@pytest.mark.parametrize(
    ("nodes", "asked", "gpus", "workers"),
    [
        ([{"CPU": 5}], {"num_cpus": 2}, False, [(2, 0), (2, 0), (1, 0)]),
        ([{"CPU": 1}, {"CPU": 0}], {"num_cpus": 2}, False, [(1, 0)]),
        ([{"CPU": 16, "GPU": 2}, {"CPU": 8}], {"num_cpus": 2, "num_gpus": 0}, True, [(2, 1)] * 2),
        ([{"CPU": 4, "GPU": 1}], {"num_cpus": 2, "num_gpus": 0.25}, True, [(1, 0.25)] * 4),
    ],
)
def test_placement(nodes, asked, gpus, workers):
    assert [tuple(each.values()) for each in place(nodes, asked, gpus)] == workers


@pytest.fixture
def on_cluster(monkeypatch):
    """A pool on made-up nodes. A worker is a number, and those in `faulty` have a bad GPU."""

    def build(nodes, needs, faulty=()):
        numbers, killed = count(), []
        alive = [{"Alive": True, "Resources": each} for each in nodes]
        monkeypatch.setattr(actors.ray, "nodes", lambda: alive)
        monkeypatch.setattr(actors.ray, "kill", killed.append)
        monkeypatch.setattr(ActorPool, "_start", lambda *_: next(numbers))
        faults = dict.fromkeys(faulty, "too old")
        monkeypatch.setattr(actors, "_gpu_faults", lambda each: map(faults.get, each))
        return ActorPool(needs, {"num_cpus": 2}), killed

    return build


def test_few_clients_on_many_threads_get_the_cores_for_them(on_cluster):
    built, _ = on_cluster([{"CPU": 32}], Needs("head", False, clients=4, threads=8))
    assert [each["num_cpus"] for each in built.resources] == [8] * 4


def test_workers_take_no_more_cores_than_there_are_and_leave_less_than_one_a_client(on_cluster):
    rng = random.Random(0)
    for _ in range(300):
        cores, clients, threads = rng.randint(1, 200), rng.randint(1, 40), rng.randint(1, 8)
        built, _ = on_cluster([{"CPU": cores}], Needs("head", False, clients, threads))
        assert min(cores - clients + 1, clients * threads) <= built.cores <= cores
        assert len(built.resources) <= clients


def test_a_faulty_gpu_is_left_out_for_one_that_works(on_cluster, said):
    built, killed = on_cluster([{"CPU": 8, "GPU": 4}], Needs("head", True, clients=2), faulty={0})
    assert built.on_gpus and built._actors == [1, 2] and killed == [0]
    assert "A GPU is left out: too old" in said.text


def test_without_a_working_gpu_every_core_gets_to_work(on_cluster):
    built, killed = on_cluster([{"CPU": 8, "GPU": 1}], Needs("head", True, clients=9), faulty={0})
    assert not built.on_gpus and built.cores == 8 and killed == [0]


def test_a_hundred_messages_are_at_the_workers_at_once(monkeypatch):
    """Each is answered only when all have arrived. Flower's own runtime stops at 32."""
    together = threading.Barrier(100, timeout=20)

    def run(app, message, context):
        together.wait()
        return Message(RecordDict(), reply_to=message), context

    def run_all(runs, grid, shared):
        shared.needs.set_result(Needs(None, False, 100))
        room, [node] = shared.capacity(), grid.get_node_ids()
        messages = [Message(RecordDict(), node, "query", group_id=str(n)) for n in range(room)]
        return [reply.has_error() for reply in Transport(grid, shared).deliver(messages, None)]

    workers = SimpleNamespace(resources=[{}] * 25, depth=4, run=run, close=lambda: None)
    monkeypatch.setattr(engine, "start_ray", lambda *_: None)
    monkeypatch.setattr(engine, "ActorPool", lambda *_: workers)
    monkeypatch.setattr(session, "run_all", run_all)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `simulate` changes both
    monkeypatch.setattr(logging.getLogger("flwr"), "level", logging.getLogger("flwr").level)
    assert launch.simulate([compose([])]) == [False] * 100
