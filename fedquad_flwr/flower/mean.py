"""The runs' fixed-point mean, for NumPy arrays of any numeric dtype and any magnitude."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch

from fedquad_flwr.queries.sums import LIMIT, WeightedSum


def weighted_mean(arrays: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """As accurate as a float64 mean, with the same bits in any order. `weights` are positive.

    It has the arrays' dtype: integers and booleans are rounded to the nearest.
    """
    dtype = np.result_type(*{each.dtype for each in arrays})
    if dtype.kind == "c":
        real = weighted_mean([each.real for each in arrays], weights)
        imaginary = weighted_mean([each.imag for each in arrays], weights)
        return np.asarray(real + 1j * imaginary, dtype)
    low, high = (np.asarray(reduce(pick, arrays), dtype) for pick in (np.minimum, np.maximum))
    with np.errstate(invalid="ignore", over="ignore"):
        largest = np.maximum(np.abs(low, dtype=np.float64), np.abs(high, dtype=np.float64))
        finite = np.isfinite(largest)
        # Each element is scaled by a power of two, which is exact, to fill the fixed-point range.
        shift = int(math.log2(LIMIT)) - 1 - np.frexp(largest)[1]
        whole = math.fsum(weights)
        shares = [max(1, round(weight / whole * 2**60)) for weight in weights]
        total = WeightedSum(sum(shares), np.float64)
        for array, share in zip(arrays, shares, strict=True):
            scaled = np.where(finite, np.ldexp(array.astype(np.float64), shift), 0)
            total.add({"values": torch.from_numpy(scaled)}, share)
        mean = np.ldexp(total.mean()["values"].numpy(), -shift)
        mean = np.where(finite, mean, low + high) if dtype.kind == "f" else np.rint(mean)
        # Within the clients' range, so that a value on which they agree keeps its bits.
        return np.asarray(np.minimum(np.maximum(mean.astype(dtype), low), high))
