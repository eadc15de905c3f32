"""Sums in which no unit's part is longer than 1, whatever its images are.

A unit is what the guarantee is about: an image, a group of images or a client.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.evaluation.products import linear

MOST_IMAGES = 512  # in one piece of work
MOST_NUMBERS = 1 << 22  # in the parts of a piece's units, where those must be written out

# For some units' rows as (units, images), and the number of images that each unit has in all:
# `left` as (units, k, a) and `right` as (units, k, b). A unit's part is its left.T @ right.
Factors = Callable[[np.ndarray, int], tuple[Tensor, Tensor]]


def pieces(rows: np.ndarray, units: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """The rows in arrays of (units, images). `length` is that of one unit's part."""
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)
    ordered, start = rows[np.lexsort((unit, sizes[unit]))], 0
    for size, count in zip(*np.unique(sizes, return_counts=True), strict=True):
        alike, start = (
            ordered[start : start + size * count].reshape(count, size),
            start + size * count,
        )
        step = max(1, min(MOST_IMAGES // size, MOST_NUMBERS // length if size > 1 else count))
        yield from (alike[first : first + step] for first in range(0, count, step))


def clipped(parts: Tensor) -> Tensor:
    """The sum of the rows, each shortened to length 1. One that isn't finite counts as zeros."""
    scales = _scales(parts.square().sum(1))
    return scales @ (parts if scales.all() else torch.where(scales[:, None] > 0, parts, 0))


def clipped_products(piece: np.ndarray, factors: Factors) -> Tensor:
    """`clipped` for one of the `pieces`, where each unit's part is a product of `factors`."""
    size = piece.shape[1]
    if size > MOST_IMAGES:  # one large unit, a few of its images at a time
        some = np.array_split(piece, -(-size // MOST_IMAGES), 1)
        part = sum(left[0].T @ right[0] for left, right in (factors(each, size) for each in some))
        return clipped(torch.as_tensor(part).reshape(1, -1))
    left, right = factors(piece, size)
    # The length of a product follows from its factors, in two cases without any cancellation.
    if left.shape[1] == 1:
        squares = left.square().sum((1, 2)) * right.square().sum((1, 2))
    elif left is right and left.shape[1] < left.shape[2]:
        squares = (left @ left.mT).square().sum((1, 2))
    else:
        return clipped((left.mT @ right).flatten(1))
    scales = _scales(squares)
    if not (sound := scales > 0).all():
        left, right, scales = left[sound], right[sound], scales[sound]
    left, right = (left * scales[:, None, None]).flatten(0, 1), right.flatten(0, 1)
    if not len(left):
        return right.new_zeros(left.shape[1] * right.shape[1])
    return linear(left.T.contiguous(), right.T).flatten()


def _scales(squared_lengths: Tensor) -> Tensor:
    return squared_lengths.clamp_min(1).rsqrt().nan_to_num(0)
