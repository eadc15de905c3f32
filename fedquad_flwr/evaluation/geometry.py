"""The shape of the embeddings: do classes stay apart, or collapse?"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.evaluation.products import linear
from fedquad_flwr.evaluation.threads import side_by_side, single_threaded_ops
from fedquad_flwr.seeds import generator

EXACT_UP_TO = 10_000  # images
ROWS = 256


@dataclass(frozen=True)
class Geometry:
    """A value is None where it has no meaning, such as `inter` with one class."""

    intra: float | None
    inter: float | None
    separation: float | None
    effective_rank: float | None


@single_threaded_ops()
def geometry(embeddings: Tensor, labels: Tensor) -> Geometry:
    """Mean Euclidean distances within and between classes, their ratio, and the effective rank."""
    chosen = torch.from_numpy(subsample(len(labels), EXACT_UP_TO)).to(labels.device)
    points, labels = embeddings[chosen], labels[chosen]
    sizes = labels.bincount()
    members = points[labels.argsort(stable=True)].split(sizes.tolist())
    pairs_within = int((sizes * (sizes - 1)).sum()) // 2
    pairs_between = len(labels) * (len(labels) - 1) // 2 - pairs_within
    within, total = _distance_sum(members), _distance_sum((points,))
    intra = within / pairs_within if pairs_within else None
    inter = (total - within) / pairs_between if pairs_between else None
    ratio = inter / intra if intra and inter is not None else None
    return Geometry(intra, inter, ratio, effective_rank(points))


def effective_rank(embeddings: Tensor) -> float | None:
    """exp of the entropy of the centred embeddings' singular values, scaled to sum to 1."""
    centred = embeddings.double() - embeddings.double().mean(0)
    if len(centred) < centred.shape[1]:  # the smaller Gram matrix has the same eigenvalues
        centred = centred.T
    singular = torch.linalg.eigvalsh(centred.T @ centred).clamp_min(0).sqrt()
    if not singular.sum() > 0:
        return None
    return float(torch.special.entr(singular / singular.sum()).sum().exp())


def centre_shift(before: Tensor | None, after: Tensor) -> float | None:
    """How far the class centres moved, on average over the classes that have both."""
    if before is None:
        return None
    shift = (after - before.to(after.device)).norm(dim=1).nanmean()
    return float(shift) if shift.isfinite() else None


def subsample(count: int, most: int) -> np.ndarray:
    """Sorted positions of `most` out of `count`: the same in every round and run."""
    if count <= most:
        return np.arange(count)
    return np.sort(generator(0, "subsample").choice(count, most, replace=False))


def _distance_sum(sets: tuple[Tensor, ...]) -> float:
    """The sum of the distances of all unordered pairs that lie in one set."""

    def rows_sum(tail: tuple[Tensor, Tensor]) -> Tensor:
        """From the first ROWS points to each later one."""
        points, lengths = tail
        squares = linear(-2 * points[:ROWS], points, lengths).add_(lengths[:ROWS, None])
        distances = squares.clamp_min_(0).sqrt_()
        distances[:, :ROWS].triu_(1)
        return distances.sum(1).double().sum()

    tails = []
    for points in sets:
        centred = points - points.mean(0)
        lengths = centred.square().sum(1)
        tails += [(centred[start:], lengths[start:]) for start in range(0, len(points) - 1, ROWS)]
    return float(sum(side_by_side(rows_sum, tails, sets[0].device)))
