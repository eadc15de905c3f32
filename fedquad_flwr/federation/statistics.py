"""Statistics that add up over clients, and the rule on which of them may leave a site."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import unfold

from fedquad_flwr.config.schema import Config
from fedquad_flwr.evaluation.products import linear
from fedquad_flwr.models.network import Network
from fedquad_flwr.tensors import Tensors, nest, under


def release(rows: Tensors, labels: Tensor, classes: int, min_count: int) -> Tensors:
    """Sum a row for each image by class. The sums and counts are per image, so they average.

    A class with fewer than `min_count` images is zeros, as if the client had none.
    """
    shares = _shares(labels, classes, min_count)
    sums = {name: _by_class(shares * each, labels, classes) for name, each in rows.items()}
    # Each sum has counts of its own, since other clients may not report all the same names.
    counts = {name: _by_class(shares, labels, classes) for name in rows}
    return nest("class_sums", sums) | nest("class_counts", counts)


@torch.no_grad()
def survey(
    subject: str,
    network: Network,
    cfg: Config,
    batches: Iterable[Tensor],
    labels: Tensor,
    min_count: int,
) -> Tensors:
    """Means over a client's images. The images of a class under `min_count` add nothing.

    patches: of the first layer's 3x3 patches and of their outer products.
    features: of the read-out's features by class, and of their outer products.
    """
    device, classes = network.mean.device, len(network.spec.classes)
    labels, start = labels.to(device), 0
    shares, totals = _shares(labels, classes, min_count), Tensors()
    for pixels in batches:
        part, start = slice(start, start + len(pixels)), start + len(pixels)
        if subject == "patches":
            patches = unfold(network.normalised(pixels.to(device)), 3).mT
            weighted = patches * (shares[part, :, None] / patches.shape[1])
            found = {"patch": weighted.sum((0, 1)), "products": (weighted.mT @ patches).sum(0)}
            found["share"] = shares[part].sum()
        else:
            rows = network.eval().read_out(pixels.to(device), cfg.model.readout)
            weighted = shares[part] * rows
            found = {"products": linear(weighted.T.contiguous(), rows.T)}
            found["class_sums"] = _by_class(weighted, labels[part], classes)
            found["class_counts"] = _by_class(shares[part], labels[part], classes)
        totals = {name: totals[name].add_(found[name]) for name in totals} or found
    if subject == "features":  # symmetric, and by far the largest thing sent
        square = totals["products"]
        totals["products"] = square.flatten().index_select(0, _upper(len(square), device))
    return totals


def unpack_symmetric(packed: Tensor, side: int) -> Tensor:
    upper = packed.new_zeros(side * side).put_(_upper(side, packed.device), packed).view(side, -1)
    return upper + upper.triu(1).T


def class_means(mean: Tensors) -> Tensors:
    """From the average of what clients released. A class that nobody released is NaN."""
    return {
        name: sums / mean[f"class_counts/{name}"]
        for name, sums in under("class_sums", mean).items()
    }


def _shares(labels: Tensor, classes: int, min_count: int) -> Tensor:
    """Each image's weight in its client's means. The rule is here, and every statistic obeys it."""
    return (labels.bincount(minlength=classes)[labels, None] >= min_count) / len(labels)


def _by_class(rows: Tensor, labels: Tensor, classes: int) -> Tensor:
    zeros = rows.new_zeros(classes, rows.shape[1])
    if rows.is_cuda:  # where index_add_ adds in any order, as index_put_ does on the CPU
        return zeros.index_put_((labels,), rows, accumulate=True)
    return zeros.index_add_(0, labels, rows)


@cache
def _upper(side: int, device: torch.device) -> Tensor:
    """The places of a square's upper triangle."""
    return torch.tensor(np.flatnonzero(~np.tri(side, k=-1, dtype=bool)), device=device)
