"""Layers that are solved from summed statistics, not trained."""

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.tensors import Tensors

NOISE_FLOOR = 0.01  # added to the variances of normalised patches before whitening
FILTER_SCALE = 0.3  # BatchNorm cancels it, but the smaller the filters, the faster they train
SHRINKAGE = 0.015  # times features over images: what is added to each variance, relative to it
MOST_HEAD_WEIGHTS = 2**22  # past 2,048 classes, the embedding keeps only its widest directions
NEVER = -1e4  # the logit of a class that nobody reported


def whitening_filters(covariance: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Random directions among the whitened patches, each also negated, which ReLU needs."""
    variances, axes = torch.linalg.eigh(covariance)
    whiten = axes * (variances.clamp_min(0) + NOISE_FLOOR).rsqrt() @ axes.T
    directions = torch.from_numpy(rng.normal(size=(count // 2, len(axes)))) / len(axes) ** 0.5
    return torch.cat([directions, -directions]) @ whiten * FILTER_SCALE


def discriminant(sums: Tensor, shares: Tensor, products: Tensor, images: int) -> Tensors:
    """Linear discriminant analysis as an embedding layer and a head.

    Per image, `sums` holds each class's features, `shares` its count, and `products` all outer
    products. In the embedding each class has unit variance, and the head picks the nearest mean.
    """
    total, present = shares.double().sum(), shares > 0
    prior, overall = shares.double() / total, sums.double().sum(0) / total
    means = torch.where(present[:, None], sums.double() / shares[:, None], overall)
    within = products.double() / total - (means.T * prior) @ means
    variances = within.diagonal().clamp_min(0)
    ridge = variances + 0.01 * variances.mean() + 1e-4 * overall.square().mean() + 1e-12
    within.diagonal().add_(ridge * max(SHRINKAGE * len(within) / (images * float(total)), 1e-3))
    offsets = means - overall
    projection = _directions(within, offsets)[:, : MOST_HEAD_WEIGHTS // len(offsets)]
    centres = offsets @ projection
    bias = torch.where(present, prior.log() - centres.square().sum(1) / 2, NEVER)
    return {
        "embedding.weight": projection.T.float(),
        "embedding.bias": (-overall @ projection).float(),
        "head.weight": centres.float(),
        "head.bias": bias.float(),
    }


def _directions(within: Tensor, offsets: Tensor) -> Tensor:
    """Columns along which the class means spread, the widest first.

    They come from an eigenproblem as large as the classes or the features, whichever are fewer.
    """
    if len(offsets) > len(within):
        root = torch.linalg.cholesky(within)
        white = torch.linalg.solve_triangular(root, offsets.T, upper=False)
        _, axes = torch.linalg.eigh(white @ white.T)
        return torch.linalg.solve_triangular(root.T, axes, upper=True).flip(1)
    directions = torch.linalg.solve(within, offsets.T)
    spreads, axes = torch.linalg.eigh(offsets @ directions)
    scales = torch.where(spreads > 1e-9 * spreads.max(), spreads.rsqrt(), 0)
    return (directions @ axes * scales).flip(1)
