"""Each method's local training against a plain loop that is written from its definition."""

import copy
import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from float64 import float64
from test_loop import SGD, agree, supervised, train
from test_recorder import plain_layers, recorded_and_not  # noqa: F401
from torch.nn.functional import cosine_similarity, cross_entropy, mse_loss

from fedquad_flwr.client import loop
from fedquad_flwr.client.personal import personal_weights
from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.client.visit import ClientVisit
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.dataset import Images
from fedquad_flwr.federation.model import initial_replica, model_spec
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.objectives.sampling import epoch_batches

LABELS = np.repeat([0, 1, 2], [10, 7, 3])  # and none of the fourth class
COUNTS = [10, 7, 3, 0]


def visit_of(method, *overrides, round_=1, labels=LABELS, **more):
    small = ("local.epochs=2", "local.batch_size=8", "model.embedding=16", "model.backbone=cnn")
    cfg = compose([f"method={method}", *small, *SGD, *overrides])
    spec = model_spec(cfg, tuple("abcd"), 8, 1, None, None)
    replica = initial_replica(spec, 0, method=cfg.method)
    pixels = np.random.default_rng(0).integers(256, size=(len(labels), 8, 8, 1), dtype=np.uint8)
    store, index = ImageStore(Images(pixels, np.array(labels)), "cpu"), np.arange(len(labels))
    return ClientVisit(cfg, replica, store, index, 0, round_, replica.weights(), **more)


def logits_of(visit, network, batch):
    return network.head(supervised(visit, network, batch)[0])


def tensors_of(visit, parameters):
    """A flat vector, in the shapes of the network's parameters."""
    named = visit.replica.named(visit.received | {"parameters": parameters})
    return [named[name].clone() for name, _ in visit.replica.network.named_parameters()]


def squared_distance(network, others):
    return sum((a - b).square().sum() for a, b in zip(network.parameters(), others, strict=True))


def plain_training(visit, network, parameters, epochs, objective):
    """`epochs` of SGD on these parameters of the network, over the visit's batches."""
    for module in network.train().modules():
        module.momentum = 0.3439
    optimizer, rng = torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=1e-5), visit.rng("batches")
    for _ in range(epochs):
        for batch in epoch_batches(visit.store.labels, 8, True, rng):
            network.zero_grad()
            objective(network, batch).backward()
            optimizer.step()
    return network


def same_model(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-6, atol=1e-8)


def info_nce(z, labels, prototypes, temperature):
    return cross_entropy(cosine_similarity(z[:, None], prototypes, 2) / temperature, labels)


@float64()
def test_feddecorr():
    visit = visit_of("feddecorr")

    def objective(network, batch):
        z, loss = supervised(visit, network, batch)
        standard = (z - z.mean(0)) / (z.var(0) + 1e-8).sqrt()
        products = [standard[:, i] @ standard[:, j] for i, j in combinations(range(16), 2)]
        return loss + 0.1 * torch.stack(products).square().mean() / len(z)

    agree(visit, objective)


