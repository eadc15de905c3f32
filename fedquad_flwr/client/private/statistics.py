"""The small sums around training: the count, patches, class centres and confidence."""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, unfold

from fedquad_flwr.client.private.units import Units
from fedquad_flwr.data.labels import UNKNOWN
from fedquad_flwr.evaluation.classifiers import classifier
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.models.network import Network

TEMPERATURES = 2.0 ** np.arange(-5, 4)  # those that are tried
PATCH_SCALE = 30.0  # a photograph's products of patches are about this long


def count(units: Units) -> Tensor:
    return torch.tensor([float(len(np.unique(units.chosen[1])))])


def patches(units: Units) -> Tensor:
    """The products of the 3x3 patches, each with a 1 at its end, which gives their mean too."""

    def of_images(network: Network, rows: np.ndarray) -> Tensor:
        def products(pixels: Tensor) -> Tensor:
            found = unfold(network.normalised(pixels), 3)
            found = torch.cat([found, torch.ones_like(found[:, :1])], 1)
            return found @ found.mT / (found.shape[2] * PATCH_SCALE)

        return torch.cat([products(each) for each in units.pixels(rows).split(8)])

    return units.means(of_images)


def centres(units: Units) -> Tensor:
    """The embeddings' directions, summed by class."""

    def factors(network: Network, rows: np.ndarray, _size: int) -> tuple[Tensor, Tensor]:
        members = one_hot(units.labels(rows), units.classes).float()
        directions = normalize(_embeddings(units, network, rows))
        return members.view(*rows.shape, -1), directions.view(*rows.shape, -1)

    return units.products(factors)


def confidence(units: Units) -> Tensor:
    """At each temperature, the confidence less 1 if the answer is right. Scaled to length 1."""
    released = units.centres()

    def of_images(network: Network, rows: np.ndarray) -> Tensor:
        classify = classifier(network, released)
        logits, labels = classify(_embeddings(units, network, rows)), units.labels(rows)
        scaled = logits / logits.new_tensor(TEMPERATURES)[:, None, None]
        if labels.ndim == 1:
            gaps = scaled.softmax(2).amax(2) - (logits.argmax(1) == labels).float()
        else:  # an image counts as the mean of its known labels
            each, known = (
                scaled.abs().sigmoid() - ((logits > 0) == labels).float(),
                labels != UNKNOWN,
            )
            gaps = (each * known).sum(2) / known.sum(1).clamp_min(1)
        return gaps.T.contiguous() / len(TEMPERATURES) ** 0.5

    return units.means(of_images)


def _embeddings(units: Units, network: Network, rows: np.ndarray) -> Tensor:
    network = copy.copy(network)
    network.bf16 = False  # as `fedquad predict` computes
    return embed(network, units.order.store.pixels, rows.flatten())
