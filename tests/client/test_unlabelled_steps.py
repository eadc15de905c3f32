"""SimCLR, MoCo and guessed labels against plain loops, which get the same augmented images."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from fake_cuda import Graph
from float64 import float64
from test_loop import SGD, train, visit_of
from test_recorder import plain_layers, recorded_and_not  # noqa: F401
from torch.nn.functional import batch_norm, cross_entropy, normalize, relu

from fedquad_flwr.client import loop
from fedquad_flwr.client.unlabelled import with_guesses
from fedquad_flwr.methods.build import build_terms, with_modules
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.tensors import nest


@pytest.fixture
def steps(monkeypatch):
    """Each `Step` that the loop makes."""
    seen, forward = [], loop._forward
    monkeypatch.setattr(loop, "_forward", lambda *given: seen.append(forward(*given)) or seen[-1])
    return seen


def without_labels(*overrides):
    visit = visit_of(*overrides, *SGD, head=False)
    spec = replace(visit.replica.network.spec, term_modules=True, unit_length=True)
    replica = Replica(with_modules(initial_network(spec, 0), visit.cfg.method, 0))
    return replace(visit, replica=replica, received=replica.weights(), given_labels=np.full(20, -1))


def projected(network, pixels):
    first, *_, last = network.terms["contrast"]
    hidden = batch_norm(first(network(pixels)), None, None, training=True, eps=1e-8)
    return normalize(last(relu(hidden)))


def agree(visit, steps, objective, after=lambda network: None):
    network = copy.deepcopy(visit.replica.network).train()
    start = torch.cat([each.detach().flatten() for each in network.parameters()])
    optimizer = torch.optim.SGD(network.parameters(), 0.05, 0.9, weight_decay=1e-5)
    train(visit)
    for step in steps:
        optimizer.zero_grad()
        objective(network, step).backward()
        optimizer.step()
        after(network)
    ours, theirs = (
        torch.cat([each.flatten() for each in model.parameters()])
        for model in (visit.replica.network, network)
    )
    assert (ours - theirs).norm() < 1e-6 * (theirs - start).norm()


@float64()
def test_simclr(steps):
    def objective(network, step):
        count, second = len(step.pixels), step.views["second"].pixels
        assert not second.equal(step.pixels)
        z, total = torch.cat([projected(network, each) for each in (step.pixels, second)]), 0
        for i in range(2 * count):  # equation 1 of Chen et al.
            odds = (z @ z[i] / 0.2).exp()
            total -= (odds[(i + count) % (2 * count)] / (odds.sum() - odds[i])).log()
        return total / (2 * count)

    agree(without_labels("method=fedsimclr"), steps, objective)


@float64()
def test_moco(steps):
    visit = without_labels("method=fedmoco", "method.queue=12", "method.momentum=0.7")
    encoder, queue = copy.deepcopy(visit.replica.network).train(), []

    def objective(network, step):  # algorithm 1 of He et al., with the batch's other keys too
        keys = projected(encoder, step.views["key"].pixels).detach()
        logits = projected(network, step.pixels) @ torch.stack([*keys, *queue[:12]]).T / 0.2
        queue[:0] = keys
        return cross_entropy(logits, torch.arange(len(keys)))

    def follow(network):
        for key, query in zip(encoder.parameters(), network.parameters(), strict=True):
            key.data = 0.7 * key.data + 0.3 * query.data

    agree(visit, steps, objective, follow)


@pytest.mark.parametrize("method", ["fedsimclr", "fedmoco"])
@pytest.mark.usefixtures("cuda", "plain_layers")
def test_their_steps_replay(method):
    visits = [without_labels(f"method={method}", "local.batch_size=10") for _ in range(2)]
    visits[1].client = 1
    recorded_and_not(*visits)
    assert Graph.replays == 7


@float64()
def test_fedquad_semi(steps):
    settings = ("method=fedquad_semi", "method.keep=0.8", "method.warm_up=0.25", *SGD)
    known = [0] * 7 + [1, 2, 3]
    visit = visit_of(*settings, labels=known + [3] * 30)
    teacher = Replica(initial_network(visit.replica.network.spec, 1))
    pixels = torch.from_numpy(visit.store.pixels)
    with torch.no_grad():
        teacher.network.head.weight *= 3000
        teacher.network.head.bias -= teacher.network.head(teacher.network.eval()(pixels)).mean(0)
        chances = teacher.network.head(teacher.network(pixels)).softmax(1)
    # The labels' counts are 7, 1, 1, 1. So chi-square is 10.8, of which chance explains 3.
    mix = 3 / 10.8 * 0.25 + (1 - 3 / 10.8) * torch.tensor([0.7, 0.1, 0.1, 0.1])
    chances = chances[10:]
    for _ in range(2):
        chances = normalize(chances * mix / chances.mean(0), p=1)
    surest = sorted(range(30), key=lambda row: -chances[row].max())[:24]
    expected = dict(enumerate(known)) | {10 + row: int(chances[row].argmax()) for row in surest}
    assert len({expected[row] for row in expected if row >= 10}) > 1

    shared = nest("teacher", teacher.weights()) | {"teacher rounds": torch.tensor(5.0)}
    given = (np.arange(10), np.arange(10, 40), build_terms(visit.cfg.method), visit.replica)
    assert not with_guesses(visit.store, *given, shared, rounds=21).guessed  # still warming up
    rows, labels, guessed = with_guesses(visit.store, *given, shared, rounds=20)
    visit, seen = replace(visit, index=rows, given_labels=labels, guessed=guessed), []

    def objective(network, step):
        seen.extend(batch := rows[step.positions].tolist())
        z, truth = network(step.pixels), torch.tensor([expected[row] for row in batch])
        ours, valid = step.quadruplets, step.quadruplets.valid
        partners = torch.cdist(ours.partners.detach(), ours.anchor.detach()).argmin(2)
        assert (truth[partners[0]] == truth).all() and (truth[partners[1]] != truth)[valid[0]].all()
        near, far1, far2 = ((z - z[each]).norm(dim=1) for each in partners)
        hinges = relu(near - far1 + 1) * valid[0] + relu(near - far2 + 0.5) * valid[1]
        return cross_entropy(network.head(z), truth) + 0.5 * hinges.mean()

    agree(visit, steps, objective)
    assert sorted(seen) == sorted([*expected, *range(10)])  # two epochs of the true labels