@float64()
def test_feduv():
    visit = visit_of("feduv")

    def objective(network, batch):
        z, loss = supervised(visit, network, batch)
        squares = torch.stack([(a - b).square().sum() for a, b in combinations(z, 2)])
        median = squares.sort().values[(len(squares) - 1) // 2]
        shortfall = torch.eye(4).std(0) - network.head(z).softmax(1).std(0)
        return loss + 0.5 * (-squares / median).exp().mean() + 2.5 * shortfall.relu().mean()

    agree(visit, objective)


@float64()
def test_fedlc():
    visit = visit_of("fedlc", "method.tau=2")
    margins = torch.tensor([2 * (count or 1e-8) ** -0.25 for count in COUNTS])

    def objective(network, batch):
        odds = (logits_of(visit, network, batch) - margins).exp()
        return -(odds[range(len(batch)), LABELS[batch]] / odds.sum(1)).log().mean()

    agree(visit, objective)


@float64()
def test_fedrs():
    visit, scales = visit_of("fedrs"), torch.tensor([1, 1, 1, 0.5])
    agree(visit, lambda net, b: cross_entropy(logits_of(visit, net, b) * scales, visit.labels[b]))


@float64()
def test_fedntd():
    visit = visit_of("fedntd", "method.temperature=3", "method.beta=2")
    teacher = copy.deepcopy(visit.replica.network).eval()

    def objective(network, batch):
        z, loss = supervised(visit, network, batch)
        pairs = network.head(z), logits_of(visit, teacher, batch).detach()
        for own, taught, label in zip(*pairs, LABELS[batch], strict=True):
            q, p = ((each[np.arange(4) != label] / 3).softmax(0) for each in (own, taught))
            loss = loss + 2 * 9 * (p * (p / q).log()).sum() / len(batch)
        return loss

    agree(visit, objective)


@float64()
def test_fedetf():
    visit = visit_of("fedetf")
    simplex = visit.replica.network.head.weight.clone()
    torch.testing.assert_close(simplex @ simplex.T, (4 * torch.eye(4) - 1) / 3)

    def objective(network, batch):
        z = supervised(visit, network, batch)[0]
        cosines = cosine_similarity(z[:, None], simplex, 2)
        logits = network.terms["simplex"]["scale"] * cosines + torch.tensor(COUNTS).log()
        return cross_entropy(logits, visit.labels[batch])

    agree(visit, objective)
    assert visit.replica.network.terms["simplex"]["scale"] != 1
    assert visit.replica.network.head.weight.equal(simplex)


@float64()
def test_fedmetric():
    visit = visit_of("fedmetric", "method.margin=-0.2")
    network = copy.deepcopy(visit.replica.network)

    def objective(network, batch):
        total = 0
        for z, label in zip(supervised(visit, network, batch)[0], LABELS[batch], strict=True):
            for c, proxy in enumerate(network.head.weight):
                cosine = cosine_similarity(z, proxy, 0)
                total = total + (1 - cosine if c == label else max(cosine + 0.2, 0)) ** 2
        return total / len(batch)

    plain_training(visit, network, network.parameters(), 2, objective)
    network.head.weight.data /= network.head.weight.data.norm(dim=1, keepdim=True)
    train(visit)
    same_model(visit.replica.network, network)
    assert not network.head.bias.any()


@float64()
def test_fedtrip_three_rounds_after_its_last_visit():
    first = visit_of("fedtrip", round_=2)
    start = tensors_of(first, first.received["parameters"])
    agree(first, lambda n, b: supervised(first, n, b)[1] + squared_distance(n, start) / 2)
    previous = tensors_of(first, first.weights()["parameters"])
    visit = visit_of("fedtrip", round_=5, state=first.state)

    def objective(network, batch):
        triplet = squared_distance(network, start) - squared_distance(network, previous) / 3
        return supervised(visit, network, batch)[1] + triplet / 2

    agree(visit, objective)


@float64()
def test_feddyn_keeps_the_papers_gradient_from_visit_to_visit():
    state, kept = {}, 0
    for _ in range(3):
        visit = visit_of("feddyn", "method.alpha=0.5", state=state)
        received = visit.received["parameters"]
        start, linear = tensors_of(visit, received), tensors_of(visit, kept + 0 * received)

        def objective(network, batch, visit=visit, start=start, linear=linear):
            inner = sum((a * b).sum() for a, b in zip(network.parameters(), linear, strict=True))
            pull = 0.25 * squared_distance(network, start)
            return supervised(visit, network, batch)[1] - inner + pull

        agree(visit, objective)
        kept = kept - 0.5 * (visit.weights()["parameters"] - received)


@float64()
def test_fedsam():
    visit = visit_of("fedsam")

    def objective(network, batch):
        """Its gradient is the one uphill. Only the first pass moves BatchNorm's statistics."""
        slope = torch.autograd.grad(supervised(visit, network, batch)[1], network.parameters())
        length, uphill = math.hypot(*(each.norm() for each in slope)), copy.deepcopy(network)
        for parameter, each in zip(uphill.parameters(), slope, strict=True):
            parameter.data += 0.05 * each / length
        there = torch.autograd.grad(supervised(visit, uphill, batch)[1], uphill.parameters())
        return sum((a * b).sum() for a, b in zip(network.parameters(), there, strict=True))

    agree(visit, objective)


@pytest.mark.parametrize("momentum", [0, 0.9])
@float64()
def test_fednova_sends_its_update_over_its_effective_steps(momentum):
    visit = visit_of("fednova", f"local.momentum={momentum}")
    agree(visit, lambda network, batch: supervised(visit, network, batch)[1])
    steps = (6 - momentum * (1 - momentum**6) / (1 - momentum)) / (1 - momentum)
    assert visit.reported["effective_steps"] == pytest.approx(steps)
    start = visit.received["parameters"]
    update = visit.weights()["parameters"] - start
    torch.testing.assert_close(visit.sent["parameters"], start + update / steps)


@float64()
def test_fedproto_leaves_out_a_class_without_a_prototype():
    prototypes = torch.randn(4, 16) * torch.tensor([[1], [0], [1], [1]])
    visit = visit_of("fedproto", shared={"prototypes": prototypes})

    def objective(network, batch):
        z, loss = supervised(visit, network, batch)
        pairs = zip(z, LABELS[batch], strict=True)
        return loss + mse_loss(
            z, torch.stack([own if c == 1 else prototypes[c] for own, c in pairs])
        )

    agree(visit, objective)
    assert not any(map(len, visit.weights().values()))


@float64()
def test_fedcrl_starts_from_a_blend_by_its_last_contrast():
    shared, state, keep, own = {"prototypes": torch.randn(4, 16)}, {}, 0, None
    for _ in range(2):
        visit, losses = visit_of("fedcrl", shared=shared, state=state), []
        network = copy.deepcopy(visit.replica.network)
        for name, tensor in network.state_dict().items() if own else ():
            share = 1 if name.startswith("head") else keep
            blend = share * own[name] + (1 - share) * tensor
            tensor.copy_(blend if tensor.is_floating_point() else blend.round())

        def objective(network, batch, visit=visit, losses=losses):
            z, loss = supervised(visit, network, batch)
            contrast = info_nce(z, visit.labels[batch], shared["prototypes"], 0.1)
            losses += [contrast.item()] * len(batch)
            return loss + contrast

        plain_training(visit, network, network.parameters(), 2, objective)
        train(visit)
        visit.replica.load(personal_weights(visit.received, visit.state))
        same_model(visit.replica.network, network)
        keep, own = math.exp(-0.8 * np.mean(losses)), network.state_dict()
    assert 0.01 < keep < 0.99


@float64()
def test_fedpcl_predicts_its_own_nearest_prototype():
    overall, clients = torch.randn(4, 16), torch.randn(3, 4, 16)
    visit = visit_of("fedpcl", shared={"prototypes": overall, "clients": clients})
    network = copy.deepcopy(visit.replica.network)

    def objective(network, batch):
        given = supervised(visit, network, batch)[0], visit.labels[batch]
        each = sum(info_nce(*given, one, 0.07) for one in clients) / 3
        return info_nce(*given, overall, 0.07) + each

    plain_training(visit, network, network.embedding.parameters(), 2, objective)
    train(visit)
    same_model(visit.replica.network.embedding, network.embedding)
    z = supervised(visit, network.eval(), np.arange(20))[0]
    own = torch.stack([z[c == LABELS].mean(0) for c in range(3)])
    queries = torch.nn.functional.normalize(torch.randn(200, 16))
    predicted = visit.replica.network.head(queries).argmax(1)
    assert predicted.equal(torch.cdist(queries, own).argmin(1))


@float64()
def test_fedrep_trains_the_head_and_then_the_body():
    visit = visit_of("fedrep", "local.epochs=3")
    network = copy.deepcopy(visit.replica.network)
    body = [*network.backbone.parameters(), *network.embedding.parameters()]
    for parameters, epochs in ((network.head.parameters(), 3), (body, 1)):
        plain_training(visit, network, parameters, epochs, lambda *x: supervised(visit, *x)[1])
    train(visit)
    same_model(visit.replica.network, network)

    plain_training(
        visit, network, network.head.parameters(), 3, lambda *x: supervised(visit, *x)[1]
    )
    list(loop.train(visit, final=True))
    visit.replica.load(personal_weights(visit.received, visit.state))
    same_model(visit.replica.network, network)


@float64()
def test_fedbabu_leaves_the_head_until_the_end():
    visit = visit_of("fedbabu", "method.tuning_epochs=3", "local.schedule=decay")
    network = copy.deepcopy(visit.replica.network)
    body = [*network.backbone.parameters(), *network.embedding.parameters()]
    plain_training(visit, network, body, 2, lambda *x: supervised(visit, *x)[1])
    train(visit)
    same_model(visit.replica.network, network)
    assert not visit.state

    visit.round = visit.rounds + 1
    plain_training(visit, network, network.parameters(), 3, lambda *x: supervised(visit, *x)[1])
    list(loop.train(visit, final=True))
    visit.replica.load(personal_weights(visit.received, visit.state))
    same_model(visit.replica.network, network)


@float64()
def test_ditto_goes_on_with_its_personal_model():
    state, personal = {}, None
    for _ in range(2):
        visit = visit_of("ditto", "method.personal_epochs=1", state=state)
        start = tensors_of(visit, visit.received["parameters"])
        personal = personal or copy.deepcopy(visit.replica.network)

        def objective(network, batch, visit=visit, start=start):
            return supervised(visit, network, batch)[1] + squared_distance(network, start) / 2

        plain_training(visit, personal, personal.parameters(), 1, objective)
        agree(visit, lambda *x, visit=visit: supervised(visit, *x)[1])
        visit.replica.load(personal_weights(visit.received, visit.state))
        same_model(visit.replica.network, personal)


def test_each_stage_keeps_an_optimiser_of_its_own():
    moments = []
    for method in ("ditto", "fedavg"):
        state = {}
        for _ in range(2):
            train(visit := visit_of(method, "local.keep_optimizer=true", state=state))
        moments.append(visit.weights()["parameters"])
    assert moments[0].equal(moments[1])


REPLAYED = "fedtrip feddecorr fedetf fedmetric fedlc fedrs fedntd feddyn fednova fedsam fedexp"


@pytest.mark.parametrize("method", f"{REPLAYED} fedrep fedbabu ditto fedproto fedcrl".split())
@pytest.mark.usefixtures("cuda", "plain_layers")
def test_another_clients_replayed_steps_give_the_same_bits(method):
    from fake_cuda import Graph

    given = {"shared": {"prototypes": torch.randn(4, 16)}, "round_": 3}
    first = visit_of(method, "local.batch_size=10", **given)
    earlier = replace(first, replica=Replica(copy.deepcopy(first.replica.network)), round=1)
    earlier.state, earlier.reported = {}, {}
    train(earlier)
    second = visit_of(method, "local.batch_size=10", state=dict(earlier.state), **given)
    second.index = np.arange(20) % 14  # other class counts
    recorded_and_not(first, second)
    assert Graph.replays >= 6


@pytest.mark.parametrize("labels", [[2], [1, 1, 1]])
@pytest.mark.parametrize("method", ["feddecorr", "feduv", "fedetf", "fedlc", "fedntd", "fedpcl"])
def test_tiny_clients_train_to_finite_weights(method, labels):
    train(visit := visit_of(method, labels=labels))
    assert visit.replica.parameters.isfinite().all() and visit.reported["loss"].isfinite()
