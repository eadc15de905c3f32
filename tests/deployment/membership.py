"""Tests of whether an image is among those whose sums the server has opened for a read-out."""

import copy
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from fedquad_flwr.federation import closed_form
from fedquad_flwr.models.network import Network
from fedquad_flwr.queries.statistics import unpack_symmetric


class Sums(NamedTuple):
    """Over the images."""

    products: torch.Tensor
    by_class: torch.Tensor
    counts: torch.Tensor

    @classmethod
    def of(cls, means, images):
        by_class, counts = (means[f"class_{name}"].double() for name in ("sums", "counts"))
        products = unpack_symmetric(means["products"], by_class.shape[1]).double()
        return cls(products * images, by_class * images, counts * images)

    def without(self, part):
        return Sums(*(whole - each for whole, each in zip(self, part, strict=True)))

    @property
    def centres(self):
        return self.by_class / self.counts.clamp_min(1)


class Opened(NamedTuple):
    network: Network
    sums: Sums


@contextmanager
def opened_sums():
    """A list that gains what the server gets for each read-out."""
    found, ask = [], closed_form.ask_for_features

    def record(population, model, clients):
        exchange = ask(population, model, clients)
        network = copy.deepcopy(model.network).eval()
        found.append(Opened(network, Sums.of(exchange.mean, exchange.sum.images)))
        return exchange

    with patch.object(closed_form, "ask_for_features", record):
        yield found


def attacks(sums, rows, labels, is_member):
    """The AUC of two tests, each with the settings that serve the attacker best.

    An image that is in the products has a low leverage under them. It also adds to their value
    along its own direction, which shows best once their largest directions are taken out. Both
    are tried on the products as they are, and on those about the class centres.
    """
    leverages, along = [], []
    within = sums.products - sums.centres.T @ sums.by_class
    for products, points in ((sums.products, rows), (within, rows - sums.centres[labels])):
        values, axes = torch.linalg.eigh(products)
        squares = (points.double() @ axes).square()
        ridges = values.sum().abs() * torch.logspace(-9, -1, 9)
        leverages += [-(squares / (values.clamp_min(0) + ridge)).sum(1) for ridge in ridges]
        kept = [len(values) - 2**k for k in range(int(np.log2(len(values))))]
        along += [squares[:, :k] @ values[:k] / squares[:, :k].sum(1) for k in kept]
    tests = {"leverage": leverages, "direction": along}
    return {name: max(roc_auc_score(is_member, each) for each in tests[name]) for name in tests}
