"""Noise for the summed products of few images' features, which would show which images they are.

A real site adds its share before the sum is masked. It is no differential privacy: docs/privacy.md
says what it hides.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.privacy.threshold import Threshold

# For very few images: the noise's standard deviation in each summed product, as a multiple of the
# features' fine variance, which is their `fine_share` of the total variance.
STRENGTH = 1.5
PLENTY = 10  # rows for each column. So many hide each other in their products, and need no noise.
SAMPLES = 4096  # of pure noise, which are summed as well and tell the server its size to 1%


def own_variance(images: float, features: int, sites: int) -> float:
    """A site's share of the noise's variance in a sum of so many images, for a fine variance of 1.

    The shares of any `sites` - 1 are enough, since each site knows its own.
    """
    lacking = max(0.0, 1 - images / (PLENTY * features))
    return (STRENGTH * lacking**3) ** 2 / max(sites - 1, 1)


def fine_share(covariance: Tensor, images: int) -> float:
    """The share of the variance that lies outside the widest tenth of the images' directions.

    Many images share those, so it is the rest that tells an image from others, and must be hidden.
    """
    variances = torch.linalg.eigvalsh(covariance.cpu()).clamp_min(0).flip(0)
    fine = variances[min(images, len(variances)) // 10 :]
    return float(fine.sum() / variances.sum()) if variances.any() else 1.0


def with_noise(products: Tensor, deviation: float, secret: bytes) -> tuple[Tensor, Tensor]:
    """The symmetric matrix with its noise, and `SAMPLES` more numbers of the same noise.

    The same products always get the same noise, so asking again gains nothing. Any others get
    fresh noise, which no subtraction takes away.
    """
    if not deviation:
        return products, products.new_zeros(SAMPLES)
    exact = products.cpu().contiguous()
    stream = hashlib.shake_256(secret + deviation.hex().encode() + exact.numpy().tobytes())
    drawn = deviation * _normal(stream.digest(8 * (exact.numel() + SAMPLES)))
    square = drawn[SAMPLES:].view(exact.shape)
    noisy = exact + (square + square.T) / 2**0.5  # which is alike in all directions
    return noisy.to(products), drawn[:SAMPLES].to(products)


def are_too_few(rows: int, columns: int, threshold: Threshold) -> bool:
    """Whether a real site, or its rehearsal, withholds exact products of so few rows."""
    like_a_site = threshold.secret is not None or threshold.hidden is not None
    return like_a_site and rows < PLENTY * columns


def _normal(random: bytes) -> Tensor:
    """A standard normal number for every eight bytes."""
    uniform = ((np.frombuffer(random, "<u8") >> np.uint64(12)) + 0.5) / 2.0**52
    return torch.special.ndtri(torch.from_numpy(uniform))
