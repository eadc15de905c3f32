"""Each loss, and its gradient, against a plain loop or pytorch-metric-learning."""

import math

import numpy as np
import pytest
import torch
from pytorch_metric_learning import distances, reducers
from pytorch_metric_learning import losses as pml
from torch.nn.functional import cosine_similarity, cross_entropy

from fedquad_flwr.objectives import losses, sample_quadruplets
from fedquad_flwr.objectives.sampling import PartnerSampler


def batch(seed, labels=None):
    torch.manual_seed(seed)
    labels = torch.arange(24) % 4 if labels is None else torch.tensor(labels)
    z = torch.randn(len(labels), 5, dtype=torch.float64, requires_grad=True)
    index, _ = PartnerSampler(labels.numpy()).draw(
        np.arange(len(labels)), np.random.default_rng(seed)
    )
    return z, labels, sample_quadruplets(z, labels, np.random.default_rng(seed)), index


def assert_same(ours, theirs, z):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, z)[0] for each in (ours, theirs)))
    assert ours > 0


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("labels", [None, [0, 0, 1, 1, 1], [0, 0, 0, 1, 2, 2, 3]])
def test_fedquad_and_chens_quadruplet(labels, power):
    z, y, quadruplets, index = batch(1, labels)

    def d(i, j):
        return ((z[i] - z[j]) ** 2).sum() ** (power / 2)

    ours, chens = 0, 0
    for a, (p, n1, n2) in enumerate(index.T):
        if (y == y[a]).sum() > 1:
            first = max(d(a, p) - d(a, n1) + 1.0, 0)
            ours, chens = ours + first, chens + first
            if len(y.unique()) > 2:
                ours = ours + max(d(a, p) - d(a, n2) + 0.5, 0)
                chens = chens + max(d(a, p) - d(n1, n2) + 0.5, 0)
    for loss, plain in ((losses.fedquad_loss, ours), (losses.quadruplet_loss, chens)):
        found = loss(quadruplets, 1.0, 0.5, power == 2)
        torch.testing.assert_close(found, plain / len(y))
        both = (torch.autograd.grad(x, z, retain_graph=True)[0] for x in (found, plain / len(y)))
        torch.testing.assert_close(*both)


@pytest.mark.parametrize("labels", [[3], [3, 3, 3], [0, 1, 2]])
def test_without_a_triplet_the_loss_is_exactly_zero(labels):
    z, _, quadruplets, _ = batch(0, labels)
    loss = losses.fedquad_loss(quadruplets) + losses.quadruplet_loss(quadruplets, 1, 1, True)
    assert loss == 0 and not torch.autograd.grad(loss, z)[0].any()


def test_equal_embeddings_have_finite_gradients():
    z, labels = torch.ones(6, 4, requires_grad=True), torch.arange(6) % 3
    loss = losses.fedquad_loss(sample_quadruplets(z, labels))
    assert loss == 1.5 and torch.autograd.grad(loss, z)[0].isfinite().all()


def test_triplet():
    z, y, quadruplets, index = batch(2)
    plain = distances.LpDistance(normalize_embeddings=False)
    theirs = pml.TripletMarginLoss(1.0, distance=plain, reducer=reducers.MeanReducer())
    triplets = (torch.arange(len(y)), torch.tensor(index[0]), torch.tensor(index[1]))
    assert_same(losses.triplet_loss(quadruplets, 1.0, False), theirs(z, y, triplets), z)


@pytest.mark.parametrize("labels", [None, [0, 0, 0, 1, 2, 2, 3]])
def test_supcon(labels):
    z, y, *_ = batch(3, labels)
    theirs = pml.SupConLoss(0.07, reducer=reducers.MeanReducer())
    assert_same(losses.supcon_loss(z, y, 0.07), theirs(z, y), z)


def test_fedrcl_penalty():
    z, y, *_ = batch(4)
    total = 0
    for i in range(len(y)):
        alike = [cosine_similarity(z[i], z[k], 0) for k in range(len(y)) if k != i and y[k] == y[i]]
        terms = [torch.exp(s / 0.05) for s in alike if s > 0.7]
        # The paper's log(sum + exp(1 / t)), less its constant 1 / t.
        total = total + torch.log(sum(terms, z.new_tensor(math.exp(20)))) - 20
    assert_same(losses.relaxation_penalty(z, y, 0.05, 0.7), total / len(y), z)


def test_moon():
    z, *_ = batch(5)
    toward, away = torch.randn_like(z), torch.randn_like(z)
    up, down = (torch.exp(cosine_similarity(z, other) / 0.5) for other in (toward, away))
    assert_same(losses.model_contrast(z, toward, away, 0.5), -(up / (up + down)).log().mean(), z)


def test_fedproc_leaves_out_classes_without_a_prototype():
    z, y, *_ = batch(6)
    prototypes = torch.randn(4, 5, dtype=torch.float64)
    prototypes[3] = 0
    logits = cosine_similarity(z[y < 3, None], prototypes[:3], 2)
    plain = cross_entropy(logits, y[y < 3], reduction="sum") / len(y)
    assert_same(losses.prototype_contrast(z, y, prototypes, 1.0), plain, z)
