"""Layers that are solved from summed statistics, not trained."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.tensors import Tensors

NOISE_FLOOR = 0.01  # added to the variances of normalised patches before whitening
FILTER_SCALE = 0.3  # BatchNorm cancels it, but the smaller the filters, the faster they train
NOISE_RIDGE = 0.2  # times the noise's typical eigenvalue: added to each variance
MOST_HEAD_WEIGHTS = 2**22  # past 2,048 classes, the embedding keeps only its widest directions
LEAST_UNEXPLAINED = 0.01  # of a label's variance; with unknown labels, it may come out below 0
NEVER = -1e4  # the logit of a class that nobody reported


class Shrinkage(NamedTuple):
    """What is added to each variance of a covariance."""

    strength: float  # times features over images
    even: bool  # relative to the mean variance, and not to each one's own


SHRINKAGE = Shrinkage(0.015, even=False)  # a backbone's features each have a scale of their own
HEAD_SHRINKAGE = Shrinkage(1.0, even=True)  # an embedding's axes mean nothing, only its distances


def whitening_filters(covariance: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Random directions among the whitened patches, each also negated, which ReLU needs."""
    variances, axes = torch.linalg.eigh(covariance)
    whiten = axes * (variances.clamp_min(0) + NOISE_FLOOR).rsqrt() @ axes.T
    directions = torch.from_numpy(rng.normal(size=(count // 2, len(axes)))) / len(axes) ** 0.5
    return torch.cat([directions, -directions]) @ whiten * FILTER_SCALE


def discriminant(
    sums: Tensor,
    shares: Tensor,
    products: Tensor,
    images: int,
    shrinkage: Shrinkage = SHRINKAGE,
    noise: float = 0.0,
) -> Tensors:
    """Linear discriminant analysis as an embedding layer and a head.

    Per image, `sums` holds each class's features, `shares` its count, and `products` all outer
    products, each with noise of the standard deviation `noise`. In the embedding each class has
    unit variance, and the head picks the nearest mean.
    """
    total, present = shares.double().sum(), shares > 0
    prior, overall = shares.double() / total, sums.double().sum(0) / total
    means = torch.where(present[:, None], sums.double() / shares[:, None], overall)
    within = denoised(products.double() / total - (means.T * prior) @ means, noise / float(total))
    _add_ridge(within, overall, images * float(total), shrinkage)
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


def label_discriminants(
    sums: Tensor,
    shares: Tensor,
    products: Tensor,
    images: int,
    shrinkage: Shrinkage = SHRINKAGE,
    noise: float = 0.0,
) -> Tensors:
    """`discriminant` for several labels: each one's images against those that lack it.

    The rows of `sums` and `shares` are for the images that have each label, those that lack each,
    and all. A label's covariance within its two sides is that of all the images, less the gap
    between the sides' means. So one solve serves all labels, with a factor for each.
    """
    shares, total = shares.double(), float(shares[-1])
    means, overall = sums.double() / shares[:, None], sums[-1].double() / total
    (has, lacks), (with_it, without) = shares[:-1].view(2, -1), means[:-1].chunk(2)
    covariance = denoised(products.double() / total - overall.outer(overall), noise / total)
    _add_ridge(covariance, overall, images * total, shrinkage)
    told_apart = (has > 0) & (lacks > 0)
    gaps = torch.where(told_apart[:, None], with_it - without, 0)
    projection = _directions(covariance, gaps)
    gaps, middles = gaps @ projection, ((with_it + without) / 2 - overall) @ projection
    explained = has * lacks / (has + lacks).square() * gaps.square().sum(1)
    weight = gaps / (1 - explained.nan_to_num()).clamp_min(LEAST_UNEXPLAINED)[:, None]
    bias = (has / lacks).log() - (weight * middles).sum(1)
    return {
        "embedding.weight": projection.T.float(),
        "embedding.bias": (-overall @ projection).float(),
        "head.weight": weight.float(),
        "head.bias": torch.where(told_apart, bias, torch.where(has > 0, -NEVER, NEVER)).float(),
    }


SOLVERS = {"one": discriminant, "several": label_discriminants}  # by `spec.target`


def solved_head(
    solver: Callable[..., Tensors], sums: Tensor, shares: Tensor, products: Tensor, images: int
) -> Tensors:
    """A solver's two layers as one, so that the embedding under it can stay as it is."""
    layers = solver(sums, shares, products, images, HEAD_SHRINKAGE)
    weight, bias = layers["head.weight"].double(), layers["head.bias"].double()
    return {
        "head.weight": (weight @ layers["embedding.weight"].double()).float(),
        "head.bias": (weight @ layers["embedding.bias"].double() + bias).float(),
    }


def denoised(covariance: Tensor, noise: float) -> Tensor:
    """A positive definite estimate of a covariance whose entries have this much Gaussian noise.

    Noise pushes eigenvalues apart, so each is moved back by how hard the others push it. That is
    the rotationally invariant estimator for additive noise, from random matrix theory.
    """
    if not noise:
        return covariance
    (values, axes), side = torch.linalg.eigh(covariance), len(covariance)
    typical, gaps = noise * side**0.5, values[:, None] - values
    push = (gaps / (gaps.square() + (typical / side ** (1 / 3)) ** 2)).mean(1)
    values = (values - 2 * typical**2 * push).clamp_min(0) + NOISE_RIDGE * typical
    return axes * values @ axes.T


def _add_ridge(covariance: Tensor, mean: Tensor, images: float, shrinkage: Shrinkage) -> None:
    """The fewer the images, the more is added to each variance."""
    variances = covariance.diagonal().clamp_min(0)
    own = variances.mean() if shrinkage.even else variances
    ridge = own + 0.01 * variances.mean() + 1e-4 * mean.square().mean() + 1e-12
    covariance.diagonal().add_(ridge * max(shrinkage.strength * len(covariance) / images, 1e-3))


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
