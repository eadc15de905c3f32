"""Statistics of a client's images that average over clients, and how the server reads them."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import unfold

from fedquad_flwr.evaluation.products import linear
from fedquad_flwr.evaluation.threads import side_by_side
from fedquad_flwr.models.closed_form import SOLVERS, solved_head
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.objectives.targets import target_of
from fedquad_flwr.privacy import noise
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.tensors import Tensors, nest, under


def class_sums(rows: Tensors, labels: Tensor, classes: int, threshold: Threshold) -> Tensors:
    """Sum a row for each image by class. The sums and counts are per image, so they average.

    A small class is zeros, as if the client had none.
    """
    return _sums_and_counts(rows, labels, classes, threshold.shares(labels, classes))


def _sums_and_counts(rows: Tensors, labels: Tensor, classes: int, shares: Tensor) -> Tensors:
    sums = {name: _by_class(shares * each, labels, classes) for name, each in rows.items()}
    # Each sum has counts of its own, since other clients may not report all the same names.
    counts = {name: _by_class(shares, labels, classes) for name in rows}
    return nest("class_sums", sums) | nest("class_counts", counts)


def class_means(mean: Tensors) -> Tensors:
    """From the average of the clients' `class_sums`. A class that nobody reported is NaN."""
    return {
        name: sums / mean[f"class_counts/{name}"]
        for name, sums in under("class_sums", mean).items()
    }


def described_sums(
    rows: Callable[[Tensor], Tensors],
    network: Network,
    batches: Iterable[Tensor],
    labels: Tensor,
    threshold: Threshold,
) -> Tensors:
    """`class_sums` of the `rows` of each batch's embeddings, which are never held all at once."""

    def of_batch(pixels: Tensor, labels: Tensor, shares: Tensor) -> Tensors:
        return _sums_and_counts(rows(network.eval()(pixels)), labels, classes, shares)

    classes = len(network.spec.classes)
    return _summed(of_batch, network, batches, labels, threshold)


def patch_means(
    network: Network, batches: Iterable[Tensor], labels: Tensor, threshold: Threshold
) -> Tensors:
    """Of the first layer's 3x3 patches, and of their outer products. Zeros, for too few."""

    def of_batch(pixels: Tensor, _labels: Tensor, shares: Tensor) -> Tensors:
        patches = unfold(network.normalised(pixels), 3).mT
        weighted = patches * (shares[..., None] / patches.shape[1])
        products = (weighted.mT @ patches).sum(0)
        return {"patch": weighted.sum((0, 1)), "products": products, "share": shares.sum()}

    totals = _summed(of_batch, network, batches, labels, threshold)
    patches = _released(labels, network, threshold) * (network.spec.size - 2) ** 2
    if noise.are_too_few(patches, len(totals["patch"]), threshold):
        return {name: torch.zeros_like(each) for name, each in totals.items()}
    return totals


def feature_means(
    readout: str, network: Network, batches: Iterable[Tensor], labels: Tensor, threshold: Threshold
) -> Tensors:
    """Of the read-out's features by class, and of their outer products' upper triangle.

    A real site with few images adds noise to the products, and sends samples of that `noise`.
    """
    classes, images = len(network.spec.classes), len(labels)

    def of_batch(pixels: Tensor, labels: Tensor, shares: Tensor) -> Tensors:
        rows = network.eval().read_out(pixels, readout)
        weighted = shares * rows
        return {
            "products": linear(weighted.T.contiguous(), rows.T),
            "class_sums": _by_class(weighted, labels, classes),
            "class_counts": _by_class(shares, labels, classes),
            "moments": torch.stack([weighted, rows / images, rows.square() / images]).sum(1),
        }

    totals = _summed(of_batch, network, batches, labels, threshold)
    square, moments = totals["products"], totals.pop("moments")
    if threshold.secret is not None:
        released = _released(labels, network, threshold)
        deviation = _noise_deviation(square, moments, images, released, threshold)
        square, totals["noise"] = noise.with_noise(square, deviation / images, threshold.secret)
    return totals | {
        "products": square.flatten().index_select(0, _upper(len(square), square.device))
    }


def solved_layers(mean: Tensors, images: int, spec: ModelSpec, readout: str) -> Tensors:
    """The last layers that the average `feature_means` of this many images give."""
    sums, shares = mean["class_sums"], mean["class_counts"][:, 0]
    products = unpack_symmetric(mean["products"], sums.shape[1])
    deviation = float(mean["noise"].double().square().mean().sqrt()) if "noise" in mean else 0.0
    solver = partial(SOLVERS[spec.target], noise=deviation)
    solve = partial(
        partial(solved_head, solver) if readout == "head" else solver, sums, shares, products
    )
    # On one thread, so that its bits don't depend on the cores.
    return side_by_side(solve, [images], sums.device)[0]


def unpack_symmetric(packed: Tensor, side: int) -> Tensor:
    upper = packed.new_zeros(side * side).put_(_upper(side, packed.device), packed).view(side, -1)
    return upper + upper.triu(1).T


@torch.no_grad()
def _summed(
    of_batch: Callable[[Tensor, Tensor, Tensor], Tensors],
    network: Network,
    batches: Iterable[Tensor],
    labels: Tensor,
    threshold: Threshold,
) -> Tensors:
    """The total of `of_batch(pixels, labels, shares)` over a client's batches."""
    labels, start, totals = labels.to(network.mean.device), 0, Tensors()
    shares = threshold.shares(labels, len(network.spec.classes))
    for pixels in batches:
        part, start = slice(start, start + len(pixels)), start + len(pixels)
        found = of_batch(pixels.to(labels.device), labels[part], shares[part])
        totals = {name: totals[name].add_(found[name]) for name in totals} or found
    return totals


def _noise_deviation(
    products: Tensor, moments: Tensor, images: int, released: int, threshold: Threshold
) -> float:
    """In a site's summed products. It adds its share even if the threshold leaves it no images.

    `moments` holds the released images' part of the mean, then the mean and mean square of all.
    """
    in_sum = threshold.pooled * released / images  # as if the others left out as many
    if not (variance := noise.own_variance(in_sum, len(products), threshold.sites)):
        return 0.0
    part, mean, mean_square = moments.double()
    scatter = products - part.outer(part) * (images / max(released, 1))
    total = float((mean_square - mean.square()).sum().clamp_min(0))
    return total * noise.fine_share(scatter.float(), released) * variance**0.5


def _released(labels: Tensor, network: Network, threshold: Threshold) -> int:
    """How many of a client's images are in its sums."""
    return int(threshold.shares(labels, len(network.spec.classes)).count_nonzero())


def _by_class(rows: Tensor, labels: Tensor, classes: int) -> Tensor:
    return target_of(labels).sums(rows, labels, classes)


@cache
def _upper(side: int, device: torch.device) -> Tensor:
    """The places of a square's upper triangle."""
    return torch.tensor(np.flatnonzero(~np.tri(side, k=-1, dtype=bool)), device=device)
