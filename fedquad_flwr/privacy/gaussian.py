"""Noise and sampling for differential privacy: on whole numbers, and never from a seed.

Noise in floating point leaves gaps between the values that it can take, which can show what it
was added to. So a sum is rounded to a fine grid, and gets a discrete Gaussian on that grid.
"""

import math
import os

import numpy as np

GRID = 2**24  # the most that one unit can move a sum, in the grid's steps
# A unit's part is clipped to this share of that. The rest is room for rounding.
CLIPPED = 0.995
REACH = 9  # standard deviations; a Gaussian has under 2^-61 of its mass beyond
BLOCKS = 4096  # equal ranges that the reach is cut into
AT_ONCE = 1 << 20


def on_grid(clipped_sum: np.ndarray) -> np.ndarray:
    """A sum of vectors whose lengths are at most 1, as whole numbers."""
    return np.rint(clipped_sum.astype(np.float64) * (CLIPPED * GRID)).astype(np.int64)


def off_grid(total: np.ndarray) -> np.ndarray:
    return (total / (CLIPPED * GRID)).astype(np.float32)


def share_of_noise(noise: float, sites: int) -> float:
    """What each of so many sites adds. Any one knows its own, so the others' must be enough."""
    return noise / math.sqrt(max(sites - 1, 1))


def with_noise(total: np.ndarray, noise: float) -> np.ndarray:
    return total + discrete_gaussian(noise * GRID, len(total))


def discrete_gaussian(deviation: float, count: int) -> np.ndarray:
    """Whole numbers x, each with a chance in proportion to exp(-x² / 2 deviation²).

    By rejection: draw a block by the density at its start, then a number within it, and keep that
    as often as its density falls short of the start's.
    """
    width = math.ceil(REACH * deviation / BLOCKS)
    starts = np.arange(BLOCKS, -1, -1) * width  # the rarest first, where a double is finest
    weights = np.exp(-0.5 * (starts / deviation) ** 2).cumsum()
    found, filled = np.empty(count, np.int64), 0
    while filled < count:
        size = min(count - filled, AT_ONCE)
        block, place, chance = secret_bits(3 * size).reshape(3, size)
        start = starts[np.searchsorted(weights, _uniform(block) * weights[-1])]
        offset = ((place >> np.uint64(1)) % np.uint64(width)).astype(np.int64)
        negative = (place & np.uint64(1)).astype(bool)
        kept = _uniform(chance) < np.exp(-offset * (start + offset / 2) / deviation**2)
        kept &= ~(negative & (start + offset == 0))  # or zero would come twice as often
        drawn = (np.where(negative, -1, 1) * (start + offset))[kept]
        found[filled : filled + len(drawn)] = drawn
        filled += len(drawn)
    return found


def poisson_sample(count: int, rate: float) -> np.ndarray:
    """A mask in which each of `count` is chosen by itself, with the chance `rate`."""
    return _uniform(secret_bits(count)) < rate if rate < 1 else np.ones(count, bool)


def secret_bits(count: int) -> np.ndarray:
    """Words of 64 bits, from the operating system's cryptographic generator."""
    return np.frombuffer(os.urandom(8 * count), np.uint64)


def _uniform(bits: np.ndarray) -> np.ndarray:
    return bits * 2.0**-64
