"""The local loop against PyTorch's own modules and optimisers, used the usual way."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from float64 import float64
from torch.nn.functional import cosine_similarity, cross_entropy, relu

from fedquad_flwr.client import loop
from fedquad_flwr.client.device import choose_precision
from fedquad_flwr.client.store import ImageStore
from fedquad_flwr.client.visit import ClientVisit
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.augment import augment, draw_moves
from fedquad_flwr.data.dataset import Images
from fedquad_flwr.models.network import initial_network
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.objectives.sampling import PartnerSampler, epoch_batches

SGD = ("local.optimizer=sgd", "local.lr=0.05")


def train(visit):
    list(loop.train(visit))


def visit_of(*overrides, labels=None, head=True, **more):
    cfg = compose(["local.epochs=2", "local.batch_size=8", *overrides])
    labels = np.arange(20) % 4 if labels is None else np.array(labels)
    pixels = np.random.default_rng(0).integers(256, size=(len(labels), 8, 8, 1), dtype=np.uint8)
    model = cfg.model
    spec = ModelSpec(model.backbone, 16, head, model.frozen, tuple("abcd"), 8, 1, (128.0,), (70.0,))
    spec = replace(spec, local_layers=cfg.layers("local"))
    replica, store = Replica(initial_network(spec, 0)), ImageStore(Images(pixels, labels), "cpu")
    return ClientVisit(cfg, replica, store, np.arange(len(labels)), 0, 1, replica.weights(), **more)


def agree(visit, objective, momentum=0.3439, rates=None):
    """Train a copy by `objective(network, batch)`, and compare how far each weight has moved."""
    local, network = visit.cfg.local, copy.deepcopy(visit.replica.network).train()
    start = copy.deepcopy(network.state_dict())
    for module in network.modules():
        module.momentum = momentum
    settings = {"lr": local.lr, "weight_decay": 1e-5}
    optimizer = torch.optim.Adam(network.parameters(), **settings)
    if local.optimizer == "sgd":
        optimizer = torch.optim.SGD(network.parameters(), momentum=local.momentum, **settings)
    rng = visit.rng("batches")
    for lr in rates or local.epochs * [local.lr]:
        optimizer.param_groups[0]["lr"] = lr
        for batch in epoch_batches(visit.store.labels, local.batch_size, True, rng):
            optimizer.zero_grad()
            objective(network, batch).backward()
            optimizer.step()
    train(visit)
    for name, ours in visit.replica.network.state_dict().items():
        theirs = network.state_dict()[name]
        moved = (theirs - start[name]).double().norm()
        assert (ours - theirs).double().norm() <= 1e-6 * moved, name


def supervised(visit, network, batch):
    z = network(torch.from_numpy(visit.store.pixels[batch]))
    return z, cross_entropy(network.head(z), visit.labels[batch])


@pytest.mark.parametrize(
    "settings", [(), SGD, (*SGD, "local.momentum=0"), ("local.batch_size=64",)]
)
@float64()
def test_fedavg(settings):
    visit = visit_of("method=fedavg", *settings)
    agree(visit, lambda network, batch: supervised(visit, network, batch)[1])


@pytest.mark.parametrize("sampler", ["offline", "batch"])
@float64()
def test_fedquad_is_algorithm_1(sampler):
    visit = visit_of(f"method.sampler={sampler}", *SGD)
    rng = visit.rng("partners")

    def objective(network, batch):
        z, loss = supervised(visit, network, batch)
        if sampler == "offline":  # from all the client's images, with a pass for each role
            index, valid = PartnerSampler(visit.store.labels).draw(batch, rng)
            partners = [network(torch.from_numpy(visit.store.pixels[role])) for role in index]
        else:
            index, valid = PartnerSampler(visit.store.labels[batch]).draw(
                np.arange(len(batch)), rng
            )
            partners = [z[role] for role in index]
        near, far1, far2 = ((z - each).norm(dim=1) for each in partners)
        first, second = torch.from_numpy(valid)
        return (
            loss + 0.5 * (relu(near - far1 + 1) * first + relu(near - far2 + 0.5) * second).mean()
        )

    agree(visit, objective, momentum=0.1 if sampler == "offline" else 0.3439)


@pytest.mark.parametrize(
    ("round_", "span", "rates"),
    [(3, 1, [0.05] * 4), (4, 1, [0.025] * 4), (1, 4, [0.05, 0.05, 0.05, 0.025])],
)
@float64()
def test_decay_over_the_rounds_and_within_training_alone(round_, span, rates):
    settings = ("local.schedule=decay", "rounds=4", "local.epochs=4")
    visit = visit_of("method=fedavg", *SGD, *settings, span=span)
    visit.round = round_
    agree(visit, lambda network, batch: supervised(visit, network, batch)[1], rates=rates)


@float64()
def test_fedprox():
    visit = visit_of("method=fedprox", "method.mu=2", *SGD)
    start = [each.detach().clone() for each in visit.replica.network.parameters()]

    def objective(network, batch):
        pairs = zip(network.parameters(), start, strict=True)
        return supervised(visit, network, batch)[1] + sum((a - b).square().sum() for a, b in pairs)

    agree(visit, objective)


@float64()
def test_moon_on_a_second_visit():
    first = visit_of("method=moon", *SGD)
    train(first)
    second = visit_of("method=moon", *SGD, state=first.state)
    frozen = [copy.deepcopy(each.replica.network).eval() for each in (second, first)]

    def objective(network, batch):
        z, loss = supervised(second, network, batch)
        alike = [cosine_similarity(z, supervised(second, m, batch)[0].detach()) for m in frozen]
        return loss + cross_entropy(torch.stack(alike, 1) / 0.5, torch.zeros(len(z), dtype=int))

    agree(second, objective)


@float64()
def test_scaffold_under_plain_sgd_is_option_2():
    size = len(visit_of().replica.parameters)
    torch.manual_seed(0)
    server, own = 0.01 * torch.randn(2, size)
    plain = ("method=scaffold", *SGD, "local.momentum=0", "local.weight_decay=0")
    visit = visit_of(*plain, shared={"control": server}, state={"control": own})
    train(visit)
    expected = own - server + (visit.received["parameters"] - visit.replica.parameters) / (6 * 0.05)
    torch.testing.assert_close(visit.state["control"], expected)
    torch.testing.assert_close(visit.reported["control"], visit.state["control"] - own)


@float64()
def test_fedproc_blends_by_round():
    prototypes = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
    visit = visit_of("method=fedproc", "rounds=4", *SGD, shared={"prototypes": prototypes})
    visit.round = 2

    def objective(network, batch):
        z, loss = supervised(visit, network, batch)
        pull = cross_entropy(cosine_similarity(z[:, None], prototypes, 2), visit.labels[batch])
        return 0.75 * pull + 0.25 * loss

    agree(visit, objective)


@pytest.mark.parametrize("labels", [[2], [1, 1], [0, 1, 1], [0] * 8 + [1], [0, 1] * 8 + [2]])
@pytest.mark.parametrize(
    "settings",
    [(), ("method.sampler=offline",), ("method=fedrcl",), ("method.mining=semihard",)],
)
def test_tiny_clients_train_to_finite_weights(labels, settings):
    visit = visit_of(*settings, labels=labels)
    train(visit)
    weights = visit.weights()
    assert all(each.isfinite().all() for each in weights.values())
    assert not torch.equal(weights["parameters"], visit.received["parameters"])


def test_one_image_trains_a_resnet_whose_maps_shrink_to_one_pixel():
    visit = visit_of("model.backbone=resnet18", "local.epochs=1", labels=[1])
    train(visit)
    assert visit.replica.parameters.isfinite().all()


@pytest.mark.parametrize(("labels", "share"), [([0, 0, 1, 1], 0), ([0, 0, 0, 1, 2], 0.6)])
def test_the_share_of_anchors_with_a_full_quadruplet(labels, share):
    visit = visit_of(labels=labels)
    train(visit)
    assert visit.reported["quadruplet_share"] == pytest.approx(share)


@pytest.mark.parametrize("augmented", ["none", "flip_crop"])
def test_a_frozen_backbone_neither_changes_nor_travels(augmented):
    visit = visit_of("model.frozen=true", f"local.augment={augmented}")
    network = visit.replica.network
    before = copy.deepcopy(network.state_dict())
    train(visit)
    changed = {
        k for k, tensor in network.state_dict().items() if not torch.equal(tensor, before[k])
    }
    assert changed == {"embedding.weight", "embedding.bias", "head.weight", "head.bias"}
    assert sum(map(len, visit.weights().values())) == 257 * 16 + 17 * 4


def test_augmentation_is_a_flip_and_a_reflected_shift():
    image = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0)), "reflect")
    crops = [padded[y : y + 16, x : x + 16] for y in range(5) for x in range(5)]
    batch, rng = torch.from_numpy(np.stack([image] * 600)), np.random.default_rng(1)
    for crop, views in ((True, crops), (False, [image])):
        expected = {view[:, ::step].tobytes() for view in views for step in (1, -1)}
        moves = torch.from_numpy(draw_moves(len(batch), 16, crop, rng))
        assert {each.numpy().tobytes() for each in augment(batch, moves)} == expected


@pytest.mark.parametrize(("feature", "chosen"), [("avx512_bf16", "bf16"), ("avx512_f", "fp32")])
def test_bf16_only_where_the_cpu_has_instructions_for_it(monkeypatch, feature, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert choose_precision("auto", "cpu") == chosen
