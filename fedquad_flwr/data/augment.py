"""Random flips and crops of a whole batch, as one gather on its device."""

import numpy as np
import torch
from torch import Tensor


def augment(pixels: Tensor, crop: bool, rng: np.random.Generator) -> Tensor:
    """Mirror half of the (N, height, width, channels) images; `crop` also shifts each by up to
    an eighth of its side, reflecting at the edge."""
    count, height, width, channels = pixels.shape
    rows, columns = (_positions(count, side, side // 8 * crop, rng) for side in (height, width))
    columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    rows += np.arange(count)[:, None] * height
    down, across = (torch.from_numpy(each).to(pixels.device) for each in (rows * width, columns))
    source = (down[:, :, None] + across[:, None, :]).flatten()
    return pixels.reshape(-1, channels).index_select(0, source).view(pixels.shape)


def _positions(count: int, side: int, reach: int, rng: np.random.Generator) -> np.ndarray:
    shifted = np.arange(side) + rng.integers(-reach, reach + 1, (count, 1))
    return side - 1 - np.abs(side - 1 - np.abs(shifted))
