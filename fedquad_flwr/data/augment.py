"""Random flips and crops of a whole batch, as one gather on its device."""

from functools import cache

import numpy as np
import torch
from torch import Tensor


def draw_moves(count: int, side: int, crop: bool, rng: np.random.Generator) -> np.ndarray:
    """How each square image moves down and across, as (2, count) numbers for `augment`.

    Half are mirrored; `crop` also shifts each by up to an eighth of its side.
    """
    most = side // 8
    moves = most + rng.integers(-most * crop, most * crop + 1, (2, count))
    moves[1] += (2 * most + 1) * rng.integers(2, size=count)
    return moves


def augment(pixels: Tensor, moves: Tensor) -> Tensor:
    """Move (N, side, side, channels) images, reflecting them at the edge."""
    count, side, _, channels = pixels.shape
    rows, columns = _positions(side, pixels.device)[moves]
    rows = rows.add(torch.arange(count, device=pixels.device)[:, None], alpha=side)
    source = torch.add(columns[:, None, :], rows[:, :, None], alpha=side).flatten()
    return pixels.reshape(-1, channels).index_select(0, source).view(pixels.shape)


@cache
def _positions(side: int, device: torch.device) -> Tensor:
    """Where a line's pixels come from: a row for each shift, then the same mirrored."""
    shifted = np.arange(side) + np.arange(-(side // 8), side // 8 + 1)[:, None]
    reflected = side - 1 - np.abs(side - 1 - np.abs(shifted))
    return torch.tensor(np.concatenate([reflected, reflected[:, ::-1]]), device=device)
